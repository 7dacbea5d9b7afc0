"""`explain` on what people bring: an app's log, a shell's complaint, an exception."""

import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CAPTURES, ROOT

from nbhelpers import CookbookError, cli
from nbhelpers.run import runlog

LOGS = ROOT / "tests/logs"
CASES = {
    "studio-missing-operator": ("missing_operator", "no kernel for llama::update_cache.out."),
    "not-executable": ("not_executable", "chmod +x"),
    "vulkan-context-overrun": ("context_overrun", "The context is full"),
    "assert-then-aborted": ("token_outside_vocabulary", "out side of vacab range 512"),
    "no-lookahead-engine": ("no_lookahead_engine", "lacks the regex engine"),
    "vulkan-out-of-memory": ("out_of_gpu_memory", "GPU ran out of memory"),
    "finished-then-segfault": ("crash", "Segmentation fault"),
}
FORMATS = {
    "threadtime": "03-02 10:15:01.120  {pid}  4188 {level} {tag}: {text}",
    "year and zone": "2026-03-02 10:15:01.120000 +0100  {pid}  4188 {level} {tag}: {text}",
    "epoch": "  1772446501.120  {pid}  4188 {level} {tag}: {text}",
    "time": "03-02 10:15:01.120 {level}/{tag}( {pid}): {text}",
    "brief": "{level}/{tag}( {pid}): {text}",
    "process": "{level}( {pid}) {text}  ({tag})",
    "long": "[ 03-02 10:15:01.120  {pid}: 4188 {level}/{tag} ]\n{text}\n",
    "colour": "\x1b[38;5;196m03-02 10:15:01.120  {pid}  4188 {level} {tag}: {text}\x1b[0m",
    "studio": "2026-03-02 10:15:01.120  {pid}-4188  {tag:20} com.example.chat   {level}  {text}",
    "old studio": "2026-03-02 10:15:01.120 {pid}-4188/com.example.chat {level}/{tag}: {text}",
    # These do not say which process, or which tag.
    "tag": "{level}/{tag}: {text}",
    "thread": "{level}( {pid}: 4188) {text}",
    "studio, repeated header": " " * 90 + "{level}  {text}",
    "raw": "{text}",
}


def capture(case, stream="stderr"):
    return (CAPTURES / f"{case}.{stream}").read_text()


def as_logcat(form, log):
    """A runner's own log, as an app's would be."""
    lines = re.findall(r"^([IEF]) [^\]]+\] (.*)", log, re.MULTILINE)
    return "".join(
        FORMATS[form].format(pid=4100, level=level, tag="ExecuTorch", text=text) + "\n"
        for level, text in lines
    )


def codes(log, severity):
    return [each.code for each in runlog.read(log).findings if each.severity == severity]


@pytest.mark.parametrize("case", sorted(path.stem for path in LOGS.iterdir()))
def test_each_reported_log_gets_its_cause(case, capsys):
    code, words = CASES[case]
    assert cli.main(["explain", str(LOGS / f"{case}.log")]) == 1
    printed = capsys.readouterr().out
    assert words in printed and "The run finished" not in printed
    assert codes((LOGS / f"{case}.log").read_text(), "error") == [code]
    assert ("driver" in printed) == (code == "crash")


def test_a_crash_after_the_answer_keeps_the_metrics():
    assert runlog.read((LOGS / "finished-then-segfault.log").read_text()).metrics == (
        runlog.read(capture("chat")).metrics
    )


@pytest.mark.parametrize("form", FORMATS)
def test_logcats_formats_read_as_the_runners_own(form):
    for case in ("chat", "truncated_pte", "prompt_too_long", "missing_tokenizer"):
        own, apps = runlog.read(capture(case)), runlog.read(as_logcat(form, capture(case)))
        assert (apps.metrics, apps.failure) == (own.metrics, own.failure)
    unknown = as_logcat(form, "E executorch:new.cpp:1] Flux failed\n")
    assert runlog.read(unknown).failure.startswith("The first error is: Flux failed")


@pytest.mark.parametrize("form", list(FORMATS)[:10])
def test_other_apps_errors_in_a_whole_phones_log_are_not_the_runners(form):
    other = FORMATS[form].format(pid=977, level="E", tag="Camera", text="out of memory") + "\n"
    assert codes(other + as_logcat(form, capture("truncated_pte")), "error") == ["truncated_pte"]
    finished = other + as_logcat(form, capture("chat")) + other
    assert codes(finished, "error") == codes(finished, "warning") == []


