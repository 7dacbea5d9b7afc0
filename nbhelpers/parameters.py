"""What each notebook parameter may be. Its default is in the notebook, and nowhere else.

papermill only warns of an unknown name, passes `false` as a true string, and turns a serial of
digits into a number. So values travel as text, and are converted here by the parameter's kind.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from nbhelpers._core.errors import CookbookError, unknown_name
from nbhelpers._core.textfile import read_text
from nbhelpers.backends import BACKENDS

MAX_TOKENS = 16384
MAX_FILE_BYTES = 10**6
MAX_FILE_VALUES = 5000
PROSE = ("prompt", "follow_up", "participant")
VARIANTS = ("4w", "fp16")  # what may follow a recipe's name


class Kind(NamedTuple):
    annotation: Any  # for pydantic
    complaint: str  # follows the parameter's name


def _text(pattern: str, complaint: str) -> Kind:
    return Kind(Annotated[str, Field(pattern=pattern)], complaint)


def _exists(path: str) -> str:
    if not Path(path).expanduser().exists():
        raise ValueError
    return path


# A number is not turned into text, because 0123456 has already lost its zero.
_AS_TEXT = "(put it in quotes; in papermill, use `-r {name} VALUE`, not -p), not {value!r}."
_WORD = BeforeValidator(lambda value: str(value).strip().lower())
text = Kind(str, f"must be text {_AS_TEXT}")
filled_text = _text(r"\S", f"must be text that is not empty {_AS_TEXT}")
existing_path = Kind(
    Annotated[str, AfterValidator(_exists)], "is {value!r}, which does not exist. Check the path."
)
flag = Kind(Annotated[bool, _WORD], "must be true or false, not {value!r}.")
# These two do not repeat the value, which may hold a secret.
url = _text(
    r"^(https?://[^\s@?#]+)?$",
    "must look like http://HOST:PORT/v1, with no password or query: notebooks keep their "
    "parameters. Put a key in the variable that api_key_variable names.",
)
variable_name = _text(
    r"^[A-Z_][A-Z0-9_]*$", "is the upper-case name of an environment variable, not the key."
)


def number(kind: type, low: float, high: float) -> Kind:
    noun = "a whole number" if kind is int else "a number"
    return Kind(
        Annotated[kind, Field(ge=low, le=high), _WORD],
        f"must be {noun} from {low:g} to {high:g}, not {{value!r}}.",
    )


def _among(choices: Iterable[str], what: str, word: str) -> str:
    if word not in choices:
        raise unknown_name(what, word, filter(None, choices))
    return word


def _word(check: Callable[..., str]) -> Kind:
    return Kind(Annotated[str, AfterValidator(check), _WORD], "must be a name, not {value!r}.")


def one_of(*choices: str) -> Kind:
    return _word(lambda word, info: _among(choices, info.context, word))


def _recipe(word: str) -> str:
    from nbhelpers.export.recipes import RECIPES  # only now: it brings the exporter with it

    return _among(RECIPES, "recipe", word)


def _variant(words: str) -> str:
    recipe, _, rest = words.partition(" ")
    given = [_among(VARIANTS, "variant of a recipe", word) for word in rest.split()]
    return " ".join([_recipe(recipe), *(word for word in VARIANTS if word in given)])


def several(kind: Kind, *, may_be_empty: bool = False) -> Kind:
    """A list, or its items with commas between them: `4,32` is two numbers."""

    def split(value: Any) -> list[Any]:
        if not isinstance(value, list | tuple):
            value = [item.strip(" '\"") for item in str(value).strip("[] ").split(",")]
        return [item for item in value if item != ""]

    def distinct(items: list[Any], info: Any) -> list[Any]:
        if not items and not may_be_empty:
            raise CookbookError(f"{info.context} is empty. Give at least one value.")
        return list(dict.fromkeys(items))

    checks = BeforeValidator(split), AfterValidator(distinct)
    return Kind(Annotated[list[kind.annotation], *checks], kind.complaint)  # type: ignore[name-defined]


_tokens = number(int, 1, MAX_TOKENS)
_quantizations = dict.fromkeys(name for each in BACKENDS.values() for name in each.quantizations)

KINDS: dict[str, Kind] = {
    "workspace": filled_text,
    "run_id": text,
    "target": text,
    "model": filled_text,
    "thinking": flag,
    # 02_export
    "recipe": _word(_recipe),
    "backends": several(one_of(*BACKENDS)),
    "quantization": one_of(*_quantizations),
    "fp16": flag,
    "group_size": number(int, 0, 4096),
    "context_length": number(int, 0, MAX_TOKENS),
    "prefill_chunk": number(int, 0, MAX_TOKENS),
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
    "other_etdump": existing_path,
    "profile_tokens": number(int, 2, 256),
    # 06_quality
    "recipes": several(_word(_variant), may_be_empty=True),
    "text_file": existing_path,
    "passages": number(int, 2, 64),
    "passage_tokens": number(int, 16, 4096),
    "max_answers": number(int, 1, 1000),
    # 07_compare
    "prompt_lengths": several(number(int, 2, MAX_TOKENS)),
    "generation_length": number(int, 2, MAX_TOKENS),
    "repeats": number(int, 1, 1000),
    "settle_seconds": number(float, 0, 3600),
    "cool_celsius": number(float, 0, 100),
    "measurement_id": text,
    "measure": flag,
    "participant": text,
    "baseline": existing_path,
    "tolerance": number(float, 0, 1),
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
    # 09_ship
    "bundle": filled_text,
    "follow_up": filled_text,
}


def convert(values: Mapping[str, Any], valid: Iterable[str]) -> dict[str, Any]:
    """`values`, each as its parameter's kind. A name that a user added to a notebook is left."""
    names = set(valid)
    for name in values:
        if name not in names:
            raise unknown_name("parameter", name, names)
    return {name: _convert(name, v) if name in KINDS else v for name, v in values.items()}


