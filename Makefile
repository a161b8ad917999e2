PYTHON ?= python3
BIN := .venv/bin
# Without bytecode files, each subprocess of the tests would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST_ARGS := -m pytest -q -n 2 --dist worksteal

.PHONY: demo test lint docs oldest

demo: .venv/.installed  ## Train, evaluate, save and reload a model, and draw its learning curve.
	$(BIN)/python examples/quickstart.py

test: .venv/.installed
	$(BIN)/python $(PYTEST_ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.installed  ## The documentation site, in build/docs. A warning is an error.
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning --conf-dir docs . build/docs

.venv/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@

oldest:  ## The tests, on the oldest versions that pyproject.toml allows.
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet -r requirements-oldest.txt
	.venv-oldest/bin/python $(PYTEST_ARGS)
