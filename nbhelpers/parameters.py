"""What each notebook parameter may be. Its default is in the notebook, and nowhere else.

papermill only warns of an unknown name, passes `false` as a true string, and turns a serial of
digits into a number. So values travel as text, and are converted here by the parameter's kind.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from nbhelpers._core.errors import CookbookError, unknown_name
from nbhelpers._core.textfile import read_text
from nbhelpers.export.recipes import BACKENDS, MAX_CONTEXT_LENGTH, MODES, RECIPES

Kind = Callable[[str, Any], Any]
MAX_FILE_BYTES = 10**6


def _wrong(name: str, value: Any, wanted: str) -> CookbookError:
    return CookbookError(f"{name} must be {wanted}, not {str(value)[:80]!r}.")


def text(name: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise _wrong(name, value, "text (put it in quotes)")
    if not isinstance(value, str | Path):
        # The conversion cannot be undone: 0123456 has lost its zero.
        raise _wrong(name, value, f"text (in papermill, use `-r {name} VALUE`, not -p)")
    return str(value)


def filled_text(name: str, value: Any) -> str:
    if not text(name, value).strip():
        raise CookbookError(f"{name} is empty. Give it a value, or leave it out.")
    return str(value)


def existing_path(name: str, value: Any) -> str:
    if text(name, value) and not Path(value).expanduser().exists():
        raise CookbookError(f"{name} is {str(value)!r}, which does not exist. Check the path.")
    return str(value)


def flag(name: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "yes", "no", "on", "off", "1", "0"):
        raise _wrong(name, value, "true or false")
    return word in ("true", "yes", "on", "1")


def number(kind: type, low: float, high: float) -> Kind:
    def convert(name: str, value: Any) -> Any:
        try:
            converted = kind(str(value))
        except ValueError:
            converted = math.nan
        if not low <= converted <= high:
            noun = "a whole number" if kind is int else "a number"
            raise _wrong(name, value, f"{noun} from {low:g} to {high:g}")
        return converted

    return convert


def one_of(*choices: str) -> Kind:
    def convert(name: str, value: Any) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise unknown_name(name, str(value), filter(None, choices))
        return word

    return convert


def several(kind: Kind, *, may_be_empty: bool = False) -> Kind:
    """A list, or its items with commas between them: `4,32` is two numbers."""

    def convert(name: str, value: Any) -> list[Any]:
        if not isinstance(value, list | tuple):
            value = [item.strip(" '\"") for item in str(value).strip("[] ").split(",")]
        items = list(dict.fromkeys(kind(name, item) for item in value if item != ""))
        if not items and not may_be_empty:
            raise CookbookError(f"{name} is empty. Give at least one value.")
        return items

    return convert


def url(name: str, value: Any) -> str:
    # Neither message repeats the value, which may hold a secret.
    if text(name, value) and not re.fullmatch(r"https?://[^\s@?#]+", value):
        raise CookbookError(
            f"{name} must look like http://HOST:PORT/v1, with no password or query: notebooks keep "
            "their parameters. Put a key in the variable that api_key_variable names."
        )
    return str(value)


def variable_name(name: str, value: Any) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(value)):
        raise CookbookError(
            f"{name} is the upper-case name of an environment variable, not the key."
        )
    return str(value)


_tokens = number(int, 1, MAX_CONTEXT_LENGTH)

KINDS: dict[str, Kind] = {
    "workspace": filled_text,
    "run_id": text,
    "target": text,
    "model": filled_text,
    # 02_export
    "recipe": one_of(*RECIPES),
    "backends": several(one_of(*BACKENDS)),
    "quantization": one_of(*MODES),
    "group_size": number(int, 0, 4096),
    "context_length": number(int, 8, MAX_CONTEXT_LENGTH),
    "prefill_chunk": number(int, 0, MAX_CONTEXT_LENGTH),
    "calibration_text": existing_path,
    "pte": existing_path,
    "tokenizer": existing_path,
    # 03_build
    "runner": existing_path,
    "checkout": existing_path,
    "ndk": existing_path,
    "host_vulkan": flag,
    "jobs": number(int, 0, 1024),
    # 04_deploy and 05_profile
    "backend": one_of("", *BACKENDS),
    "prompt": filled_text,
    "max_new_tokens": _tokens,
    "temperature": number(float, 0, 1),
    "cpu_threads": number(int, 0, 256),
    "timeout_seconds": number(float, 1, 86400),
    "etdump": existing_path,
    "profile_tokens": number(int, 2, 256),
    # 06_quality
    "recipes": several(one_of(*RECIPES), may_be_empty=True),
    "text_file": existing_path,
    "passages": number(int, 2, 64),
    "passage_tokens": number(int, 16, 4096),
    # 07_compare
    "prompt_lengths": several(number(int, 2, MAX_CONTEXT_LENGTH)),
    "generation_length": number(int, 2, MAX_CONTEXT_LENGTH),
    "repeats": number(int, 1, 1000),
    "settle_seconds": number(float, 0, 3600),
    "cool_celsius": number(float, 0, 100),
    "measurement_id": text,
    "measure": flag,
    "participant": text,
    # 08_serve
    "endpoint": one_of("pte", "cloud-ai-100", "url"),
    "base_url": url,
    "served_model": text,
    "api_key_variable": variable_name,
    "concurrency": several(number(int, 1, 256)),
    "archive": one_of("qpc", "onnx"),
    "qpc_path": existing_path,
    "device_ids": several(number(int, 0, 255), may_be_empty=True),
    "vllm_python": filled_text,
    "port": number(int, 0, 65535),
}


def convert(values: Mapping[str, Any], valid: Iterable[str]) -> dict[str, Any]:
    """`values`, each as its parameter's kind. A name that a user added to a notebook is left."""
    names = set(valid)
    for name in values:
        if name not in names:
            raise unknown_name("parameter", name, names)
    return {name: KINDS[name](name, v) if name in KINDS else v for name, v in values.items()}


class _TextLoader(yaml.BaseLoader):
    """Every scalar stays text, and a key given twice is refused, not overwritten."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # nested aliases can expand without bound
            raise yaml.YAMLError("aliases (*name) are not supported; put such text in quotes")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [str(key.value).lower() for key, _ in node.value]
        if repeated := [key for key in set(keys) if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is given twice")
        return {
            str(key).lower(): value for key, value in super().construct_mapping(node, deep).items()
        }


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        content = yaml.load(read_text(path, limit_bytes=MAX_FILE_BYTES), _TextLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise CookbookError(f"{path} is not valid YAML: {problem}") from error
    if not isinstance(content, dict):
        raise CookbookError(f"{path} should hold lines of the form `name: value`.")
    return content
