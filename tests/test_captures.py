"""Real output of llama_main 1.4.1 on Vulkan: see captures/README.md."""

import json
import os
import re
import shutil
from types import SimpleNamespace

import nbformat
import pytest
from executorch.devtools import Inspector
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from support import CAPTURES, REAL_MODEL, need

from nbhelpers import cli, export, profile
from nbhelpers._core.errors import CookbookError
from nbhelpers.model import prepare, source
from nbhelpers.notes import notebook_path
from nbhelpers.run import check, runlog
from nbhelpers.run.metrics import METRICS
from nbhelpers.workspace import Workspace

FAILURES = {
    "chunk_off_by_one": "chunk_off_by_one",
    "missing_model": "missing_model",
    "missing_model_nolog": "no_result",
    "missing_tokenizer": "missing_tokenizer",
    "no_vulkan_driver": "no_vulkan_driver",
    "prompt_too_long": "prompt_too_long",
    "temperature_high": "temperature_out_of_range",
    "truncated_pte": "truncated_pte",
    "xnnpack_on_vulkan_runner": "backend_not_registered",
}
# For each run that exits 0: where its echoed prompt ends, and whether its text is right.
CHAT = "<|im_start|>assistant\n"
ANSWERS = {
    **dict.fromkeys(
        ["chat", "chat_nolog", "chat_n576", "ignore_eos", "notrace_etdump_path"], (CHAT, True)
    ),
    **dict.fromkeys(["plain_warmup", "etdump_4tok", "etdump_badpath"], ("Once upon a time", True)),
    "one_token": ("Hello", True),
    "chat_n580": (CHAT, False),
    "chat_vulkan_8da4w_g64_fp16": (CHAT, False),
    "other_models_tokenizer": ("France?", False),
}
CASES = sorted(path.stem for path in CAPTURES.glob("*.cmd"))


def streams(case):
    return [
        (CAPTURES / f"{case}.{name}").read_text(errors="replace") for name in ("stdout", "stderr")
    ]


