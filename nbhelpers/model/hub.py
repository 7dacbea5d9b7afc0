"""Download from the Hugging Face Hub by name, into the cache that its other clients use.

Each file is asked for by its name, as `transformers` does: a mirror need not list folders.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError

from nbhelpers._core import CookbookError, Progress
from nbhelpers.model import files


def is_hub_id(name: str) -> bool:
    """Whether `name` has the form owner/model, and is no path on this computer."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).exists()


def download(repo_id: str, *, weights: bool, revision: str | None = None) -> Path:
    """Fetch the small files, and the weights if asked. With no network, use the cache."""
    if not is_hub_id(repo_id):
        raise CookbookError(
            f"The model {repo_id!r} is neither a folder nor a Hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    repository = _Repository(repo_id, revision)
    folder = repository.fetch_first((files.CONFIG, files.ADAPTER_CONFIG)).parent
    small = (files.ADAPTER_CONFIG, *files.ORDINARY_TOKENIZER, *files.TOKENIZER_SETTINGS)
    with ThreadPoolExecutor() as pool:  # each one is a wait for the network
        list(pool.map(repository.fetch, dict.fromkeys(small)))
    if not (folder / "tokenizer.json").is_file():
        for name in files.VOCABULARIES:
            repository.fetch(name)
    with suppress(CookbookError):  # it only names the licence
        repository.fetch(files.CARD)
    if weights:
        _fetch_weights(repository, folder)
    return folder


def download_card(repo_id: str) -> Path | None:
    """The model's card, if it can be had."""
    try:
        return _Repository(repo_id, None).fetch(files.CARD)
    except CookbookError:
        return None


def _fetch_weights(repository: "_Repository", folder: Path) -> None:
    if (folder / files.ADAPTER_CONFIG).is_file():
        repository.fetch_first(files.ADAPTER_WEIGHTS, shown=True)
        if not any(repository.fetch(name, shown=True) for name in files.WEIGHTS):
            return  # the adapter's base is elsewhere
    first = repository.fetch_first(files.WEIGHTS, shown=True)
    for name in files.shards_of(first):
        repository.fetch_first((name,), shown=True)


class _Repository:
    """One commit of one model on the Hub."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.repo_id = repo_id
        self.revision = revision
        self.is_confirmed = False  # whether the Hub has shown that it knows this name
        self.unreachable: Exception | None = None
        try:  # a download would wait for ever on a network that drops its packets
            huggingface_hub.model_info(repo_id, timeout=10)
            self.is_confirmed = True
        except HfHubHTTPError:
            pass  # a mirror may serve files and nothing else
        except Exception as error:  # the Hub's HTTP client, and its exceptions, differ by release
            self.unreachable = error
        self.has_served_a_file = False

    def fetch(self, name: str, shown: bool = False) -> Path | None:
        """The file in the cache, or None if the model has none of that name."""
        if self.has_served_a_file:
            known = huggingface_hub.try_to_load_from_cache(
                self.repo_id, name, revision=self.revision
            )
            if known is huggingface_hub._CACHED_NO_EXIST:
                return None
        try:
            cached = huggingface_hub.hf_hub_download(
                self.repo_id,
                name,
                revision=self.revision,
                local_files_only=self.unreachable is not None,
                tqdm_class=Progress if shown else _Silent,
            )
        except Exception as error:
            if self._means_no_such_file(error):
                return None
            # `from None`: the Hub's exceptions quote the request's details.
            raise CookbookError(self._explain(error)) from None
        if not self.has_served_a_file:
            self.revision = Path(cached).parent.name  # every later file is of the same commit
            self.is_confirmed = self.has_served_a_file = True
        return Path(cached)

    def fetch_first(self, names: tuple[str, ...], shown: bool = False) -> Path:
        """The first of these files that the model has. It is an error if it has none."""
        for name in names:
            if path := self.fetch(name, shown):
                return path
        if self.unreachable:
            raise CookbookError(
                f"{self.repo_id} is not on this computer, and the Hub cannot be reached "
                f"({type(self.unreachable).__name__}). Connect to the network, give a folder as "
                "the model, or unpack a teacher's pack."
            )
        if self.is_confirmed:
            raise CookbookError(
                f"{self.repo_id} is on the Hub, which serves no {' or '.join(names)} for it. "
                "Give a model that transformers saved, in floats: for a GGUF or ONNX file, "
                "that is the model it was made from."
            )
        raise CookbookError(
            f"{self.repo_id} is neither a folder here nor a model on the Hub. Check its spelling."
        )

    def _means_no_such_file(self, error: Exception) -> bool:
        if self.unreachable:
            return isinstance(error, LocalEntryNotFoundError)
        if _status_of(error) == 403 and not isinstance(error, GatedRepoError):
            return self.has_served_a_file  # as a mirror in a storage bucket answers
        return _status_of(error) == 404

    def _explain(self, error: Exception) -> str:
        status = _status_of(error)
        if status in (401, 403):
            reason = "gated or private" if self.is_confirmed else "gated, private or misspelt"
            return (
                f"The Hub refused {self.repo_id} (HTTP {status}): it is {reason}, or "
                "your token lacks a permission. To gain access:\n"
                f"  1. Sign in at https://huggingface.co/{self.repo_id} and accept the licence.\n"
                "  2. Wait for the approval, then make a read token in your account's settings. "
                "A fine-grained one needs read access to public gated repositories.\n"
                "  3. Run `hf auth login`, or set HF_TOKEN, and try again."
            )
        cause = getattr(error, "strerror", None) or type(error).__name__
        if status:
            cause = f"HTTP {status}"
        return f"The download of {self.repo_id} stopped ({cause}). Run again: whole files are kept."


def _status_of(error: Exception) -> int | None:
    for each in (error, error.__cause__):
        if isinstance(each, HfHubHTTPError):
            return each.response.status_code
    return None


class _Silent(Progress):
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        return False
