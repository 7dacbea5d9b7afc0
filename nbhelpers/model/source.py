"""Where a model comes from: a folder, or the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from nbhelpers._core.console import Progress, shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.textfile import read_json_object
from nbhelpers.model.shape import Shape, from_hf_config, from_meta_params

META_WEIGHTS = "consolidated.00.pth"
HF_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
)
HF_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
HUB_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Checkpoint:
    """A folder on this computer, in Meta's layout or in Hugging Face's."""

    folder: Path

    @property
    def is_meta(self) -> bool:
        return (self.folder / "params.json").is_file() and (self.folder / META_WEIGHTS).is_file()

    @property
    def name(self) -> str:
        return (self.folder.parent if self.folder.name == "original" else self.folder).name

    def shape(self) -> Shape:
        if self.is_meta:
            return from_meta_params(read_json_object(self.folder / "params.json"))
        if not (self.folder / "config.json").is_file():
            raise CookbookError(
                f"{shorten(self.folder)} is not a model. Give Meta's original/ folder "
                f"({META_WEIGHTS}, params.json, tokenizer.model) or a Hugging Face folder "
                "(config.json, model.safetensors, tokenizer.json)."
            )
        return from_hf_config(read_json_object(self.folder / "config.json"))

    def tokenizer_file(self) -> Path:
        return self._existing("tokenizer.model" if self.is_meta else "tokenizer.json")

    def weight_files(self) -> list[Path]:
        if self.is_meta:
            if (self.folder / "consolidated.01.pth").exists():
                raise CookbookError(
                    "This checkpoint is split for several GPUs. Use its Hugging Face form."
                )
            return [self.folder / META_WEIGHTS]
        for name in HF_WEIGHTS:
            if (self.folder / name).is_file():
                return [self.folder / name]
            if (index := self.folder / f"{name}.index.json").is_file():
                shards = set(read_json_object(index)["weight_map"].values())
                return [self._existing(shard) for shard in sorted(shards)]
        return [self._existing(HF_WEIGHTS[0])]

    def _existing(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise CookbookError(f"{shorten(self.folder)} lacks {name}. Copy or download it again.")
        return self.folder / name


def hub_revision(repo_id: str) -> str | None:
    """The repository's newest commit, or None when the Hub cannot be reached."""
    if Path(repo_id).exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id):
        raise CookbookError(
            f"The model {repo_id!r} is neither a folder nor a Hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    try:
        with _explained(repo_id):
            return hub.model_info(repo_id, timeout=HUB_TIMEOUT_SECONDS).sha
    except CookbookError:
        raise
    except Exception:  # the Hub's HTTP client, and so its exceptions, differ between releases
        return None


def download(repo_id: str, revision: str | None, *, weights: bool) -> Checkpoint:
    """Fetch the small files, and the weights if asked. With no revision, use the Hub's cache."""

    def fetch(*patterns: str) -> Path:
        try:
            with _explained(repo_id):
                folder = hub.snapshot_download(
                    repo_id,
                    revision=revision,
                    allow_patterns=list(patterns),
                    local_files_only=revision is None,
                    tqdm_class=Progress if weights else _Silent,
                )
        except CookbookError:
            raise
        except Exception as error:  # as above, there is no telling which
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise CookbookError(
                f"The download of {repo_id} stopped ({cause}). Run again: whole files are kept."
            ) from None
        return Path(str(folder))

    if not weights:
        return Checkpoint(fetch(*HF_TOKENIZER_FILES))
    folder = fetch(*HF_TOKENIZER_FILES, "model*.safetensors", "model.safetensors.index.json")
    if not any(folder.glob("model*.safetensors")):
        fetch("pytorch_model*.bin", "pytorch_model.bin.index.json")
    return Checkpoint(folder)


class _Silent(Progress):
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        return False


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    # `from None` throughout: the Hub's exceptions quote request details.
    try:
        yield
    except hub_errors.LocalEntryNotFoundError:
        raise CookbookError(
            f"{repo_id} is not on this computer, and the Hub did not supply it. Connect to the "
            "network, give a folder as the model, or unpack a teacher's pack."
        ) from None
    except hub_errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise
        if status == 404:
            raise CookbookError(
                f"{repo_id} is neither a folder here nor a model on the Hub. Check its spelling."
            ) from None
        raise CookbookError(
            f"The Hub refused {repo_id} (HTTP {status}): it is gated, private or misspelt. "
            "To gain access:\n"
            f"  1. Sign in at https://huggingface.co/{repo_id} and accept the licence.\n"
            "  2. Wait for the approval, then make a read token in your account's settings.\n"
            "  3. Run `hf auth login`, or set HF_TOKEN, and try again."
        ) from None