@given(st.sampled_from(sorted(CASES)), st.integers(110, 200), st.booleans())
def test_wrapping_changes_no_cause_and_no_figure(case, width, within_words):
    log = (LOGS / f"{case}.log").read_text()
    pieces = [
        re.findall(f".{{1,{width}}}", line) if within_words else textwrap.wrap(line, width)
        for line in log.splitlines()
    ]
    whole, wrapped = runlog.read(log), runlog.read("\n".join(map("\n".join, pieces)))
    assert (wrapped.failure, wrapped.metrics) == (whole.failure, whole.metrics)


@pytest.mark.parametrize(
    ("log", "code", "words"),
    [
        ("/system/bin/sh: ./llama_main: inaccessible or not found", "cannot_start", "its path"),
        ("/system/bin/sh: syntax error: unexpected '|'", "shell_syntax", "--prompt_file"),
        ("ERROR: unknown command line flag 'top_p'", "unknown_error", "'top_p'"),
        ("Killed", "killed", "memory"),
        ("Illegal instruction (core dumped)", "crash", "Illegal instruction"),
        (
            "E/AndroidRuntime: FATAL EXCEPTION: main\nE/AndroidRuntime: Process: com.example\n"
            "E/AndroidRuntime: java.lang.IllegalStateException: No module\n"
            "E/AndroidRuntime: \tat com.example.Chat.send(Chat.kt:7)",
            "unknown_error",
            "is: java.lang.IllegalStateException: No module. Look",
        ),
        (
            'java.lang.UnsatisfiedLinkError: dlopen failed: library "libexecutorch.so" not found',
            "cannot_start",
            "libexecutorch.so",
        ),
        (
            "terminate called after throwing an instance of 'std::range_error'\n"
            "  what():  wstring_convert failed\nAborted",
            "unknown_error",
            "wstring_convert failed",
        ),
        (
            "F/libc( 41): Fatal signal 6 (SIGABRT) in tid 41 (llama_main)\nF/DEBUG( 52): *** ***\n"
            "F/DEBUG( 52): pid: 41, name: llama_main\nF/DEBUG( 52): Abort message: 'Flux is low'",
            "unknown_error",
            "is: Abort message: 'Flux is low'",
        ),
        ("libc++abi: terminating: vkQueueSubmit(queue, 1u) returned -4", "gpu_lost", "gave up"),
        (
            "libc++abi: terminating: vkCreateComputePipelines(device) returned -3",
            "vulkan_error",
            "work: VK_ERROR_INITIALIZATION_FAILED",
        ),
    ],
)
def test_shells_exceptions_and_vulkans_numbers_are_read(log, code, words):
    assert codes(log, "error") == [code] and words in runlog.read(log).failure


def test_an_unknown_error_is_quoted_beside_a_known_one_and_in_a_run_that_finished():
    flux = "E 00:00:01.000000 executorch:new.cpp:1] Flux is low\n"
    for case, severity in (("truncated_pte", "note"), ("chat", "warning")):
        found = runlog.read(flux + capture(case)).findings
        assert [each.severity for each in found if each.line == "Flux is low"] == [severity]


def test_a_line_is_harmless_only_if_the_run_went_on():
    log = capture("other_models_tokenizer")
    assert "tokenizer_probe" in codes(log, "harmless")
    cut = log[: log.index("\n", log.index("Error parsing json"))]
    assert "tokenizer_probe" not in codes(cut, "harmless")
    assert "Error parsing json" in runlog.read(cut).failure
    assert "regex_fallback" not in codes((LOGS / "no-lookahead-engine.log").read_text(), "harmless")


def test_an_answer_about_errors_is_not_one():
    answer = "It prints:\nSegmentation fault\njava.lang.OutOfMemoryError: heap\nor out of memory."
    stdout, stderr = capture("chat", "stdout").replace("Paris.", answer), capture("chat")
    for log in (stdout + stderr, stderr + stdout):
        assert codes(log, "error") == codes(log, "warning") == []


def test_no_message_carries_colour_codes():
    assert "is: Flux. Look" in runlog.read("E executorch:a.cpp:1] \x1b[1;31mFlux\x1b[0m").failure
    assert str(CookbookError("git: \x1b[31mfatal\x1b[m")) == "git: fatal"
