"""The workspace's models and tokenizers: find one, or make it and keep it."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from nbhelpers._core import CookbookError, Json, advance, as_if_absent, report_status
from nbhelpers.model import source
from nbhelpers.model.files import META_PARAMS, META_WEIGHTS
from nbhelpers.model.shape import Shape
from nbhelpers.model.source import Checkpoint
from nbhelpers.model.tokenizer import Tokenizer, TokenizerFacts
from nbhelpers.model.tokenizer_import import (
    TokenizerOptions,
    read_template,
    require_fit,
    say_if_no_template,
    tokenizer_files,
    write_tokenizer,
)
from nbhelpers.workspace import Artifact, Workspace, file_sha256, require_disk, tool_versions

# Has an empty file for each name that was given as a folder on this computer. A pack leaves it out.
FOLDER_NAMES = "models/.from-folders"


class StoredTokenizer(Tokenizer):
    """A tokenizer that is an artifact of a workspace."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact.folder, TokenizerFacts.model_validate(artifact.facts))
        self.artifact = artifact


class Model:
    """A converted model in a workspace: its weights in Meta's layout, and its tokenizer."""

    def __init__(self, artifact: Artifact, tokenizer: StoredTokenizer) -> None:
        self.artifact = artifact
        self.tokenizer = tokenizer
        self.name: str = artifact.facts["name"]
        self.shape = Shape(**artifact.facts["shape"])
        self.base_model: str | None = artifact.facts["base_model"]  # a Hub id
        self.licence: str | None = artifact.facts["licence"]
        self.weights_path = artifact.folder / META_WEIGHTS
        # What anything made from this model lists among its inputs.
        self.content = {
            "name": self.name,
            "weights": artifact.sha256(META_WEIGHTS),
            "shape": artifact.facts["shape"],
            "tokenizer": tokenizer.artifact.folder.name,
        }


def import_tokenizer(
    workspace: Workspace,
    path: Path,
    thinking: bool = False,
    rows: int | None = None,
    chat_template: str = "",
    stop_ids: tuple[int, ...] = (),
) -> StoredTokenizer:
    """The tokenizer that `path` is a file of. The other arguments are `TokenizerOptions`."""
    options = TokenizerOptions(thinking, rows, chat_template, stop_ids)
    inputs = {
        "files": {name: file_sha256(file) for name, file in tokenizer_files(path).items()},
        "options": options._asdict(),
        "tools": tool_versions("nbhelpers"),
    }

    def build(folder: Path) -> Json:
        return write_tokenizer(path, folder, options).model_dump(mode="json")

    return StoredTokenizer(workspace.make("tokenizers", "tokenizer", inputs, build))


def look_up(workspace: Workspace, model: str, base_model: str = "") -> Shape:
    """A model's dimensions, before any weights are downloaded."""
    try:
        checkpoint = source.find(model, weights=False, base_model=base_model)
    except CookbookError as error:
        return _copies_or_raise(workspace, model, base_model, error)[-1].shape
    return _shape_of(checkpoint, _converted(workspace, checkpoint))


def _shape_of(checkpoint: Checkpoint, converted: Artifact | None) -> Shape:
    return Shape(**converted.facts["shape"]) if converted else checkpoint.shape()


def prepare(
    workspace: Workspace,
    model: str,
    thinking: bool = False,
    base_model: str = "",
    chat_template: str = "",
) -> Model:
    """Download, convert and check a model, unless that is done.

    `base_model` is an adapter's base, and `chat_template` a template's file, in place of what the
    model's folder says.
    """
    template = read_template(chat_template)

    def stored_copy(error: CookbookError) -> Model:
        copies = _copies_or_raise(workspace, model, base_model, error)
        alike = [copy for copy in copies if copy.tokenizer.thinking == thinking]
        message = f"Using the workspace's copy of {model}: no newer one can be had."
        print(message)
        report_status(message)
        return _with_settings(workspace, (alike or copies)[-1], thinking, template)

    try:
        checkpoint = source.find(model, weights=False, base_model=base_model)
    except CookbookError as error:
        return stored_copy(error)
    converted = _converted(workspace, checkpoint)
    shape = _shape_of(checkpoint, converted)  # refuses before the large download
    if not converted:
        try:
            checkpoint = source.find(model, weights=True, base_model=base_model)
        except CookbookError as error:
            return stored_copy(error)

    template = template or read_template(checkpoint.template_file())
    stop_ids = tuple(checkpoint.stop_ids())
    tokenizer = import_tokenizer(
        workspace, checkpoint.tokenizer_file(), thinking, shape.vocab_size, template, stop_ids
    )
    require_fit(tokenizer, shape.vocab_size)
    say_if_no_template(tokenizer)
    facts = {"name": checkpoint.name, "tokenizer": tokenizer.artifact.place}
    facts |= checkpoint.origin()._asdict()
    if converted:
        artifact = _with_facts(workspace, converted, facts)
    else:
        artifact = _convert(workspace, checkpoint, facts)
    if Path(model).expanduser().is_dir():
        (workspace.root / FOLDER_NAMES).mkdir(exist_ok=True)
        (workspace.root / FOLDER_NAMES / checkpoint.name).touch()
    return Model(artifact, tokenizer)


