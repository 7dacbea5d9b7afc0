"""The first cell of each notebook, with real pip, in an environment that has nothing else."""

import ast
import importlib.util
import subprocess
import venv
import zipfile
from pathlib import Path

import nbformat
import pytest

from nbhelpers.notes import NOTEBOOKS
from nbhelpers.step import Step


def first_code_cell(path):
    return next(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")


CELL = first_code_cell(NOTEBOOKS / "01_setup.ipynb")


def write_wheel(folder, name, version, requires=""):
    """A wheel of an empty package."""
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    if requires:
        metadata += f"Requires-Dist: {requires}\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


class Server:
    """An empty environment, a folder for notebooks, and a folder that is pip's only index."""

    def __init__(self, root):
        self.root, self.folder, self.index = root, root / "notebooks", root / "index"
        for folder in (self.folder, self.index, root / "tools"):
            folder.mkdir()
        venv.create(root / "venv", symlinks=True)
        (root / "tools/pip").symlink_to(Path(importlib.util.find_spec("pip").origin).parent)

    def python(self, *arguments):
        env = {"PYTHONPATH": self.root / "tools", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": self.index}
        argv = [self.root / "venv/bin/python", *arguments]
        return subprocess.run(argv, cwd=self.folder, env=env, capture_output=True, text=True)

    def run_cell(self, install_from="", then="import nbhelpers"):
        cell = CELL.replace('install_from = ""', f"install_from = {install_from!r}")
        return self.python("-c", f"{cell}\n{then}")


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path)


def test_every_notebook_starts_with_the_same_cell():
    assert {first_code_cell(path) for path in NOTEBOOKS.glob("*.ipynb")} == {CELL}


def test_it_installs_an_uploaded_wheel_and_from_then_on_does_nothing(server):
    write_wheel(server.folder, "nbhelpers", "1.0")
    first = server.run_cell()
    assert first.returncode == 0, first.stderr
    again = server.run_cell("no such wheel")
    assert (again.returncode, again.stdout, again.stderr) == (0, "", "")


def test_step_takes_none_of_its_variables_for_a_misspelt_parameter(tmp_path):
    names = [node.id for node in ast.walk(ast.parse(CELL)) if isinstance(node, ast.Name)]
    Step("ship", dict.fromkeys(names, "") | {"workspace": str(tmp_path)})


def test_it_never_takes_the_name_from_an_index(server):
    write_wheel(server.index, "nbhelpers", "1.0")
    assert "RuntimeError: Upload the cookbook's wheel" in server.run_cell().stderr
    assert "RuntimeError: pip failed" in server.run_cell("nbhelpers").stderr


def test_it_finds_a_clone_and_shows_why_pip_failed(server):
    (server.folder / "clone/nbhelpers/cli").mkdir(parents=True)
    error = server.run_cell().stderr
    assert "pip failed" in error and "clone' is not installable" in error


def test_replacing_torch_takes_torchvision_along_and_asks_for_a_restart(server):
    write_wheel(server.index, "torch", "1.0")
    write_wheel(server.index, "torchvision", "1.0", requires="torch==1.0")
    server.python("-m", "pip", "install", "torchvision").check_returncode()
    write_wheel(server.index, "torch", "2.0")
    write_wheel(server.index, "torchvision", "2.0", requires="torch==2.0")
    write_wheel(server.folder, "nbhelpers", "1.0", requires="torch>=2")
    assert "RuntimeError: Installed. Now restart" in server.run_cell().stderr
    then = "from importlib.metadata import version; print(version('torchvision'))"
    assert server.run_cell(then=then).stdout == "2.0\n"
