"""The Inspector's blocks of events, without the seconds that importing the Inspector takes.

It imports torch and the whole compiler, and then has `flatc` turn the dump into JSON. We ask the
same `flatc`, with the same schema, and group the events as it does.
"""

import json
import tempfile
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from nbhelpers._core import Json, process
from nbhelpers.profile.dump import Dump, opening

# Both are in ExecuTorch's wheel.
FLATC = "executorch/data/bin/flatc"
SCHEMA = "executorch/devtools/etdump/etdump_schema_flatcc.fbs"


class Durations(NamedTuple):
    """An event's milliseconds."""

    raw: list[float]  # one for each call


class Event(NamedTuple):
    """One event in each of a block's calls. The fields have the Inspector's names."""

    name: str
    is_delegated_op: bool
    start_time: list[int]  # in nanoseconds
    perf_data: Durations


class Block(NamedTuple):
    """The calls that had the same sequence of events."""

    name: str
    events: list[Event]


def read_blocks(dump: Dump) -> list[Block]:
    """The names and times in `Inspector(etdump_path=dump.path).event_blocks`."""
    calls_by_sequence: defaultdict[tuple, list[list[Json]]] = defaultdict(list)
    for run in _as_json(dump).get("run_data", []):
        timed = [each["profile_event"] for each in run.get("events", []) if "profile_event" in each]
        if timed:
            sequence = tuple((each["instruction_id"], _name(each)) for each in timed)
            calls_by_sequence[run.get("name", ""), sequence].append(timed)
    return [
        Block(name, [_event(in_each_call) for in_each_call in zip(*calls, strict=True)])
        for (name, _), calls in calls_by_sequence.items()
    ]


def _as_json(dump: Dump) -> Json:
    flatc, schema = (
        str(metadata.distribution("executorch").locate_file(f)) for f in (FLATC, SCHEMA)
    )
    flags = ["--json", "--strict-json", "--defaults-json", "--size-prefixed"]
    with opening(dump), tempfile.TemporaryDirectory() as folder:
        Path(folder, "dump.bin").symlink_to(dump.path.resolve())  # flatc names its output after it
        process.run([flatc, *flags, schema, "--", "dump.bin"], cwd=folder).check_returncode()
        return json.loads(Path(folder, "dump.json").read_bytes())


def _event(in_each_call: tuple[Json, ...]) -> Event:
    first = in_each_call[0]
    starts = [each["start_time"] for each in in_each_call]
    ms = [(each["end_time"] - each["start_time"]) / 1e6 for each in in_each_call]
    return Event(_name(first), bool(_delegates_name(first)), starts, Durations(ms))


def _name(event: Json) -> str:
    return _delegates_name(event) or event.get("name", "")


def _delegates_name(event: Json) -> str:
    """A back end names its own events, by a number or a text. Others have neither."""
    number = event["delegate_debug_id_int"]
    return event.get("delegate_debug_id_str", "") if number == -1 else str(number)
