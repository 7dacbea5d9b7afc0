"""The notebooks as files: their order, where each is, and the parameters that it declares."""

import ast
import hashlib
import json
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path

from nbhelpers import older_formats
from nbhelpers._core import CookbookError, Json, read_text, shorten

# A new step is a notebook, and its name here.
STEPS = ("setup", "export", "build", "deploy", "profile", "quality", "compare", "serve", "ship")
FOUNDATIONS = STEPS[:3]  # the steps whose notes later notebooks read
TITLES = {step: f"{number:02}_{step}" for number, step in enumerate(STEPS, 1)}
# A wheel carries the notebooks inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).parents[1]
NOTEBOOKS = next(p for p in (_PACKAGE / "notebooks", _PACKAGE.parent / "notebooks") if p.is_dir())
STAMP = "nbhelpers_code_id"  # in a copy's metadata: the `code_id` that it had when it was copied
MAX_NOTEBOOK_BYTES = 10**8


class Default(Enum):
    """What `declared` gives for a default that only running the cell can tell."""

    COMPUTED = "computed"


def packaged_path(step: str) -> Path:
    """The notebook that came with the package."""
    return NOTEBOOKS / f"{TITLES[step]}.ipynb"


def notebook_path(step: str) -> Path:
    """The notebook to run: an edited copy in the current folder, or else the package's."""
    copy = Path.cwd() / packaged_path(step).name
    return copy if _is_edited_copy(copy, step) else packaged_path(step)


def diagrams_of(step: str) -> list[Path]:
    """The images that the prose of the package's notebook links to."""
    text = read_text(packaged_path(step), limit_bytes=MAX_NOTEBOOK_BYTES)
    return [NOTEBOOKS / link for link in re.findall(r"\]\((diagrams/[\w.-]+)\)", text)]


def unused_copies(step: str) -> Iterator[Path]:
    """Edited copies in the folders just below the current one, where a run does not look."""
    for copy in sorted(Path.cwd().glob(f"*/{packaged_path(step).name}")):
        try:
            if _is_edited_copy(copy, step):
                yield copy
        except CookbookError:
            yield copy  # what cannot be read is no longer as it was copied


def _is_edited_copy(path: Path, step: str) -> bool:
    """An unedited copy gives way to the package's notebook, which may be of a newer release."""
    if not path.is_file() or path.samefile(packaged_path(step)):
        return False
    notebook = read_notebook(path)
    originals = (
        notebook["metadata"].get(STAMP),
        code_id(read_notebook(packaged_path(step))),
        *older_formats.UNSTAMPED_NOTEBOOKS,
    )
    return code_id(notebook) not in originals


def read_notebook(path: Path) -> Json:
    """A notebook's JSON, with each cell's source as one string."""
    try:
        notebook = json.loads(read_text(path, limit_bytes=MAX_NOTEBOOK_BYTES))
        for cell in notebook["cells"]:
            cell["source"] = "".join(cell["source"])
        return {"metadata": {}} | notebook
    except (ValueError, KeyError, TypeError) as error:
        raise CookbookError(
            f"{shorten(path)} is not a notebook. Restore it, or move it away."
        ) from error


def code_id(notebook: Json) -> str:
    """A hash of what a notebook does. Its prose, outputs and empty cells do not count."""
    code = [
        (cell["source"].strip(), sorted(tags_of(cell)))
        for cell in notebook["cells"]
        if cell["cell_type"] == "code" and cell["source"].strip()
    ]
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()[:16]


def tags_of(cell: Json) -> list[str]:
    """Such as "parameters" or "lesson"."""
    return cell["metadata"].get("tags", [])


def declared(step: str) -> Json:
    """The names that a step's parameters cell assigns, with their defaults.

    Not `papermill.inspect_notebook`, which drops a line that holds a second `=`, and cuts text
    at a `#`. A prompt may hold either.
    """
    defaults: Json = {}
    for statement in _parameters_cell(notebook_path(step)).body:
        match statement:
            case ast.Assign(targets=[ast.Name(name)], value=value):
                defaults[name] = _default(value)
            case ast.AnnAssign(target=ast.Name(name), value=ast.expr() as value):
                defaults[name] = _default(value)
    return defaults


def _parameters_cell(path: Path) -> ast.Module:
    cells = [cell for cell in read_notebook(path)["cells"] if "parameters" in tags_of(cell)]
    if len(cells) != 1:
        raise CookbookError(f"{shorten(path)} must have one cell with the tag `parameters`.")
    try:
        return ast.parse(cells[0]["source"])
    except SyntaxError as error:
        raise CookbookError(
            f"Line {error.lineno} of the parameters cell of {shorten(path)} is not plain Python: "
            f"{error.msg}. Mend it, and save the notebook."
        ) from error


def _default(expression: ast.expr) -> object:
    try:
        return ast.literal_eval(expression)
    except (ValueError, TypeError):
        return Default.COMPUTED
