"""What each notebook parameter may be. Its default is in the notebook, and nowhere else.

papermill only warns of an unknown name, passes `false` as a true string, and turns a serial of
digits into a number. So values travel as text, and are converted here by the parameter's kind.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from nbhelpers._core import CookbookError, Json, read_text, require_known
from nbhelpers.backends import BACKENDS, QUANTIZATIONS

MAX_TOKENS = 16384
MAX_FILE_BYTES = 10**6
MAX_FILE_VALUES = 5000
PROSE = ("prompt", "follow_up", "system_prompt", "participant")
VARIANTS = ("4w", "fp16", "int8")  # what may follow a recipe's name
Kind = Callable[[str, Any], Any]  # from a parameter's name and value to what the notebook gets


def _typed(annotation: Any, complaint: str, **limits: Any) -> Kind:
    def convert(name: str, value: Any) -> Any:
        given = value if annotation is str else str(value).strip()
        try:
            return TypeAdapter(Annotated[annotation, Field(**limits)]).validate_python(given)
        except ValidationError:  # not chained: pydantic's own message repeats the value
            wording = complaint.format(name=name, value=str(value)[:80])
            raise CookbookError(f"{name} {wording}") from None

    return convert


# A number is not turned into text, because 0123456 has already lost its zero.
_AS_TEXT = "(put it in quotes; in papermill, use `-r {name} VALUE`, not -p), not {value!r}."
text = _typed(str, f"must be text {_AS_TEXT}")
filled_text = _typed(str, f"must be text that is not empty {_AS_TEXT}", pattern=r"\S")
flag = _typed(bool, "must be true or false, not {value!r}.")
# These two do not repeat the value, which may hold a secret.
url = _typed(
    str,
    "must look like http://HOST:PORT/v1, with no password or query: notebooks keep their "
    "parameters. Put a key in the variable that api_key_variable names.",
    pattern=r"^(https?://[^\s@?#]+)?$",
)
variable_name = _typed(
    str, "is an environment variable's upper-case name, not the key.", pattern="^[A-Z_][A-Z0-9_]*$"
)


def number(kind: type, low: float, high: float) -> Kind:
    """The kind of an int or a float from `low` to `high`."""
    noun = "a whole number" if kind is int else "a number"
    return _typed(kind, f"must be {noun} from {low} to {high}, not {{value!r}}.", ge=low, le=high)


def existing_path(name: str, value: Any) -> str:
    """A file or folder that exists, or else empty text."""
    if not Path(text(name, value)).expanduser().exists():
        raise CookbookError(f"{name} is {value[:80]!r}, which does not exist. Check the path.")
    return value


def path_or_none(name: str, value: Any) -> str | None:
    """Only None means that there is none: a script's unset variable gives empty text."""
    if value is None:
        return None
    if not text(name, value).strip():
        raise CookbookError(f"{name} is given, but is empty. Give its path, or leave {name} out.")
    return existing_path(name, value)


def one_of(*choices: str, may_be_empty: bool = False) -> Kind:
    """The kind of a word among `choices`, in any case."""

    def convert(name: str, value: Any) -> str:
        word = str(value).strip().lower()
        return require_known(name, word, choices) if word or not may_be_empty else word

    return convert


def recipe(_name: str, value: Any) -> str:
    """A recipe's name."""
    from nbhelpers.export import RECIPES  # only now: it brings the exporter with it

    return one_of(*RECIPES)("recipe", value)


def variant(name: str, value: Any) -> str:
    """A recipe's name, which words of `VARIANTS` may follow, as in "lean 4w"."""
    first, _, rest = str(value).strip().lower().partition(" ")
    given = [require_known("variant of a recipe", word, VARIANTS) for word in rest.split()]
    return " ".join([recipe(name, first), *(word for word in VARIANTS if word in given)])


def several(kind: Kind, *, may_be_empty: bool = False) -> Kind:
    """A list, or its items with commas between them: `4,32` is two numbers."""

    def convert(name: str, value: Any) -> list[Any]:
        if not isinstance(value, list | tuple):
            value = [item.strip(" '\"") for item in str(value).strip("[] ").split(",")]
        items = [kind(name, item) for item in value if item != ""]
        if not items and not may_be_empty:
            raise CookbookError(f"{name} is empty. Give at least one value.")
        return list(dict.fromkeys(items))

    return convert