def explain(capsys, *paths):
    code = cli.main(["explain", *map(str, paths), "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_no_capture_is_left_out():
    assert set(CASES) == {*FAILURES, *ANSWERS, "unicode"}


@pytest.mark.parametrize("case", CASES)
def test_explain_gives_each_capture_its_verdict(case, capsys):
    code, reading = explain(capsys, CAPTURES / f"{case}.stdout", CAPTURES / f"{case}.stderr")
    assert code == int((CAPTURES / f"{case}.exit").read_text())
    problems = [f["code"] for f in reading["findings"] if f["severity"] in ("error", "warning")]
    expected = FAILURES.get(case, "etdump_not_written" if case == "etdump_badpath" else None)
    assert problems == ([expected] if expected else [])
    assert all(f["remedy"] for f in reading["findings"] if f["severity"] == "error")


def test_the_healthy_chats_figures():
    reading = runlog.read("\n".join(streams("chat")))
    assert (reading.metrics["prompt_tokens"], reading.metrics["generated_tokens"]) == (16, 7)
    assert reading.metrics["peak_rss_mib"] == pytest.approx(492.8, abs=0.05)
    assert [finding.code for finding in reading.findings] == ["stopped_at_eos", "cpu_probe"]
    assert runlog.read(streams("chat")[1]).metrics == reading.metrics
    assert runlog.read("\n".join(streams("chat_nolog"))).metrics["peak_rss_mib"] is None
    assert runlog.read("\n".join(streams("one_token"))).metrics["decode_tokens_per_second"] is None
    codes = [f.code for f in runlog.read(streams("other_models_tokenizer")[1]).findings]
    assert "tokenizer_probe" in codes


@given(st.sampled_from(CASES), st.randoms(use_true_random=False), st.sampled_from(["\n", "\r\n"]))
def test_merging_the_streams_changes_no_verdict(case, random, newline):
    stdout, stderr = streams(case)
    text, mark, summary = stdout.partition("\nPyTorchObserver")
    lines = stderr.splitlines(keepends=True)
    cuts = sorted(random.randint(0, len(text)) for _ in lines)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    merged = "".join(
        piece + line for piece, line in zip(pieces, [*lines, mark + summary], strict=True)
    )
    apart, together = (
        runlog.read(stdout + "\n" + stderr),
        runlog.read(merged.replace("\n", newline)),
    )
    assert (together.metrics, together.failure) == (apart.metrics, apart.failure)


@given(st.text(), st.sampled_from(CASES), st.integers(0, 3000))
def test_any_text_gives_a_reading_that_json_can_hold(noise, case, length):
    reading = runlog.read(noise + "\n".join(streams(case))[:length])._asdict()
    metrics = json.loads(json.dumps(reading, allow_nan=False))["metrics"]
    assert list(metrics) == list(METRICS)


def test_the_published_table_comes_out_of_a_log_in_the_runners_format():
    times = {"model_load_start_ms": 0, "model_load_end_ms": 3033, "inference_start_ms": 9000}
    times |= {"prompt_eval_end_ms": 9157, "first_token_ms": 9157, "inference_end_ms": 12917}
    counts = {"prompt_tokens": 7, "generated_tokens": 112, "aggregate_sampling_time_ms": 190}
    log = (
        "I 00:00:12.917000 executorch:text_llm_runner.cpp:257] RSS after finishing text "
        "generation: 2404.800781 MiB (0 if unsupported)\n"
        f"PyTorchObserver {json.dumps(times | counts)}"
    )
    cells, published = nbformat.read(notebook_path("deploy"), 4).cells, {}
    exec(next(cell.source for cell in cells if cell.source.startswith("quoted =")), published)
    assert runlog.read(log).metrics == pytest.approx(published["quoted"], abs=1e-3)


def test_an_unknown_error_is_quoted_and_not_explained():
    log = (
        "E 00:00:01.000000 executorch:new.cpp:1] Flux is low\n"
        + streams("prompt_too_long")[1][-62:]
    )
    assert runlog.read(log).failure.startswith("The first error is: Flux is low")


def test_the_answer_check_tells_the_right_captures_from_the_wrong(made_once):
    """The reference is the real model under the captures' recipe."""
    try:
        checkpoint = source.find(REAL_MODEL, weights=True)
    except CookbookError:
        need(None, REAL_MODEL)
    space = Workspace(made_once("real-model", os.makedirs))
    model = prepare(space, str(checkpoint.folder))
    options = export.plan(model.shape, "tutorial")
    program = SimpleNamespace(  # all that the check reads of one: the captures' files are gone
        is_made_from=lambda other: other.content == model.content,
        tokenizer=model.tokenizer,
        weights=export.quantize(space, model, options).place,
        options=options,
        backend="vulkan",
    )
    answers = []
    for case, (prompt_end, _) in ANSWERS.items():
        prompt, end, text = (
            streams(case)[0].rpartition("\nPyTorchObserver")[0].partition(prompt_end)
        )
        text = text if case == "ignore_eos" else re.sub(r"(<\|im_end\|>)\n$", r"\1", text)
        answers.append((prompt + end, text.encode()))
    found = check.check_answers(space, program, answers, 1, ignore_eos=True)
    verdicts = dict(zip(ANSWERS, found, strict=True))
    print(*verdicts.items(), sep="\n")
    assert {case: v.check == "passed" for case, v in verdicts.items()} == {
        case: right for case, (_, right) in ANSWERS.items()
    }
    if "NBHELPERS_TEST_CACHE" not in os.environ:
        shutil.rmtree(space.root)


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    return profile.given(
        Workspace(tmp_path_factory.mktemp("dump")), CAPTURES / "etdump_4tok.etdump.xz"
    )


def test_the_vulkan_dump_gives_its_known_figures(dump):
    events = profile.leaf_events(Inspector(etdump_path=str(dump.path)).event_blocks)
    assert events.groupby("step")["ms"].sum().tolist() == pytest.approx(
        [503.9, 499.5, 457.4, 437.3], abs=0.05
    )
    shaders = events[events["where"] == profile.events.GPU].groupby("step")["ms"]
    assert shaders.size().tolist() == [1182, 972, 972, 972]
    assert shaders.sum()[0] == pytest.approx(436.3, abs=0.05)
    assert dump.path.read_bytes().count(b'"kernel_name"') == shaders.size().sum()
    assert (events["ms"] >= 0).all() and dump.label == "the dump etdump_4tok.etdump.xz"
    assert profile.per_step(events, "operator").index[0] == "et_vk.linear_dq8ca_q4gsw"


@pytest.mark.parametrize("recipe", profile.RECORDINGS)
def test_a_gpus_recording_gives_a_steady_step_its_timeline_and_its_weights(tmp_path, recipe):
    dump = profile.given(Workspace(tmp_path), profile.RECORDINGS[recipe])
    events = profile.leaf_events(profile.read_blocks(dump))
    assert "(not a phone)" in dump.label
    by_step = events.groupby("step")["ms"].sum()
    assert by_step.index.tolist() == [*range(9)]
    assert profile.per_step(events, "where")["decode"].sum() == pytest.approx(by_step[2:].mean())
    only_cold = profile.per_step(events[events["step"] < 2], "where")
    assert only_cold["decode"].sum() == pytest.approx(by_step[1])

    call = events[events["step"] == 8]
    ordered = call.dropna(subset="start_ms")
    ends = ordered["start_ms"] + ordered["ms"]
    assert (ordered["start_ms"] >= ends.shift(fill_value=0) - 1e-3).all()
    assert ends.max() <= call["ms"].sum()
    # The output layer: 4 bits for each weight, and a 32-bit scale for each 64 of them.
    largest = call.loc[call["operator"].str.contains("linear"), "weight_bytes"].max()
    assert largest == pytest.approx(49152 * 576 * (1 / 2 + 4 / 64), rel=1e-3)


def test_our_blocks_are_the_inspectors_on_a_gpu_and_on_a_cpu(dump, finished):
    on_a_cpu = profile.dump.Dump(next(finished.glob("profiles/xnnpack-*/*.etdump")), {})
    for each in (dump, on_a_cpu):
        ours, theirs = profile.read_blocks(each), Inspector(etdump_path=str(each.path)).event_blocks
        assert [(b.name, len(b.events)) for b in ours] == [(b.name, len(b.events)) for b in theirs]
        # The Inspector rounds a GPU's large time stamps before it subtracts them.
        assert_frame_equal(profile.leaf_events(ours), profile.leaf_events(theirs), atol=0.01)


def test_a_warm_up_in_a_vulkan_dump_is_left_out(dump):
    blocks = Inspector(etdump_path=str(dump.path)).event_blocks
    expected = profile.leaf_events(blocks)
    for event in (event for block in blocks[2:] for event in block.events):
        event.perf_data.raw = [*(1000 * ms for ms in event.perf_data.raw), *event.perf_data.raw]
        event._start_time = [*event.start_time, *(start + 10**12 for start in event.start_time)]
    assert profile.leaf_events(blocks).equals(expected)


@pytest.mark.parametrize("length", [0, 7, 100_000])
def test_a_dump_that_is_cut_short_is_refused(dump, tmp_path, length):
    (tmp_path / "cut").write_bytes(dump.path.read_bytes()[:length])
    with (
        pytest.raises(CookbookError, match="not a whole ETDump"),
        profile.opening(profile.dump.Dump(tmp_path / "cut", {})),
    ):
        Inspector(etdump_path=str(tmp_path / "cut"))


def test_a_dump_that_is_damaged_inside_is_refused(dump, tmp_path):
    content = dump.path.read_bytes()
    (tmp_path / "bad").write_bytes(content[:12] + b"\xff" * 4096 + content[4108:])
    with (
        pytest.raises(CookbookError, match="not a whole ETDump"),
        profile.opening(profile.dump.Dump(tmp_path / "bad", {})),
    ):
        Inspector(etdump_path=str(tmp_path / "bad"))
    with pytest.raises(CookbookError, match="not a whole ETDump"):
        profile.read_blocks(profile.dump.Dump(tmp_path / "bad", {}))


@pytest.mark.parametrize("error", [AttributeError, RuntimeError, OSError, KeyboardInterrupt])
def test_a_failure_that_is_not_the_dumps_is_not_blamed_on_it(dump, error):
    """An interrupt leaves the Inspector half imported, and the next import fails like this."""
    with pytest.raises(error), profile.opening(dump):
        raise error
