"""The layering of the package, and the style of the committed notebooks."""

import ast
import re
import statistics

import nbformat
import pytest
from support import ROOT

from nbhelpers import pipeline
from nbhelpers.notes import STEPS


def test_imports_point_one_way():
    rows = re.findall(
        r"^\| (?:Entry points|Steps|Foundations) \|(.*)",
        (ROOT / "docs/architecture.md").read_text(),
        re.M,
    )
    depth = {name: level for level, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    for path in (ROOT / "nbhelpers").rglob("*.py"):
        own = path.relative_to(ROOT / "nbhelpers").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.startswith("nbhelpers")
                and not own.startswith("__")
            ):
                imported = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert all(depth[name] >= depth[own] for name in imported), (path, imported)


@pytest.mark.parametrize("step", STEPS)
def test_a_committed_notebook_is_short_celled_and_has_clean_outputs(step):
    path = pipeline.notebook_path(step)
    cells = nbformat.read(path, 4).cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    lengths = [len(cell.source.splitlines()) for cell in code]
    assert statistics.median(lengths) <= 7 and max(lengths) <= 25
    assert not [cell.source for cell in code if re.search(r"^\s*[!%]", cell.source, re.M)]
    assert "**It takes**" in cells[0].source and "## Exercises" in cells[-1].source
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert outputs and not [
        o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"
    ]
    text = str(
        [o.get("text") or [v for k, v in o.data.items() if "image" not in k] for o in outputs]
    )
    assert not re.findall(r"(?<![\w/.])/(?:home|root|work|Users|tmp)/\S*", text)


def test_links_in_the_docs_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