KINDS: dict[str, Kind] = {
    **dict.fromkeys(("run_id", "target", "measurement_id", "participant", "served_model"), text),
    **dict.fromkeys(("workspace", "model", "bundle", "vllm_python"), filled_text),
    **dict.fromkeys(("base_model", "chat_template"), text),
    **dict.fromkeys(("prompt", "follow_up", "system_prompt"), text),
    **dict.fromkeys(("thinking", "fp16", "host_vulkan", "measure", "prompt_cache"), flag),
    **dict.fromkeys(("pte", "tokenizer", "runner", "checkout", "ndk", "qpc_path"), existing_path),
    **dict.fromkeys(("calibration_text", "text_file", "json_schema"), existing_path),
    "baseline": path_or_none,
    **dict.fromkeys(("etdump", "other_etdump"), existing_path),
    "recipe": recipe,
    "recipes": several(variant, may_be_empty=True),
    "backend": one_of(*BACKENDS, may_be_empty=True),
    "backends": several(one_of(*BACKENDS)),
    "quantization": one_of(*QUANTIZATIONS),
    "kv_cache": one_of("float32", "int8"),
    "max_megabytes": number(float, 0, 10**6),
    "group_size": number(int, 0, 4096),
    "context_length": number(int, 0, MAX_TOKENS),
    "prefill_chunk": number(int, 0, MAX_TOKENS),
    "jobs": number(int, 0, 1024),
    "max_new_tokens": number(int, 0, MAX_TOKENS),
    "temperature": number(float, 0, 1),
    "cpu_threads": number(int, 0, 256),
    "timeout_seconds": number(float, 1, 86400),
    "new_trace": flag,
    "profile_tokens": number(int, 2, 256),
    "passages": number(int, 2, 64),
    "passage_tokens": number(int, 16, 4096),
    "max_answers": number(int, 1, 1000),
    "prompt_lengths": several(number(int, 2, MAX_TOKENS), may_be_empty=True),
    "generation_length": number(int, 2, MAX_TOKENS),
    "repeats": number(int, 1, 1000),
    "settle_seconds": number(float, 0, 3600),
    "cool_celsius": number(float, 0, 100),
    "tolerance": number(float, 0, 1),
    "endpoint": one_of("pte", "cloud-ai-100", "url"),
    "base_url": url,
    "api_key_variable": variable_name,
    "concurrency": several(number(int, 1, 256)),
    "archive": one_of("qpc", "onnx"),
    "device_ids": several(number(int, 0, 255), may_be_empty=True),
    "port": number(int, 0, 65535),
}


def convert(values: Mapping[str, Any], valid: Collection[str]) -> Json:
    """`values`, each as its parameter's kind. A name that a user added to a notebook is left."""
    for name in values:
        require_known("parameter", name, valid)
    converted = dict(values)
    for name, value in values.items():
        if name in KINDS:
            converted[name] = KINDS[name](name, str(value) if isinstance(value, Path) else value)
    return converted


def _entries(source: str) -> Json:
    """Every scalar stays text, and whatever YAML would drop without a word is refused."""
    events: Iterator[Any] = yaml.parse(source)
    for count, event in enumerate(events):
        if getattr(event, "anchor", None) or getattr(event, "tag", None):
            raise yaml.YAMLError(
                f"line {event.start_mark.line + 1} has one of YAML's aliases or tags "
                "(*, & or !), which are not supported. Put such text in quotes."
            )
        if count > MAX_FILE_VALUES:
            raise yaml.YAMLError(f"it has over {MAX_FILE_VALUES:,} names and values.")
    root = yaml.compose(source, yaml.BaseLoader)
    if root is None or not root.value:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise yaml.YAMLError("it should hold lines of the form `name: value`.")
    content = {}
    for key, node in root.value:
        name = str(key.value).lower()
        if name in content:
            raise yaml.YAMLError(f"{name} is given twice")
        scalars = node.value if node.id == "sequence" else [node]
        for scalar in scalars:
            _refuse_cut_text(name, scalar)
        content[name] = yaml.BaseLoader("").construct_document(node)
    return content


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


def read_yaml(path: str | Path) -> Json:
    """A file of `name: value` lines. Each value is text, or a list of texts."""
    try:
        return _entries(read_text(path, limit_bytes=MAX_FILE_BYTES))
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise CookbookError(f"{path} is not valid YAML: {problem}") from error
