"""Turn the Inspector's nested events into time that adds up."""

import json
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from nbhelpers._core.errors import CookbookError
from nbhelpers.profile.dump import Dump
from nbhelpers.workspace import Json, Workspace

GPU, COPIES, DELEGATED, PORTABLE = "GPU shaders", "copies", "delegated", "not delegated"
HOST_SIDE, REMAINDER = "CPU side of the delegate", "remainder"
# These hold other events. Counting them would count the same time up to five times.
WRAPPERS = (
    *("Method::execute", "DELEGATE_CALL", "OPERATOR_CALL"),
    *("ETVK_EXECUTE", "ETVK_COMPUTE_GRAPH_EXECUTE"),
)
ADVICE = {
    r"linear|Fully Connected.*Q": "Quantized linear layers lead, as they should. To go faster, "
    "try the other back end, a smaller model, or on a CPU other cpu_threads.",
    r"sdpa|attention|Batch Matrix|Softmax": "Attention leads, and grows with the text so far. "
    "Shorten the prompt.",
    r"copy|clone|nchw|COPY": "Moving data leads. Look for operators that were not delegated, and "
    "compare with the XNNPACK file in 07_compare.",
    r"remainder|RESIZE": "Waiting and bookkeeping lead, so the model is too small to keep this "
    "back end busy. Compare back ends and cpu_threads in 07_compare.",
}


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
    leaves = {n: [(e, _classify(e)) for e in event_blocks[n].events] for n in {c[1] for c in calls}}
    rows = []
    for position, (_, number, index) in enumerate(calls):
        step = max(0, position - prefill_calls + 1)
        phase = "decode" if step else "prefill"
        timed = [
            (event, kind, event.perf_data.raw[index])
            for event, kind in leaves[number]
            if event.perf_data
        ]
        inside = [(phase, step, *kind, ms) for _, kind, ms in timed if kind]
        wall = next(ms for event, _, ms in timed if event.name == "Method::execute")
        rest = wall - sum(row[-1] for row in inside)
        rows += [*inside, (phase, step, REMAINDER, REMAINDER, None, rest)]
    return pd.DataFrame(rows, columns=["phase", "step", "where", "operator", "shader", "ms"])


def _classify(event: Any) -> tuple[str, str, str | None] | None:
    """Where an event ran, its operator and its shader; None for a wrapper."""
    name: str = event.name
    if name in WRAPPERS:
        return None
    if name.startswith("{"):
        shader = json.loads(name)
        operator = shader.get("operator", {}).get("name", "input and output conversion")
        return GPU, operator.removesuffix(".default"), shader["kernel_name"]
    if name.startswith("ETVK_"):
        return COPIES if "COPY" in name else HOST_SIDE, name, None
    if event.is_delegated_op:
        return DELEGATED, re.sub(r" #\d+$", "", name), None
    return PORTABLE, name.removeprefix("native_call_").partition(".")[0], None


def per_step(events: pd.DataFrame, by: str | list[str]) -> pd.DataFrame:
    """Milliseconds for the whole prefill and for an average decode step, grouped by columns."""
    steps = events.groupby("phase")["step"].nunique()
    table = events.pivot_table("ms", by, "phase", aggfunc="sum", fill_value=0.0) / steps
    table = table[[phase for phase in ("prefill", "decode") if phase in table]]
    return table.sort_values(table.columns[-1], ascending=False)


def summary(dump: Dump, events: pd.DataFrame, workspace: Workspace) -> Json:
    totals, shaders = per_step(events, "where").sum(), events[events["where"] == GPU]
    is_xnnpack = (events["where"] == DELEGATED).any()
    inside = dump.path.is_relative_to(workspace.root)
    return {
        "model": None,
        "recipe": None,
        **dump.origin,
        "backend": "vulkan" if len(shaders) else "xnnpack" if is_xnnpack else "portable",
        "prefill_ms": float(totals["prefill"]),
        "decode_ms_per_token": float(totals["decode"]) if "decode" in totals else None,
        "shader_dispatches": len(shaders),
        "path": workspace.relative(dump.path) if inside else None,
    }


def advice(events: pd.DataFrame) -> str:
    """What the largest item of each phase suggests trying next."""
    table, lines = per_step(events, "operator"), []
    for phase in table:
        top = table[phase].idxmax()
        hints = (hint for pattern, hint in ADVICE.items() if re.search(pattern, top))
        share = table[phase].max() / table[phase].sum()
        hint = next(hints, "That is unusual: trace more tokens, and see whether it stays on top.")
        lines.append(f"{phase}: {top} takes {share:.0%}. {hint}")
    return "\n".join(lines)
