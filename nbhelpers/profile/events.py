"""Turn the Inspector's nested events into time that adds up."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from nbhelpers._core import CookbookError

GPU, COPIES, DELEGATED, PORTABLE = "GPU shaders", "copies", "delegated", "not delegated"
HOST_SIDE, REMAINDER = "CPU side of the delegate", "remainder"
# These hold other events. Counting them would count the same time up to five times.
WRAPPERS = (
    *("Method::execute", "DELEGATE_CALL", "OPERATOR_CALL"),
    *("ETVK_EXECUTE", "ETVK_COMPUTE_GRAPH_EXECUTE"),
)
Kind = tuple[str, str, str | None, int]  # where, operator, shader, the operator's weights in bytes
COLUMNS = ["phase", "step", "call", "where", "operator", "shader", "weight_bytes", "start_ms", "ms"]
WEIGHT_BYTES = {"Byte": 1, "Char": 1, "Half": 2, "Float": 4}  # decode never reads the Int sums


def leaf_events(event_blocks: Sequence[Any], prefill_calls: int = 1) -> pd.DataFrame:
    """One row for each event that holds no other, in each call of the model.

    A `remainder` row holds the rest of each call, so a call's rows add up to its wall time.
    `step` counts decode steps; every call of the prefill is step 0.
    """
    calls = sorted(
        (start, number, index)
        for number, block in enumerate(event_blocks)
        if len(block.events) > 1  # a metadata call has nothing inside it
        for event in block.events
        if event.name == "Method::execute"
        for index, start in enumerate(event.start_time)
    )
    if not calls:
        raise CookbookError("This dump holds no run of a model. Capture one with a tracing runner.")
    # Vulkan's prefill and decode are blocks of their own, which shows where a warm-up ends.
    is_prefill = [number == calls[0][1] for _, number, _ in calls]
    if not all(is_prefill):
        start = max(i for i, yes in enumerate(is_prefill) if yes and not (i and is_prefill[i - 1]))
        calls, prefill_calls = calls[start:], max(prefill_calls, sum(is_prefill[start:]))
    kinds = {n: [_classify(e) for e in event_blocks[n].events] for n in {c[1] for c in calls}}
    rows = []
    for call, (began, number, index) in enumerate(calls):
        step = max(0, call - prefill_calls + 1)
        timed = _timed(event_blocks[number].events, kinds[number], index, began)
        rows += [("decode" if step else "prefill", step, call, *row) for row in timed]
    return pd.DataFrame(rows, columns=COLUMNS)


def _timed(events: list[Any], kinds: list[Kind | None], index: int, began: int) -> Iterator[tuple]:
    """One call's leaves, each with its start and its duration."""
    rest, submitted, gpu_began = 0.0, began, None
    for event, kind in zip(events, kinds, strict=True):
        if not event.perf_data:
            continue
        start, ms = event.start_time[index], event.perf_data.raw[index]
        if event.name == "Method::execute":
            rest += ms
        elif event.name == "ETVK_COMPUTE_GRAPH_EXECUTE":
            submitted, gpu_began = start, None
        elif kind:
            if kind[0] == GPU:  # its clock is its own, so let it begin when the work is submitted
                gpu_began = start if gpu_began is None else gpu_began
                start += submitted - gpu_began
            rest -= ms
            yield *kind, (start - began) / 1e6, ms
    yield REMAINDER, REMAINDER, None, 0, None, rest


def _classify(event: Any) -> Kind | None:
    name: str = event.name
    if name in WRAPPERS:
        return None
    if name.startswith("{"):
        shader = json.loads(name)
        operator = shader.get("operator", {"name": "input and output conversion"})
        weights = sum(
            math.prod(each["sizes"]) * WEIGHT_BYTES.get(each["dtype"], 0)
            for each in operator.get("args", [])
            if each["type"] == "TENSORREF"
        )
        return GPU, operator["name"].removesuffix(".default"), shader["kernel_name"], weights
    if name.startswith("ETVK_"):
        return COPIES if "COPY" in name else HOST_SIDE, name, None, 0
    if event.is_delegated_op:
        return DELEGATED, re.sub(r" #\d+$", "", name), None, 0
    return PORTABLE, name.removeprefix("native_call_").partition(".")[0], None, 0


def per_step(events: pd.DataFrame, by: str | list[str]) -> pd.DataFrame:
    """Milliseconds for the whole prefill and for a steady decode step, grouped by columns.

    The first decode step is cold, and is left out unless it is the only one.
    """
    steady = events[events["step"] != 1] if events["step"].max() > 1 else events
    steps = steady.groupby("phase")["step"].nunique()
    table = steady.pivot_table("ms", by, "phase", aggfunc="sum", fill_value=0.0) / steps
    table = table[[phase for phase in ("prefill", "decode") if phase in table]]
    return table.sort_values(table.columns[-1], ascending=False)