def _convert(name: str, value: Any) -> Any:
    annotation, complaint = KINDS[name]
    value = str(value) if isinstance(value, Path) else value
    try:
        return TypeAdapter(annotation).validate_python(value, context=name)
    except ValidationError:
        # Not chained: pydantic's own message repeats the value.
        raise CookbookError(
            f"{name} {complaint.format(name=name, value=str(value)[:80])}"
        ) from None


class _TextLoader(yaml.BaseLoader):
    """Every scalar stays text, and whatever YAML would drop without a word is refused."""

    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if event.anchor or getattr(event, "tag", None):
            raise yaml.YAMLError(
                f"line {event.start_mark.line + 1} has one of YAML's aliases or tags "
                "(*, & or !), which are not supported. Put such text in quotes."
            )
        self.values += 1
        if self.values > MAX_FILE_VALUES:
            raise yaml.YAMLError(f"it has over {MAX_FILE_VALUES:,} names and values.")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [str(key.value).lower() for key, _ in node.value]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is given twice")
        for name, (_, value) in zip(names, node.value, strict=True):
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                _refuse_cut_text(name, item)
        return dict(zip(names, super().construct_mapping(node, deep).values(), strict=True))


def _refuse_cut_text(name: str, node: Any) -> None:
    """YAML ends unquoted text at ` #`. That is surely a comment only after a name, as `# ...`."""
    if node.id == "scalar" and not node.style:
        doubtful = re.compile(r" +#" if name in PROSE else r" +#\S")
        is_text = KINDS.get(name) in (text, filled_text, existing_path)
        if is_text and doubtful.match(node.end_mark.buffer, node.end_mark.pointer):
            raise yaml.YAMLError(
                f"the # on line {node.end_mark.line + 1} would cut {name} to {node.value[:80]!r}. "
                "Put the text in quotes, with any comment after them."
            )


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        content = yaml.load(read_text(path, limit_bytes=MAX_FILE_BYTES), _TextLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise CookbookError(f"{path} is not valid YAML: {problem}") from error
    if not isinstance(content, dict):
        raise CookbookError(f"{path} should hold lines of the form `name: value`.")
    return content
