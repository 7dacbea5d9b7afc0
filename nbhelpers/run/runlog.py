"""Read a runner's log, with its streams merged or not: metrics, failures and harmless lines."""

import re
import signal
from dataclasses import asdict, dataclass
from itertools import product

from nbhelpers.run import loglines, messages
from nbhelpers.run.loglines import CRASH, Line
from nbhelpers.workspace import Json

Metrics = dict[str, float | None]

DEFINITIONS = {
    "load_seconds": "opening the file and preparing its weights",
    "prompt_tokens": "tokens in the prompt",
    "generated_tokens": "tokens from decode steps; the prefill gives one more",
    "prefill_seconds": "reading the prompt, up to the first new token",
    "prefill_tokens_per_second": "prompt_tokens / prefill_seconds",
    "decode_seconds": "the rest of the answer, sampling included",
    "decode_tokens_per_second": "generated_tokens / decode_seconds",
    "total_seconds": "prefill and decode, without loading",
    "overall_tokens_per_second": "generated_tokens / total_seconds",
    "time_to_first_token_seconds": "the wait before any text appears",
    "sampling_seconds": "choosing tokens from the logits",
    "peak_rss_mib": "the most memory that the process held",
}

_NUMBER = r"(\d{1,15}(?:\.\d+)?)"
_SECONDS = rf"\s*{_NUMBER} ?\("
_LOGGED_METRICS = {
    "prompt_tokens": r"Prompt Tokens: (\d{1,15})\s*G",
    "generated_tokens": r"Generated Tokens: (\d{1,15})",
    "load_seconds": rf"Model Load Time:{_SECONDS}",
    "total_seconds": rf"Total inference time:{_SECONDS}",
    "prefill_seconds": rf"Prompt evaluation:{_SECONDS}",
    "decode_seconds": rf"Generated \d+ tokens:{_SECONDS}",
    "time_to_first_token_seconds": rf"Time to first generated token:{_SECONDS}",
    "sampling_seconds": rf"Sampling time over \d+ tokens:{_SECONDS}",
}
_OBSERVED_SPANS = {
    "load_seconds": ("model_load_start_ms", "model_load_end_ms"),
    "total_seconds": ("inference_start_ms", "inference_end_ms"),
    "prefill_seconds": ("inference_start_ms", "prompt_eval_end_ms"),
    "decode_seconds": ("prompt_eval_end_ms", "inference_end_ms"),
    "time_to_first_token_seconds": ("inference_start_ms", "first_token_ms"),
}
_GAVE_UP = r"Failed to (?:run|create|warmup) llama runner"
_FINISHED = r"Prompt Tokens: |PyTorchObserver "
_WENT_ON = rf"Resetting threadpool|Loaded \w+ tokenizer|Reading metadata|RSS after|{_FINISHED}"
_STACK_TRACE = r"at \S+\(|\.\.\. \d+ more|FATAL EXCEPTION|Process: "
MAX_QUOTED_ERRORS = 8


@dataclass(frozen=True)
class Finding:
    severity: str  # "error", "warning", "note" or "harmless"
    code: str
    message: str
    remedy: str = ""
    line: str = ""


@dataclass(frozen=True)
class Reading:
    metrics: Metrics
    findings: list[Finding]

    @property
    def failure(self) -> str | None:
        errors = (f"{f.message} {f.remedy}" for f in self.findings if f.severity == "error")
        return next(errors, None)

    def as_json(self) -> Json:
        findings = [asdict(finding) for finding in self.findings]
        return {"failed": bool(self.failure), "metrics": self.metrics, "findings": findings}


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
    explained = _matches("warning", messages.WARNINGS, lines)
    explained += _matches("harmless", messages.HARMLESS, lines[:went_on])
    understood = {finding.line for finding in explained}
    errors = _errors(lines, understood)
    known = _matches("error", messages.CAUSES, lines[end:])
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
    metrics: Metrics = dict.fromkeys(DEFINITIONS)
    for name, pattern in _LOGGED_METRICS.items():
        if values := re.findall(pattern, logged):
            metrics[name] = float(values[-1])
    if summaries := re.findall(r"PyTorchObserver ?(\{.*\})", logged):
        # Not parsed as JSON: a rate over zero milliseconds is printed as inf or nan.
        pairs = re.findall(r'"(\w+)": ?(\d{1,15})\s*[,}]', summaries[-1])
        observed = {name: int(value) for name, value in pairs}
        for name, (start, end) in _OBSERVED_SPANS.items():
            if start in observed and observed.get(end, -1) >= observed[start]:
                metrics[name] = (observed[end] - observed[start]) / 1000
        if "aggregate_sampling_time_ms" in observed:
            metrics["sampling_seconds"] = observed["aggregate_sampling_time_ms"] / 1000
        metrics |= {n: observed[n] for n in ("prompt_tokens", "generated_tokens") if n in observed}
    for name in ("prompt_tokens", "generated_tokens"):
        metrics[name] = None if (count := metrics[name]) is None else int(count)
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
        **dict.fromkeys(DEFINITIONS),
        **metrics,
        "prefill_tokens_per_second": rate("prompt_tokens", "prefill_seconds"),
        "decode_tokens_per_second": rate("generated_tokens", "decode_seconds"),
        "overall_tokens_per_second": rate("generated_tokens", "total_seconds"),
    }


def _matches(
    severity: str, meanings: tuple[messages.Meaning, ...], lines: list[Line]
) -> list[Finding]:
    """In the order of the log."""
    findings = []
    for line, (code, pattern, *wording) in product(lines, meanings):
        if match := line.search(pattern):
            message, remedy = (words.format(*match.groups(), line=line.quoted) for words in wording)
            findings.append(Finding(severity, code, message, remedy, line.quoted))
    return findings


def _cause(errors: list[str], crash: str | None, exit_code: int | None) -> Finding:
    """Of a failure that no known message explains."""
    if crash == "Killed" or exit_code == 128 + signal.SIGKILL:
        message = "The runner was killed, which is what systems do when memory runs out."
        return Finding("error", "killed", message, messages.LESS_MEMORY)
    if errors:
        message, remedy = f"The first error is: {errors[0]}.", "Look it up in ExecuTorch's issues."
        return Finding("error", "unknown_error", message, remedy, errors[0])
    if crash:
        remedy = "If this was the Vulkan file, try the XNNPACK one, to rule out the GPU's driver."
        return Finding("error", "crash", f"The runner crashed, giving no reason: {crash}.", remedy)
    ending = f"The runner ended with exit code {exit_code}" if exit_code else "The log ends"
    return Finding(
        "error",
        "no_result",
        f"{ending} with no result and no message.",
        "If stdout went elsewhere, include it. Otherwise check the paths, and use a runner with "
        "logging, as 03_build makes; some send their log to `adb logcat`.",
    )


def _how_it_stopped(log: str) -> list[Finding]:
    measured = log.rpartition("Warmup run finished")[2]
    if "Reached to the end" in measured:
        return [Finding("note", "stopped_at_eos", "Generation stopped at an end-of-text token.")]
    if match := re.search(r"Max new tokens (\d+) reached", measured):
        return [Finding("note", "stopped_at_limit", f"Generation stopped at {match[1]} tokens.")]
    return []
