"""Read a runner's log, with its streams merged or not: metrics, failures and harmless lines."""

import re
import signal
import tomllib
from itertools import product
from pathlib import Path
from typing import NamedTuple

from nbhelpers._core import read_text
from nbhelpers.run import loglines
from nbhelpers.run.loglines import CRASH, Line

Metrics = dict[str, float | None]
METRICS = (
    *("load_seconds", "prompt_tokens", "generated_tokens"),
    *("prefill_seconds", "prefill_tokens_per_second", "decode_seconds", "decode_tokens_per_second"),
    *("total_seconds", "overall_tokens_per_second", "time_to_first_token_seconds"),
    *("sampling_seconds", "peak_rss_mib"),
)
MEANINGS = tomllib.loads(read_text(Path(__file__).with_name("messages.toml")))

_NUMBER = r"(\d{1,15}(?:\.\d+)?)"
_COUNTS = {"prompt_tokens": r"Prompt Tokens: {}\s*G", "generated_tokens": "Generated Tokens: {}"}
# What the log calls each time, and between which of the summary line's time stamps it lies.
_TIMES = {
    "load_seconds": ("Model Load Time", "model_load_start", "model_load_end"),
    "total_seconds": ("Total inference time", "inference_start", "inference_end"),
    "prefill_seconds": ("Prompt evaluation", "inference_start", "prompt_eval_end"),
    "decode_seconds": (r"Generated \d+ tokens", "prompt_eval_end", "inference_end"),
    "time_to_first_token_seconds": (
        "Time to first generated token",
        "inference_start",
        "first_token",
    ),
    "sampling_seconds": (r"Sampling time over \d+ tokens", "zero", "aggregate_sampling_time"),
}
_GAVE_UP = r"Failed to (?:run|create|warmup) llama runner"
_FINISHED = r"Prompt Tokens: |PyTorchObserver "
_WENT_ON = rf"Resetting threadpool|Loaded \w+ tokenizer|Reading metadata|RSS after|{_FINISHED}"
_STACK_TRACE = r"at \S+\(|\.\.\. \d+ more|FATAL EXCEPTION|Process: "
MAX_QUOTED_ERRORS = 8


class Finding(NamedTuple):
    severity: str  # "error", "warning", "note" or "harmless"
    code: str
    message: str
    remedy: str = ""
    line: str = ""


class Reading(NamedTuple):
    metrics: Metrics
    findings: list[Finding]

    @property
    def failure(self) -> str | None:
        errors = (f"{f.message} {f.remedy}" for f in self.findings if f.severity == "error")
        return next(errors, None)


def read(log: str, exit_code: int | None = None) -> Reading:
    lines, findings = loglines.split(log), []
    starts = [i for i, line in enumerate(lines) if line.search("Creating LLaMa runner")]
    if len(starts) > 1:
        lines = lines[starts[-1] :]
        findings.append(Finding("note", "several_runs", f"This is the last of {len(starts)} runs."))
    logged = "\n".join(text for line in lines for text in reversed(line.joined))
    metrics = _metrics(logged)
    # What came before a run's figures did not stop it, and a line is harmless only if it went on.
    end = _first(lines, _FINISHED) if metrics["total_seconds"] is not None else 0
    went_on = len(lines) - _first(lines[::-1], _WENT_ON)
    explained = _matches("warning", lines)
    explained += _matches("harmless", lines[:went_on])
    understood = {finding.line for finding in explained}
    errors = _errors(lines, understood)
    known = _matches("error", lines[end:])
    crash = next(filter(None, (line.search(CRASH) for line in lines[end:])), None)
    if not end or exit_code or known or crash or any(line.search(_GAVE_UP) for line in lines):
        unknown = _errors(lines[end:], understood)
        findings.insert(0, known[0] if known else _cause(unknown, crash and crash[0], exit_code))
        severity, errors = "note", [text for text in errors if text != findings[0].line]
    else:
        severity = "warning"
        findings += _how_it_stopped(logged)
    for text in errors[:MAX_QUOTED_ERRORS]:
        findings.append(Finding(severity, "other_error", "This error was logged too.", line=text))
    return Reading(metrics, [*findings, *{each.code: each for each in explained}.values()])


def _first(lines: list[Line], pattern: str) -> int:
    return next((i for i, line in enumerate(lines) if line.search(pattern)), len(lines))


