"""The workspace's models: find one, or convert it and keep it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from nbhelpers._core.errors import CookbookError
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
    found = _locate(workspace, model, weights=False)
    return found.shape if isinstance(found, Model) else found.shape()


def prepare(workspace: Workspace, model: str) -> Model:
    """Download `model` if it is a Hub id, and convert it unless the workspace already has it."""
    checkpoint = _locate(workspace, model, weights=True)
    if isinstance(checkpoint, Model):
        return checkpoint
    shape, origin = checkpoint.shape(), dict[str, object]()
    if Path(model).expanduser().is_dir():
        name, origin["files"] = checkpoint.name, [*map(file_sha256, checkpoint.weight_files())]
    else:
        name, origin["revision"] = model, checkpoint.folder.name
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


def _locate(workspace: Workspace, model: str, weights: bool) -> Model | source.Checkpoint:
    """The workspace's copy when it is current or is all there is; otherwise the checkpoint."""
    if (folder := Path(model).expanduser()).is_dir():
        return source.Checkpoint(folder.resolve())
    copies = _copies(workspace, model)
    try:
        revision = source.hub_revision(model)
        for copy in copies:
            made_from = copy.artifact.record["inputs"]
            current = {"revision": revision, "tools": tool_versions("nbhelpers")}
            if revision is None or current.items() <= made_from.items():
                return copy
        checkpoint = source.download(model, revision, weights=False)
        checkpoint.shape()  # refuses another architecture before the large download
        return source.download(model, revision, weights=True) if weights else checkpoint
    except CookbookError:
        if not copies:
            raise
        if weights:
            print(f"Using the workspace's copy of {model}: no newer one can be had.")
        return copies[0]


def _copies(workspace: Workspace, name: str) -> list[Model]:
    """The whole models of that name, newest first."""
    tokenizers = {
        workspace.relative(a.folder): Tokenizer(a) for a in workspace.artifacts("tokenizers")
    }
    copies = [
        Model(artifact, tokenizers[artifact.facts["tokenizer"]])
        for artifact in workspace.artifacts("models")
        if artifact.facts["name"] == name and artifact.facts["tokenizer"] in tokenizers
    ]
    return sorted(copies, key=lambda copy: copy.artifact.folder.stat().st_mtime, reverse=True)
