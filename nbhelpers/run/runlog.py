"""Read a runner's log, with its streams merged or not: metrics, failures and harmless lines."""

import re
import signal
from dataclasses import asdict, dataclass

from nbhelpers.run import messages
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

# In a merged log these start in the middle of the generated text.
_RUNNER_LINE = re.compile(
    r"(?:(?P<level>[DIEF]) (?:[\d:.]{8,15} )?(?:executorch|tokenizers):|\[)\w+\.\w+:\d+\] ?"
    r"(?P<text>.*)"
)
_SYSTEM_LINE = re.compile(
    r"(?:logcat: |\d\d-\d\d \d\d:\d\d:\d\d\.\d+ |[VDIWEF]/[\w ]+\( *\d+\): |[EW]\d{4} "
    r"|CANNOT LINK|libc\+\+abi|terminate called|  what\(\)|Segmentation fault|Aborted"
    r"|\S*(?:sh|llama_main): |\S*mali\S*).*|.*large_page_conf.*",
    re.IGNORECASE,
)
_NUMBER = r"(\d{1,15}(?:\.\d+)?)"
_LOGGED_METRICS = {
    "prompt_tokens": rf"Prompt Tokens: {_NUMBER}",
    "generated_tokens": rf"Generated Tokens: {_NUMBER}",
    "load_seconds": rf"Model Load Time:\s+{_NUMBER}",
    "total_seconds": rf"Total inference time:\s+{_NUMBER}",
    "prefill_seconds": rf"Prompt evaluation:\s+{_NUMBER}",
    "decode_seconds": rf"Generated \d+ tokens:\s+{_NUMBER}",
    "time_to_first_token_seconds": rf"Time to first generated token:\s+{_NUMBER}",
    "sampling_seconds": rf"Sampling time over \d+ tokens:\s+{_NUMBER}",
}
_OBSERVED_SPANS = {
    "load_seconds": ("model_load_start_ms", "model_load_end_ms"),
    "total_seconds": ("inference_start_ms", "inference_end_ms"),
    "prefill_seconds": ("inference_start_ms", "prompt_eval_end_ms"),
    "decode_seconds": ("prompt_eval_end_ms", "inference_end_ms"),
    "time_to_first_token_seconds": ("inference_start_ms", "first_token_ms"),
}
_GAVE_UP = re.compile(r"Failed to (?:run|create|warmup) llama runner")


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
    findings = []
    starts = [match.start() for match in re.finditer(r"\] Creating LLaMa runner", log)]
    if len(starts) > 1:
        log = log[starts[-1] :]
        findings.append(Finding("note", "several_runs", f"This is the last of {len(starts)} runs."))
    lines = _messages(log)
    metrics = _metrics(log, "\n".join(text for _, text in lines))
    finished = metrics["total_seconds"] is not None
    if not finished or exit_code or any(_GAVE_UP.search(text) for _, text in lines):
        findings.insert(0, _cause(lines, exit_code))
    else:
        findings += _how_it_stopped(log)
    findings += _matches("warning", messages.WARNINGS, lines)
    findings += _matches("harmless", messages.HARMLESS, lines)
    return Reading(metrics, findings)


def _messages(log: str) -> list[tuple[str, str]]:
    """The level and text of each line that the runner or the system wrote, not the model."""
    found = []
    for line in log.splitlines():
        if match := _RUNNER_LINE.search(line):
            found.append((match["level"] or "", match["text"]))
        elif _SYSTEM_LINE.match(line):
            found.append(("", line))
    return found


def _metrics(log: str, logged: str) -> Metrics:
    metrics: Metrics = dict.fromkeys(DEFINITIONS)
    for name, pattern in _LOGGED_METRICS.items():
        if values := re.findall(pattern, logged):
            metrics[name] = float(values[-1])
    if summaries := re.findall(r"PyTorchObserver (\{.*\})", log):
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
    sizes = re.findall(rf"RSS after [\w ]+: {_NUMBER} MiB", logged)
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
    severity: str, meanings: tuple[messages.Meaning, ...], lines: list[tuple[str, str]]
) -> list[Finding]:
    findings = []
    for code, pattern, *wording in meanings:
        if match := next(filter(None, (re.search(pattern, text) for _, text in lines)), None):
            message, remedy = (words.format(*match.groups()) for words in wording)
            findings.append(Finding(severity, code, message, remedy, match.string.strip()))
    return findings


def _cause(lines: list[tuple[str, str]], exit_code: int | None) -> Finding:
    if known := _matches("error", messages.CAUSES, lines):
        return known[0]
    if exit_code == 128 + signal.SIGKILL:
        message = "The runner was killed, which is what systems do when memory runs out."
        return Finding("error", "killed", message, messages.LESS_MEMORY)
    unexplained = [line for line in lines if not _matches("", messages.HARMLESS, [line])]
    for index, (level, text) in enumerate(unexplained):
        if level in ("E", "F") or _GAVE_UP.search(text):
            # The wheel logs no levels: its cause is the line before it gives up.
            text = text if level else unexplained[max(index - 1, 0)][1]
            remedy = "Look that message up in ExecuTorch's issues."
            return Finding("error", "unknown_error", f"The first error is: {text}", remedy, text)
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
    if "Reached to the end of generation" in measured:
        return [Finding("note", "stopped_at_eos", "Generation stopped at an end-of-text token.")]
    if match := re.search(r"Max new tokens (\d+) reached", measured):
        return [Finding("note", "stopped_at_limit", f"Generation stopped at {match[1]} tokens.")]
    return []
