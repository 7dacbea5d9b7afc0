"""The workspace's models: find one, or convert it and keep it."""

import json
from pathlib import Path

from nbhelpers._core import CookbookError, Json
from nbhelpers.model import source
from nbhelpers.model.shape import Shape
from nbhelpers.model.source import META_WEIGHTS, Checkpoint
from nbhelpers.model.tokenizer import Tokenizer
from nbhelpers.model.tokenizer_import import import_tokenizer, require_fit
from nbhelpers.workspace import Artifact, Workspace, file_sha256, tool_versions


class Model:
    def __init__(self, artifact: Artifact, tokenizer: Tokenizer) -> None:
        self.artifact, self.tokenizer = artifact, tokenizer
        facts, sha256 = self.artifact.facts, self.artifact.sha256(META_WEIGHTS)
        self.name: str = facts["name"]
        self.shape = Shape(**facts["shape"])
        self.weights_path = self.artifact.folder / META_WEIGHTS
        # What anything made from this model lists among its inputs.
        self.content = {"name": self.name, "weights": sha256, "shape": facts["shape"]}
        self.content["tokenizer"] = self.tokenizer.artifact.folder.name


def look_up(workspace: Workspace, model: str) -> Shape:
    """A model's dimensions, before any weights are downloaded."""
    found = _locate(workspace, model, weights=False)
    return found.shape if isinstance(found, Model) else found.shape()


def prepare(workspace: Workspace, model: str, thinking: bool = False) -> Model:
    """Download, convert and check a model, unless that is done."""
    checkpoint = _locate(workspace, model, thinking, weights=True)
    if isinstance(checkpoint, Model):
        return checkpoint
    shape, name = checkpoint.shape(), checkpoint.name
    tokenizer = import_tokenizer(workspace, checkpoint.tokenizer_file(), thinking, shape.vocab_size)
    require_fit(tokenizer, shape.vocab_size)
    facts = {"name": name, "tokenizer": tokenizer.artifact.place}

    def job(folder: Path) -> Json:
        from nbhelpers.model.convert import convert

        (folder / "params.json").write_text(json.dumps(shape.upstream_params(), indent=1))
        converted = convert(checkpoint, shape, folder / META_WEIGHTS)
        return {**facts, **converted, "licence": checkpoint.licence()}

    inputs = _made_from(checkpoint) | facts
    return Model(workspace.compute("models", Path(name).name, inputs, "Converting", job), tokenizer)


def _locate(
    workspace: Workspace, model: str, thinking: bool | None = None, *, weights: bool
) -> Model | Checkpoint:
    """The workspace's copy when it is current or is all there is; otherwise the checkpoint."""
    try:
        checkpoint = source.find(model, weights=False)
        for copy in _copies(workspace, checkpoint.name, thinking):
            if _made_from(checkpoint).items() <= copy.artifact.record["inputs"].items():
                return copy
        checkpoint.shape()  # refuses another architecture before the large download
        return source.find(model, weights=True) if weights else checkpoint
    except CookbookError:
        if Path(model).expanduser().is_dir() or not (kept := _copies(workspace, model, thinking)):
            raise
        if weights:
            print(f"Using the workspace's copy of {model}: no newer one can be had.")
        return kept[-1]


def _made_from(checkpoint: Checkpoint) -> Json:
    """A file from the Hub is known by its commit, so that it need not be downloaded to be known."""
    known = {
        path.parent.name
        if path.parent.parent.name == "snapshots" and path.is_symlink()
        else f"{path.name} {file_sha256(path)}"
        for path in (*checkpoint.files().values(), *checkpoint.adapter_files().values())
    }
    return {"files": sorted(known), "tools": tool_versions("nbhelpers")}


def _copies(workspace: Workspace, name: str, thinking: bool | None) -> list[Model]:
    """The whole models of that name, oldest first."""
    tokenizers = {each.place: Tokenizer(each) for each in workspace.artifacts("tokenizers")}
    return [
        Model(artifact, tokenizer)
        for artifact in workspace.artifacts("models")
        if artifact.facts["name"] == name
        and (tokenizer := tokenizers.get(artifact.facts["tokenizer"]))
        and thinking in (None, tokenizer.thinking)
        and not (artifact.damaged_files() or tokenizer.artifact.damaged_files())
    ]
