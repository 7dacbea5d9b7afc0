"""The workspace's models: find one, or convert it and keep it."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nbhelpers._core.errors import CookbookError
from nbhelpers.model import source
from nbhelpers.model.shape import Shape
from nbhelpers.model.source import Checkpoint
from nbhelpers.model.tokenizer import Tokenizer
from nbhelpers.model.tokenizer_import import import_tokenizer, require_fit
from nbhelpers.workspace import Artifact, Json, Workspace, remembered_sha256, tool_versions


@dataclass(frozen=True)
class Model:
    artifact: Artifact
    tokenizer: Tokenizer

    @classmethod
    def open(cls, workspace: Workspace, relative_folder: str) -> "Model":
        artifact = workspace.open(relative_folder)
        return cls(artifact, Tokenizer(workspace.open(artifact.facts["tokenizer"])))

    @property
    def name(self) -> str:
        return self.artifact.facts["name"]

    @property
    def shape(self) -> Shape:
        return Shape(**self.artifact.facts["shape"])

    @property
    def weights_path(self) -> Path:
        return self.artifact.folder / source.META_WEIGHTS

    @property
    def content(self) -> Json:
        """What anything made from this model lists among its inputs."""
        return {
            "name": self.name,
            "weights": self.artifact.sha256(source.META_WEIGHTS),
            "shape": self.artifact.facts["shape"],
            "tokenizer": self.tokenizer.artifact.folder.name,
        }


def look_up(workspace: Workspace, model: str) -> Shape:
    """A model's dimensions, before any weights are downloaded."""
    found = _locate(workspace, model, thinking=False, weights=False)
    return found.shape if isinstance(found, Model) else found.shape()


def fetch(workspace: Workspace, model: str, thinking: bool = False) -> Checkpoint | Model:
    """Download `model`, unless it is a folder or the workspace has already converted it."""
    return _locate(workspace, model, thinking, weights=True)


def prepare(workspace: Workspace, model: str | Checkpoint | Model, thinking: bool = False) -> Model:
    """Convert and check a model, given by name or as `fetch` found it, unless that is done."""
    checkpoint = fetch(workspace, model, thinking) if isinstance(model, str) else model
    if isinstance(checkpoint, Model):
        return checkpoint
    shape = checkpoint.shape()
    tokenizer = import_tokenizer(
        workspace, checkpoint.tokenizer_file(), thinking=thinking, rows=shape.vocab_size
    )
    require_fit(tokenizer, shape.vocab_size)
    facts = {"name": checkpoint.name, "tokenizer": workspace.relative(tokenizer.artifact.folder)}

    def build(folder: Path) -> Json:
        converted = workspace.in_worker("Converting", partial(_convert, checkpoint, shape, folder))
        (folder / "params.json").write_text(json.dumps(shape.upstream_params(), indent=1))
        return {**facts, **converted, "licence": checkpoint.licence()}

    label, inputs = checkpoint.name.rpartition("/")[2], _made_from(checkpoint) | facts
    return Model(workspace.make("models", label, inputs, build), tokenizer)


def _convert(checkpoint: Checkpoint, shape: Shape, folder: Path) -> Json:
    from nbhelpers.model.convert import convert

    return convert(checkpoint, shape, folder / source.META_WEIGHTS)


def _locate(space: Workspace, model: str, thinking: bool, weights: bool) -> Model | Checkpoint:
    """The workspace's copy when it is current or is all there is; otherwise the checkpoint."""

    def copies(name: str) -> list[Model]:
        return [c for c in _copies(space, name) if not weights or c.tokenizer.thinking == thinking]

    try:
        checkpoint = source.find(model, weights=False)
        for copy in copies(checkpoint.name):
            if _made_from(checkpoint).items() <= copy.artifact.record["inputs"].items():
                return copy
        checkpoint.shape()  # refuses another architecture before the large download
        return source.find(model, weights=True) if weights else checkpoint
    except CookbookError:
        if Path(model).expanduser().is_dir() or not copies(model):
            raise
        if weights:
            print(f"Using the workspace's copy of {model}: no newer one can be had.")
        return copies(model)[0]


def _made_from(checkpoint: Checkpoint) -> Json:
    """A file from the Hub is known by its commit, so that it need not be downloaded to be known."""
    files = [*checkpoint.files().values(), *checkpoint.adapter_files().values()]
    known = {
        path.parent.name
        if path.parent.parent.name == "snapshots" and path.is_symlink()
        else f"{path.name} {remembered_sha256(path)}"
        for path in files
    }
    return {"files": sorted(known), "tools": tool_versions("nbhelpers")}


def _copies(workspace: Workspace, name: str) -> list[Model]:
    """The whole models of that name, newest first."""
    tokenizers = {workspace.relative(a.folder): a for a in workspace.artifacts("tokenizers")}
    copies = [
        Model(artifact, Tokenizer(tokenizer))
        for artifact in workspace.artifacts("models")
        if artifact.facts["name"] == name
        and (tokenizer := tokenizers.get(artifact.facts["tokenizer"]))
        and not (artifact.damaged_files() or tokenizer.damaged_files())
    ]
    return sorted(copies, key=lambda copy: copy.artifact.folder.stat().st_mtime, reverse=True)
