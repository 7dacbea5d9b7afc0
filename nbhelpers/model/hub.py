"""Download from the Hugging Face Hub by name, into the cache that its other clients use."""

import re
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError

from nbhelpers._core import CookbookError, Json, Progress
from nbhelpers.model.tokenizer_import import TOKENIZER_FILES, VOCABULARY_FILES

SAFETENSORS = ("model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
PICKLES = ("pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin")


def download(repo_id: str, *, weights: bool, revision: str | None = None) -> Path:
    """Fetch the small files, and the weights if asked. With no network, use the cache."""
    if Path(repo_id).exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id):
        raise CookbookError(
            f"The model {repo_id!r} is neither a folder nor a Hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    unreachable = None
    try:  # the download itself would wait for ever on a network that drops its packets
        with suppress(HfHubHTTPError):
            hub.model_info(repo_id, timeout=10)
    except Exception as error:  # the Hub's HTTP client, and so its exceptions, differ by release
        unreachable = error

    def fetch(*patterns: str, shown: bool = False) -> Path:
        options: Json = {"revision": revision, "local_files_only": bool(unreachable)}
        options["tqdm_class"] = Progress if shown else _Silent
        try:
            return Path(hub.snapshot_download(repo_id, allow_patterns=list(patterns), **options))
        except Exception as error:  # `from None`: the Hub's exceptions quote request details
            raise CookbookError(_explain(repo_id, error, unreachable)) from None

    folder = fetch("adapter_config.json", *set(TOKENIZER_FILES) - set(VOCABULARY_FILES))
    if not (folder / "tokenizer.json").is_file():
        fetch(*VOCABULARY_FILES)
    if weights:
        with suppress(CookbookError):
            fetch("README.md")  # for the licence
        shown = not any(folder.glob("*.safetensors"))  # or it would draw bars with nothing in them
        if not any(fetch(*SAFETENSORS, shown=shown).glob("*.safetensors")):
            fetch(*PICKLES, shown=shown)
    return folder


class _Silent(Progress):
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        return False


def _explain(repo_id: str, error: BaseException, unreachable: Exception | None) -> str:
    if unreachable:
        return (
            f"{repo_id} is not on this computer, and the Hub cannot be reached "
            f"({type(unreachable).__name__}). Connect to the network, give a folder as the model, "
            "or unpack a teacher's pack."
        )
    refusals = [each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError)]
    status = refusals[0].response.status_code if refusals else None
    if status == 404:
        return f"{repo_id} is neither a folder here nor a model on the Hub. Check its spelling."
    if status in (401, 403):
        return (
            f"The Hub refused {repo_id} (HTTP {status}): it is gated, private or misspelt, or "
            "your token lacks a permission. To gain access:\n"
            f"  1. Sign in at https://huggingface.co/{repo_id} and accept the licence.\n"
            "  2. Wait for the approval, then make a read token in your account's settings. "
            "A fine-grained one needs read access to public gated repositories.\n"
            "  3. Run `hf auth login`, or set HF_TOKEN, and try again."
        )
    cause = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__
    return f"The download of {repo_id} stopped ({cause}). Run again: whole files are kept."
