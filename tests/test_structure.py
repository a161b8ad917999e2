"""The import graph of the package and of the tests, and the signatures that ``help`` shows."""

import ast
import graphlib
import inspect
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
#: The parts of ``sb3_pg``, highest layer first. A part imports only from itself and from lower layers.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["benchmark"],
    ["zoo"],
    ["__init__"],
    ["diagnostics"],
    ["algorithms"],
    ["export"],
    ["serialization"],
    ["parallel"],
    ["rollout"],
    ["optimization"],
    ["backends"],
    ["vec_env"],
    ["policies"],
    ["estimators"],
    ["data"],
    ["env_ids", "history", "sb3_internals", "wrappers"],
    ["extras", "jit", "library_code", "validation"],
]
LAYER_INDICES = {part: index for index, parts in enumerate(LAYERS) for part in parts}


@cache
def read_import_graph(package):
    """For each module of ``package``, the modules that it imports anywhere, inside functions too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / package).rglob("*.py")
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in paths else node.module for name in names}
    return graph


def get_imports(package):
    """Each pair of a module in ``package`` and a module that it imports."""
    return [(module, imported) for module, imports in read_import_graph(package).items() for imported in imports]


def get_part(module):
    return f"{module}.__init__".split(".")[1]


def get_parameters(function):
    return {name: parameter for name, parameter in inspect.signature(function).parameters.items() if name != "self"}


def test_package_has_no_import_cycle():
    graph = read_import_graph("sb3_pg")
    assert "sb3_pg.data.buffer" in graph["sb3_pg.algorithms.base"]
    graphlib.TopologicalSorter(graph).prepare()


def test_package_imports_no_test_code():
    assert [pair for pair in get_imports("sb3_pg") if pair[1].split(".")[0] in ("unittest", "tests")] == []


def test_package_imports_only_from_lower_layers():
    assert set(map(get_part, read_import_graph("sb3_pg"))) == set(LAYER_INDICES)
    violations = [
        (module, imported)
        for module, imported in get_imports("sb3_pg")
        if imported.split(".")[0] == "sb3_pg"
        and get_part(imported) != get_part(module)
        and LAYER_INDICES[get_part(imported)] <= LAYER_INDICES[get_part(module)]
    ]
    assert violations == []


def test_no_module_imports_a_test_module():
    imports = get_imports("tests")
    assert ("tests.test_history", "tests.envs") in imports
    assert [pair for pair in imports if re.match(r"tests\.(.*\.)?test_", pair[1])] == []


def test_every_argument_has_annotation_and_docstring_entry(algorithm):
    for function in (algorithm, algorithm.textbook, algorithm.learn):
        parameters = get_parameters(function)
        assert sorted(re.findall(r":param (\w+): \S", inspect.getdoc(function))) == sorted(parameters)
        for name, parameter in parameters.items():
            assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            assert parameter.annotation is not parameter.empty
            assert (parameter.default is parameter.empty) == (name in ("policy", "env"))
    assert list(get_parameters(algorithm)) == [*get_parameters(algorithm.textbook), "_init_setup_model"]
    assert "__new__" not in {name for cls in algorithm.__mro__[:-1] for name in vars(cls)}
