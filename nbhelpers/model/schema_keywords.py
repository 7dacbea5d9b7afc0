"""Which keywords of JSON Schema can be enforced, restated in the forms that outlines-core obeys.

Given a schema as it is, outlines-core skips the keywords that it lacks, reads only one of those
that stand together, and lets a pattern write quotation marks. So it gets only what passes here.
"""

import json
import math
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from nbhelpers._core import CookbookError, Json

MAX_PARTS = 2_000  # of a schema, once each $ref is written out
MAX_INTEGERS = 1_000  # between a minimum and a maximum, which are enforced as an enum

ANNOTATIONS = {
    *("$schema", "$id", "$comment", "$defs", "definitions"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
KEYWORDS_OF_TYPES = {
    *("properties", "required", "additionalProperties"),
    *("items", "prefixItems", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *BOUNDS,
}
REMEDIES = {"oneOf": "Use anyOf.", "nullable": 'Add "null" to the type.'}
USUAL_REMEDY = "Leave it out, and check it in your own code."

# outlines-core's own formats allow 31 February, times with no zone, and quotes in an address.
_LEAP_YEAR = "([12][0-9](0[48]|[2468][048]|[13579][26])|(1[26]|2[048])00)"
_DAY_OF_ANY_YEAR = (
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_DATE = f"([12][0-9]{{3}}-{_DAY_OF_ANY_YEAR}|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_MINUTE}:[0-5][0-9]([.][0-9]{{1,6}})?(Z|[+-]{_MINUTE})"
_LABEL = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": f"[A-Za-z0-9_+-]+([.][A-Za-z0-9_+-]+)*@{_LABEL}([.]{_LABEL})+",
}

# The characters that stand for themselves in a JSON string, and that every dialect's dot matches.
_PLAIN = r'[^"\\\x00-\x1F\x7F-\x9F\u2028\u2029]'
_ESCAPE = r"\\[dDwWsS.^$*+?()\[\]{}|/-]"
_PATTERN_PART = re.compile(
    rf"""
      (?P<operator> \(\?: | \((?!\?) | [)|] | (?: [*+?] | \{{\d+(?:,\d*)?\}} ) (?!\+) )
    | (?P<set> \[ \^?+ (?: {_ESCAPE} | (?!&&|--|~~) [^\[\]\\] )+ \] | {_ESCAPE} | \. )
    | (?P<literal> [^"\\\x00-\x1F^$*+?()\[\]{{}}] )
    """,
    re.VERBOSE,
)


class Restated(NamedTuple):
    """A schema that is safe to give to outlines-core."""

    schema: Json
    largest_part: str  # the keyword to blame if it turns out too large, and its place


def restate(schema: Any) -> Restated:
    """A schema that allows nothing which `schema` forbids. Raises `CookbookError` by keyword."""
    from jsonschema import Draft202012Validator, SchemaError  # it can take a second to import

    try:
        Draft202012Validator.check_schema(schema, format_checker=None)
        restater = _Restater(schema)
        return Restated(restater.restate(schema, "#", ()), max(restater.sizes)[1])
    except SchemaError as error:
        place = "/".join(["#", *map(str, error.absolute_path)])
        raise CookbookError(f"The schema is not valid at {place}: {error.message}.") from error
    except RecursionError as error:
        raise CookbookError("The schema is nested too deeply. Flatten it.") from error


def _refusal(keyword: str, place: str, remedy: str = "") -> CookbookError:
    remedy = remedy or REMEDIES.get(keyword, USUAL_REMEDY)
    return CookbookError(f"The schema's {keyword} at {place} cannot be enforced. {remedy}")


def _allow_only(allowed: set[str], schema: Json, place: str, remedy: str = "") -> None:
    if others := sorted(schema.keys() - allowed):
        raise _refusal(others[0], place, remedy)


class _Restater:
    """One walk over a schema. `place` is a JSON pointer, and `refs` are those being written out."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._parts = 0
        self.sizes = [(0, "its type")]  # roughly in characters of the automaton, with a name

    def _note_size(self, size: int, keyword: str, place: str) -> None:
        self.sizes.append((size, f"{keyword} at {place}"))

    def restate(self, given: Any, place: str, refs: tuple[str, ...]) -> Json:
        self._parts += 1
        if self._parts > MAX_PARTS:
            keyword = "$ref" if refs else "properties"
            raise _refusal(keyword, place, f"A schema may have {MAX_PARTS:,} parts in all.")
        if given is False:
            raise _refusal("false", place, "No value is valid there: remove that part.")
        if given is True:
            given = {}
        if "$id" in given and given is not self._root:  # it would change what a $ref means
            raise _refusal("$id", place, "Keep it only at the top.")
        schema = {
            keyword: value
            for keyword, value in given.items()
            if keyword not in ANNOTATIONS and not keyword.startswith("x-")
        }
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]

        if not schema:
            self._note_size(320, "the value with no type", place)
            return {"anyOf": [{}]}  # outlines-core forgets the brackets around a bare {}
        if "$ref" in schema:
            _allow_only({"$ref"}, schema, place, "Move it into what the $ref names.")
            return self._reference(schema["$ref"], place, refs)
        if len(schema.get("allOf", [])) == 1:
            _allow_only({"allOf"}, schema, place, "Move it into the allOf.")
            return self.restate(schema["allOf"][0], f"{place}/allOf/0", refs)
        if "anyOf" in schema:
            _allow_only({"anyOf"}, schema, place, "Move it into each choice of the anyOf.")
            return {"anyOf": self._each(schema["anyOf"], f"{place}/anyOf", refs)}
        if "enum" in schema or "const" in schema:
            return self._values(schema, place)

        _allow_only({"type", *KEYWORDS_OF_TYPES}, schema, place)
        types = schema.get("type", "object" if "properties" in schema else None)
        if types is None:
            raise _refusal(next(iter(schema)), place, "Give a type beside it.")
        if isinstance(types, str):
            types = [types]
        return {"anyOf": [self._of_type(name, schema, place, refs) for name in types]}

    def _each(self, schemas: list[Any], place: str, refs: tuple[str, ...]) -> list[Json]:
        return [self.restate(each, f"{place}/{n}", refs) for n, each in enumerate(schemas)]

    def _reference(self, ref: str, place: str, refs: tuple[str, ...]) -> Json:
        if ref == "#" or ref in refs:
            raise _refusal("$ref", place, "It is recursive: write out as many levels as you need.")
        named = re.fullmatch(r"#/(\$defs|definitions)/([^/~]+)", unquote(ref))
        if not named or named[2] not in self._root.get(named[1], {}):
            raise _refusal("$ref", place, "It must name one of this schema's own $defs.")
        return self.restate(self._root[named[1]][named[2]], ref, (*refs, ref))

    def _values(self, schema: Json, place: str) -> Json:
        keyword = "const" if "const" in schema else "enum"
        _allow_only({"type", "const", "enum"}, schema, place, f"Beside {keyword} it is needless.")
        listed = [schema["const"]] if keyword == "const" else schema["enum"]
        for value in listed:
            if isinstance(value, dict | list) or (isinstance(value, int) and abs(value) >= 2**63):
                raise _refusal(keyword, place, "List strings, 64-bit numbers, booleans or null.")
        from jsonschema import Draft202012Validator

        rest = Draft202012Validator({name: schema[name] for name in schema.keys() - {keyword}})
        values = [value for value in listed if rest.is_valid(value)]
        if not values:
            raise _refusal(keyword, place, "None of its values is valid there.")
        self._note_size(len(json.dumps(values)) // 10, keyword, place)
        return {"enum": values}

    def _of_type(self, name: str, schema: Json, place: str, refs: tuple[str, ...]) -> Json:
        """The part of `schema` that bears on values of one type."""
        match name:
            case "object":
                return self._object(schema, place, refs)
            case "array":
                return self._array(schema, place, refs)
            case "string":
                return self._string(schema, place)
            case "integer" if schema.keys() & BOUNDS:
                return {"enum": _integers_within(schema, place)}
            case "number" if schema.keys() & BOUNDS:
                raise _refusal(min(schema.keys() & BOUNDS), place)
        return {"type": name}

    def _object(self, schema: Json, place: str, refs: tuple[str, ...]) -> Json:
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        others = schema.get("additionalProperties", True)
        if missing := [name for name in required if name not in properties]:
            raise _refusal("required", place, f"List {missing[0]!r} under properties too.")
        if properties or others is False:
            self._note_size(3 * len(properties), "properties", place)
            return {
                "properties": {
                    _as_written(name): self.restate(each, f"{place}/properties/{name}", refs)
                    for name, each in properties.items()
                },
                "required": [_as_written(name) for name in required],
            }
        if others in (True, {}):
            self._note_size(160, "the object with no properties", place)
            # How many levels may lie inside it. Each one makes four times the states.
            return {"type": "object", "depth": 3 if place == "#" else 2}
        values = self.restate(others, f"{place}/additionalProperties", refs)
        return {"type": "object", "additionalProperties": values}

    def _array(self, schema: Json, place: str, refs: tuple[str, ...]) -> Json:
        counts = self._counts(schema, "minItems", "maxItems", place)
        if "prefixItems" in schema:
            items = self._each(schema["prefixItems"], f"{place}/prefixItems", refs)
            if not counts.get("minItems", 0) <= len(items) <= counts.get("maxItems", len(items)):
                raise _refusal("prefixItems", place, "Make minItems and maxItems agree with it.")
            return {"prefixItems": items}
        item = self.restate(schema.get("items", True), f"{place}/items", refs)
        return {"type": "array", "items": item, **counts}

    def _string(self, schema: Json, place: str) -> Json:
        lengths = self._counts(schema, "minLength", "maxLength", place)
        forms = sorted(schema.keys() & {"format", "pattern"})
        if not forms:
            return {"type": "string", **lengths}
        if others := [*forms[1:], *lengths]:
            raise _refusal(others[0], place, f"Keep either it or the {forms[0]}.")
        if "format" in schema:
            if schema["format"] not in FORMATS:
                raise _refusal("format", place, f"The formats are {', '.join(FORMATS)}.")
            return {"type": "string", "pattern": f"({FORMATS[schema['format']]})"}
        self._note_size(100, "pattern", place)
        return {"type": "string", "pattern": _inside_a_string(schema["pattern"], place)}

    def _counts(self, schema: Json, least: str, most: str, place: str) -> dict[str, int]:
        """Those of a pair of keywords that `schema` has, such as minItems and maxItems."""
        counts = {name: int(schema[name]) for name in (least, most) if name in schema}
        if counts.get(least, 0) > counts.get(most, math.inf):
            raise _refusal(least, place, f"It is over {most}.")
        for keyword, count in counts.items():
            if count >= 2**16:  # far too large, and outlines-core would drop one of over 64 bits
                raise _refusal(keyword, place, f"It is too large. {USUAL_REMEDY}")
            self._note_size(count, keyword, place)
        return counts


def _as_written(name: str) -> str:
    """A property's name as it stands between its quotes, which outlines-core does not escape."""
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _integers_within(schema: Json, place: str) -> list[int]:
    lowest, highest = -(2**63) + 1, 2**63 - 1
    if "minimum" in schema:
        lowest = max(lowest, math.ceil(schema["minimum"]))
    if "exclusiveMinimum" in schema:
        lowest = max(lowest, math.floor(schema["exclusiveMinimum"]) + 1)
    if "maximum" in schema:
        highest = min(highest, math.floor(schema["maximum"]))
    if "exclusiveMaximum" in schema:
        highest = min(highest, math.ceil(schema["exclusiveMaximum"]) - 1)
    if not 0 <= highest - lowest <= MAX_INTEGERS:
        remedy = f"Give a minimum and a maximum at most {MAX_INTEGERS:,} apart, or neither."
        raise _refusal(min(schema.keys() & BOUNDS), place, remedy)
    return list(range(lowest, highest + 1))


def _inside_a_string(pattern: str, place: str) -> str:
    """`pattern` in Rust's dialect, for a whole string of characters that need no escape."""
    remedy = "Write it with characters, classes, groups and repeats, and no quote or backslash."
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise _refusal("pattern", place, f"It is no regular expression: {error}.") from error

    # With no anchor, a pattern need only match somewhere in the string.
    is_anchored_at_end = pattern.endswith("$") and not pattern.endswith(r"\$")
    before = "" if pattern.startswith("^") else f"{_PLAIN}*"
    after = "" if is_anchored_at_end else f"{_PLAIN}*"
    rest = pattern.removeprefix("^")
    if is_anchored_at_end:
        rest = rest.removesuffix("$")

    parts = []
    while rest:
        match = _PATTERN_PART.match(rest)
        if not match:
            raise _refusal("pattern", place, remedy)
        part, rest = match[0], rest[match.end() :]
        if part == ".":
            parts.append(_PLAIN)
        elif match["set"] and re.search(r"\\[dDwWsS]", part):
            parts.append(f"[{part}&&{_PLAIN}&&[ -~]]")  # beyond ASCII, dialects disagree on these
        elif match["set"]:
            parts.append(f"[{part}&&{_PLAIN}]")
        else:
            parts.append(part)
    return f"({before}({''.join(parts)}){after})"