def _errors(lines: list[Line], explained: set[str]) -> list[str]:
    """Each error once. A tombstone follows a crash, and only one of its lines is a reason."""
    crash, errors = _first(lines, CRASH), []
    for index, (line, following) in enumerate(zip(lines, [*lines[1:], None], strict=True)):
        # The Python runtime logs no levels: its cause is the line before it gives up.
        is_last_word = not line.level and following and following.search(_GAVE_UP)
        is_error = (line.level in ("E", "F", "A") or is_last_word) and index < crash
        if is_error or line.search("^Abort message"):
            errors.append(line.quoted)
    errors = [text for text in errors if not re.match(f"{_GAVE_UP}|{_STACK_TRACE}", text)]
    return [text for text in dict.fromkeys(errors) if text and text not in explained]


def _metrics(logged: str) -> Metrics:
    def last(pattern: str) -> str:
        return ["", *re.findall(pattern, logged)][-1]

    # Not parsed as JSON: a rate over zero milliseconds is printed as inf or nan.
    pairs = re.findall(r'"(\w+?)(?:_ms)?": ?(\d{1,15})\s*[,}]', last(r"PyTorchObserver ?(\{.*\})"))
    observed, metrics = {"zero": 0} | {name: int(value) for name, value in pairs}, Metrics()
    for name, pattern in _COUNTS.items():
        count = last(pattern.format(r"(\d{1,15})"))
        metrics[name] = observed.get(name, int(count) if count else None)
    for name, (words, start, end) in _TIMES.items():
        if start in observed and observed.get(end, -1) >= observed[start]:
            metrics[name] = (observed[end] - observed[start]) / 1000
        elif seconds := last(rf"{words}:\s*{_NUMBER} ?\("):
            metrics[name] = float(seconds)
    sizes = re.findall(rf"of this process alone: {_NUMBER} MiB", logged)  # the host's runner
    sizes = sizes or re.findall(rf"RSS after [\w ]+: {_NUMBER} MiB", logged)
    metrics["peak_rss_mib"] = max(map(float, sizes), default=0) or None  # 0 means unsupported
    return with_rates(metrics)


def with_rates(metrics: Metrics) -> Metrics:
    """Every metric's name, with the three rates worked out from the counts and times."""

    def rate(tokens: str, seconds: str) -> float | None:
        count, duration = metrics.get(tokens), metrics.get(seconds)
        return count / duration if count and duration else None

    return {
        **dict.fromkeys(METRICS),
        **metrics,
        "prefill_tokens_per_second": rate("prompt_tokens", "prefill_seconds"),
        "decode_tokens_per_second": rate("generated_tokens", "decode_seconds"),
        "overall_tokens_per_second": rate("generated_tokens", "total_seconds"),
    }


def _matches(severity: str, lines: list[Line]) -> list[Finding]:
    """In the order of the log."""
    findings = []
    for line, (code, meaning) in product(lines, MEANINGS[severity].items()):
        if match := line.search(meaning["pattern"]):
            words = (meaning.get(part, "") for part in ("message", "remedy"))
            message, remedy = (each.format(*match.groups(), line=line.quoted) for each in words)
            findings.append(Finding(severity, code, message, remedy, line.quoted))
    return findings


def _cause(errors: list[str], crash: str | None, exit_code: int | None) -> Finding:
    """Of a failure that no known message explains."""
    if crash == "Killed" or exit_code == 128 + signal.SIGKILL:
        message = "The runner was killed, which is what systems do when memory runs out."
        return Finding("error", "killed", message, MEANINGS["error"]["out_of_memory"]["remedy"])
    if errors:
        message, remedy = f"The first error is: {errors[0]}.", "Look it up in ExecuTorch's issues."
        return Finding("error", "unknown_error", message, remedy, errors[0])
    if crash:
        remedy = "If this was the Vulkan file, try the XNNPACK one, to rule out the GPU's driver."
        return Finding("error", "crash", f"The runner crashed, giving no reason: {crash}.", remedy)
    ending = f"The runner ended with exit code {exit_code}" if exit_code else "The log ends"
    remedy = (
        "If stdout went elsewhere, include it. Otherwise check the paths, and use a runner with "
        "logging, as 03_build makes; some send their log to `adb logcat`."
    )
    return Finding("error", "no_result", f"{ending} with no result and no message.", remedy)


def _how_it_stopped(log: str) -> list[Finding]:
    measured = log.rpartition("Warmup run finished")[2]
    if "Reached to the end" in measured:
        return [Finding("note", "stopped_at_eos", "Generation stopped at an end-of-text token.")]
    if match := re.search(r"Max new tokens (\d+) reached", measured):
        return [Finding("note", "stopped_at_limit", f"Generation stopped at {match[1]} tokens.")]
    return []