def _convert(workspace: Workspace, checkpoint: Checkpoint, facts: Json) -> Artifact:
    def job(folder: Path) -> Json:
        import torch

        from nbhelpers.model.convert import from_checkpoint

        with as_if_absent("scipy", "torchao"):  # transformers wants them for other kinds of model
            model = from_checkpoint(checkpoint)
        advance(0.8, "saving")
        size = sum(tensor.nbytes for tensor in set(model.weights.values()))
        require_disk(folder, size * 1.05, "The converted checkpoint")
        torch.save(model.weights, folder / META_WEIGHTS)
        (folder / META_PARAMS).write_text(json.dumps(model.shape.upstream_params(), indent=1))
        return facts | {"shape": asdict(model.shape), "check": model.check._asdict()}

    inputs = _made_from(checkpoint) | facts
    return workspace.compute("models", Path(checkpoint.name).name, inputs, "Converting", job)


def _with_facts(workspace: Workspace, converted: Artifact, facts: Json) -> Artifact:
    """The same converted weights with another tokenizer or licence."""

    def build(folder: Path) -> Json:
        for name in converted.record["files"]:
            try:
                (folder / name).hardlink_to(converted.folder / name)
            except OSError:  # as on exFAT
                shutil.copyfile(converted.folder / name, folder / name)
        return converted.facts | facts

    inputs = converted.record["inputs"] | facts
    return workspace.make("models", Path(inputs["name"]).name, inputs, build)


def _made_from(checkpoint: Checkpoint) -> Json:
    """What a conversion depends on."""
    paths = [*checkpoint.model_files().values(), *checkpoint.adapter_files().values()]
    return {"files": sorted(set(map(_identity, paths))), "tools": tool_versions("nbhelpers")}


def _identity(path: Path) -> str:
    """A file from the Hub is known by its commit, so that it need not be downloaded to be known."""
    if path.parent.parent.name == "snapshots" and path.is_symlink():
        return path.parent.name
    return f"{path.name} {file_sha256(path)}"


def _converted(workspace: Workspace, checkpoint: Checkpoint) -> Artifact | None:
    """A whole model that was converted from these very weights."""
    made_from = _made_from(checkpoint) | {"name": checkpoint.name}
    for artifact in workspace.artifacts("models"):
        if made_from.items() <= artifact.record["inputs"].items() and not artifact.damaged_files():
            return artifact
    return None


def _copies_or_raise(
    workspace: Workspace, name: str, base_model: str, error: CookbookError
) -> list[Model]:
    """The copies, oldest first, of a pack's model or of a Hub model that cannot be had now.

    `error` says why the model itself was not found, and is raised if there is no copy.
    """
    if Path(name).expanduser().exists():
        raise error
    if Path(name).name == name and (workspace.root / FOLDER_NAMES / name).is_file():
        raise CookbookError(
            f"There is no folder {name} here. The workspace has a model that came from a folder "
            "of that name, but that may since have changed, so it is not used. Give the path of "
            "the model's folder."
        )
    tokenizers = {each.place: each for each in workspace.artifacts("tokenizers")}
    copies = []
    for artifact in workspace.artifacts("models"):
        if artifact.facts["name"] != name or base_model not in ("", artifact.facts["base_model"]):
            continue
        tokenizer = tokenizers.get(artifact.facts["tokenizer"])
        if tokenizer and not artifact.damaged_files() and not tokenizer.damaged_files():
            copies.append(Model(artifact, StoredTokenizer(tokenizer)))
    if not copies:
        raise error
    return copies


def _with_settings(workspace: Workspace, copy: Model, thinking: bool, template: str) -> Model:
    """A stored model, with its tokenizer made again from the stored files if that is needed."""
    old = copy.tokenizer
    # Such a tokenizer was split by AutoTokenizer's rules, with the model's own file unused.
    is_outdated = old.facts.app is None and old.host_path != old.path
    if old.thinking == thinking and not template and not is_outdated:
        return copy
    rows, stop_ids = copy.shape.vocab_size, tuple(old.eos_ids)
    tokenizer = import_tokenizer(workspace, old.path, thinking, rows, template, stop_ids)
    facts = {"name": copy.name, "tokenizer": tokenizer.artifact.place}
    return Model(_with_facts(workspace, copy.artifact, facts), tokenizer)
