"""Sphinx's settings for ``make docs``.

The source folder is the repository's root, so that the same relative links work here and on GitHub.
"""

import shutil
import sys
from pathlib import Path

from sphinx.application import Sphinx

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import sb3_pg  # noqa: E402

#: The sidebar. It is kept out of the README, where GitHub would show it as code.
CONTENTS = {
    "Getting started": "docs/tutorial docs/tours docs/from_ppo docs/theory",
    "Algorithms": "docs/reinforce docs/reinforce_baseline docs/a2c",
    "Guide": "docs/parameters docs/units docs/episodes docs/history docs/callbacks docs/saving docs/fine_tuning "
    "docs/export docs/masks docs/extending docs/vector_envs docs/scaling docs/gpu docs/zoo docs/benchmark",
    "Reference": "docs/api docs/logs docs/results docs/speed CHANGELOG CONTRIBUTING",
}

project, release = "sb3-pg", sb3_pg.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md"]
exclude_patterns = [".*", "build", "logs", "runs"]
myst_heading_anchors = 4
highlight_language = "text"
html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = html_css_files = ["site.css"]
smartquotes_action = "D"  # Dashes only: quotes in the docstrings are code.
html_show_copyright = html_copy_source = False
autodoc_member_order = "bysource"
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"


def add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    for caption, pages in CONTENTS.items() if page == root_doc else ():
        source[0] += "\n".join(["\n\n```{toctree}", ":hidden:", f":caption: {caption}", *pages.split(), "```\n"])


def add_index_page(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.format == "html":
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_contents)
    app.connect("build-finished", add_index_page)
