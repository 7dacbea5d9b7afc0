"""ETDumps: capture one, and turn the Inspector's nested events into time that adds up."""

import json
import logging
import lzma
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from nbhelpers.console import shorten, size_text
from nbhelpers.errors import CookbookError
from nbhelpers.run.generate import Deployment
from nbhelpers.workspace import Json, Workspace, file_sha256, unique_name

SAMPLE = Path(__file__).with_name("data") / "vulkan_lavapipe.etdump.xz"
SAMPLE_ORIGIN = {
    "model": "SmolLM2-135M-Instruct",
    "recipe": "Arm's options",
    "backend": "vulkan",
    "target": "a recording on lavapipe, a software driver (not a phone)",
}
MAX_DUMP_BYTES = 300_000_000  # the Inspector takes about 30 times a dump's size in memory
FILE_NAME = "run.etdump"
GPU, COPIES, DELEGATED, PORTABLE = "GPU shaders", "copies", "delegated", "not delegated"
HOST_SIDE, REMAINDER = "CPU side of the delegate", "remainder"
# These hold other events. Counting them would count the same time up to five times.
WRAPPERS = (
    *("Method::execute", "DELEGATE_CALL", "OPERATOR_CALL"),
    *("ETVK_EXECUTE", "ETVK_COMPUTE_GRAPH_EXECUTE"),
)
ADVICE = {
    r"linear|Fully Connected.*Q": "Quantized linear layers lead, as they should. To go faster, "
    "try the other back end, other cpu_threads, or a smaller model.",
    r"sdpa|attention": "Attention leads, and grows with the text so far. Shorten the prompt.",
    r"copy|clone|nchw|COPY": "Moving data leads. Look for operators that were not delegated, and "
    "compare with the XNNPACK file in 07_compare.",
    r"remainder|RESIZE": "Waiting and bookkeeping lead, so the model is too small to keep this "
    "back end busy. Compare back ends and cpu_threads in 07_compare.",
}


@dataclass(frozen=True)
class Dump:
    path: Path
    origin: Json
    prefill_calls: int = 1  # a prompt longer than the chunk takes several

    @property
    def label(self) -> str:
        names = ("model", "recipe", "backend", "target")
        return " · ".join(filter(None, map(self.origin.get, names))) or self.path.name


def capture(deployment: Deployment, prompt: str, tokens: int) -> Dump:
    """Trace one prefill and `tokens - 1` decode steps."""

    def build(folder: Path) -> None:
        # No warm-up: its events would be mixed into the dump.
        dump = folder / FILE_NAME
        deployment.generate(prompt, etdump=dump, show=True, max_new_tokens=tokens, ignore_eos=True)

    program, inputs = deployment.program, {**deployment.origin, "when": unique_name()}
    artifact = deployment.workspace.make("profiles", program.backend, inputs, build)
    calls = -(-program.count_prompt(prompt) // program.contents["tokens_per_call"])
    return Dump(artifact.folder / FILE_NAME, deployment.origin, calls)


def count_shaders(deployment: Deployment, prompt: str) -> int | None:
    """Shader events in a trace of two tokens; None if the runner cannot trace."""
    if not deployment.runner.can_trace:
        return None
    dump = capture(deployment, prompt, 2)
    count = shader_events(dump)
    shutil.rmtree(dump.path.parent)
    return count


def shader_events(dump: Dump) -> int:
    return dump.path.read_bytes().count(b'"kernel_name"')


def given(workspace: Workspace, path: str | Path) -> Dump:
    """A dump from elsewhere, which may be compressed as .xz."""
    path = Path(path).expanduser()

    def unpack(folder: Path) -> None:
        try:
            with lzma.open(path) as packed:
                (folder / FILE_NAME).write_bytes(packed.read(MAX_DUMP_BYTES + 1))
        except (lzma.LZMAError, EOFError) as error:
            raise CookbookError(f"{shorten(path)} is not a whole .xz file.") from error

    if not path.is_file():
        raise CookbookError(f"There is no ETDump at {shorten(path)}. Check the path.")
    sha256 = file_sha256(path)
    origin = SAMPLE_ORIGIN if sha256 == file_sha256(SAMPLE) else {"target": f"the dump {path.name}"}
    if path.suffix.lower() == ".xz":
        return Dump(
            workspace.make("profiles", "given", {"file": sha256}, unpack).folder / FILE_NAME, origin
        )
    return Dump(path, origin)


@contextmanager
def opening(dump: Dump) -> Iterator[None]:
    """Wrap the Inspector's import and call: they warn a lot, and fail obscurely on a bad file."""
    if dump.path.stat().st_size > MAX_DUMP_BYTES:
        raise CookbookError(f"The dump is over {size_text(MAX_DUMP_BYTES)}. Trace fewer tokens.")
    with dump.path.open("rb") as file:
        header = file.read(12)
    not_a_dump = CookbookError(f"{shorten(dump.path)} is not a whole ETDump. Capture it again.")
    if header[8:] != b"ED00" or int.from_bytes(header[:4], "little") > dump.path.stat().st_size:
        raise not_a_dump
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (CookbookError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise not_a_dump from error
    finally:
        logging.disable(logging.NOTSET)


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
