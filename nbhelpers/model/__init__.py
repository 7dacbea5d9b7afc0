"""Models in one form, whatever they came from: Meta-layout weights and a tokenizer."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from nbhelpers.errors import CookbookError
from nbhelpers.model import source
from nbhelpers.model.shape import Shape
from nbhelpers.model.tokenizer import Tokenizer
from nbhelpers.model.tokenizer_import import import_tokenizer
from nbhelpers.workspace import (
    Artifact,
    Json,
    Workspace,
    file_sha256,
    require_disk,
    tool_versions,
)

__all__ = ["Model", "Shape", "Tokenizer", "import_tokenizer", "look_up", "prepare"]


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
    if checkpoint := source.local_checkpoint(model):
        return checkpoint.shape()
    revision = source.hub_revision(model)
    if prepared := _prepared_from_hub(workspace, model, revision):
        return prepared.shape
    return source.download(model, revision, weights=False).shape()


def prepare(workspace: Workspace, model: str) -> Model:
    """Download `model` if it is a Hub id, and convert it unless the workspace already has it."""
    origin: Json
    if checkpoint := source.local_checkpoint(model):
        shape, name = checkpoint.shape(), checkpoint.name
        origin = {"files": [file_sha256(path) for path in checkpoint.weight_files()]}
    else:
        revision = source.hub_revision(model)
        if prepared := _prepared_from_hub(workspace, model, revision):
            return prepared
        shape, name = source.download(model, revision, weights=False).shape(), model
        checkpoint = source.download(model, revision, weights=True)
        origin = {"hub": model, "revision": checkpoint.folder.name}
    tokenizer = import_tokenizer(workspace, checkpoint.tokenizer_file())
    if (tokens := tokenizer.backend.get_vocab_size()) > shape.vocab_size:
        raise CookbookError(
            f"The tokenizer has {tokens:,} tokens and the weights have {shape.vocab_size:,}, so "
            "it is another model's. Take both from the same download."
        )
    facts = {
        "name": name,
        "shape": asdict(shape),
        "tokenizer": workspace.relative(tokenizer.artifact.folder),
    }

    def build(folder: Path) -> Json:
        import torch

        from nbhelpers.model.convert import to_meta_layout

        size = sum(path.stat().st_size for path in checkpoint.weight_files())
        require_disk(folder, size * 1.05, "The converted checkpoint")
        torch.save(to_meta_layout(checkpoint, shape), folder / source.META_WEIGHTS)
        (folder / "params.json").write_text(json.dumps(shape.upstream_params(), indent=1))
        return facts

    inputs = {**origin, **facts, "tools": tool_versions("nbhelpers")}
    return Model(workspace.make("models", name.rpartition("/")[2], inputs, build), tokenizer)


def _prepared_from_hub(workspace: Workspace, repo_id: str, revision: str | None) -> Model | None:
    """The workspace's copy of that revision, or its newest copy when the Hub is out of reach."""
    whole_tokenizers = {workspace.relative(a.folder) for a in workspace.artifacts("tokenizers")}
    copies = [
        artifact
        for artifact in workspace.artifacts("models")
        if (inputs := artifact.record["inputs"]).get("hub") == repo_id
        and revision in (None, inputs["revision"])
        and inputs["tools"] == tool_versions("nbhelpers")
        and inputs["tokenizer"] in whole_tokenizers
    ]
    if not copies:
        return None
    newest = max(copies, key=lambda artifact: artifact.folder.stat().st_mtime)
    return Model.open(workspace, workspace.relative(newest.folder))
