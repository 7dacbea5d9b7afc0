import csv
import io
import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import nbhelpers

from nbhelpers import compare
from nbhelpers._core.errors import CookbookError
from nbhelpers.compare import benchmark, intervals, results, statistics, tables, verdicts
from nbhelpers.compare.measurement import newest
from nbhelpers.compare.outcome import Outcome
from nbhelpers.notes import Notes
from nbhelpers.target import public_name
from nbhelpers.workspace import Workspace, safe_name


def sample(recipe="lean", decode=50.0, **fields):
    rates = {"decode_tokens_per_second": decode, "prefill_tokens_per_second": 10 * decode}
    origin = {
        "model": "m",
        "recipe": recipe,
        "backend": "xnnpack",
        "target": "host",
        "participant": "",
    }
    usual = {"prompt_length": 128, "generation_length": 64, "check": "passed", "kl": 0.2}
    return results.new_sample(**origin | rates | usual | fields)


def test_the_notebook_stores_each_sample_with_its_origin(complete):
    samples = pd.read_json(complete / "results.jsonl", lines=True, dtype=False)
    assert samples.groupby("recipe").size().to_dict() == {"calibrated": 2, "lean": 2}
    assert samples["repeat"].tolist() == [0, 0, 1, 1]  # interleaved
    fixed = samples[["format", "prompt_tokens", "generated_tokens", "check", "executorch_version"]]
    assert fixed.drop_duplicates().to_numpy().tolist() == [[1, 16, 7, "passed", "1.5.1"]]
    assert samples["program_sha256"].nunique() == 2 and (samples["kl"] > 0).all()


def test_the_interval_holds_the_true_median_as_often_as_it_claims():
    draws = np.random.default_rng(0).exponential(size=(1000, 12))
    found = [intervals.median_interval(pd.Series(row)) for row in draws]
    assert 0.9 < np.mean([low <= np.log(2) <= high for low, high in found]) < 0.99
    assert np.isnan(intervals.median_interval(pd.Series([1.0, 2, 3, 4]))).all()


def test_noise_is_not_ranked_and_a_wrong_answer_never_wins():
    kinds = {
        "best": (100, {}),
        "close": (98, {}),
        "slow": (50, {}),
        "slow but better": (50, {"kl": 0.05}),
        "fast and wrong": (500, {"check": "failed"}),
    }
    samples = [
        sample(name, rate + noise, **more)
        for name, (rate, more) in kinds.items()
        for noise in range(-2, 3)
    ]
    table = statistics.summarize(pd.DataFrame(samples))
    assert table["decode_vs_best"].tolist() == [
        "fastest",
        "within the noise",
        "50% slower",
        "50% slower",
        "",
    ]
    assert table["unbeaten"].tolist() == [True, True, False, True, False]
    assert tables.leaderboard(table)["check"].tolist()[-1] == "failed"


def test_rows_that_differ_in_anything_get_different_names():
    samples = [sample(group_size=32), sample(group_size=64), sample("calibrated", group_size=64)]
    assert tables.labels(statistics.summarize(pd.DataFrame(samples))).tolist() == [
        "lean · xnnpack · host · group_size 32",
        "lean · xnnpack · host · group_size 64",
        "calibrated · xnnpack · host",
    ]


def test_another_quantization_is_named_even_where_the_recipes_differ():
    samples = [sample(quantization="8da4w"), sample("tutorial", quantization="8da8w")]
    names = tables.labels(statistics.summarize(pd.DataFrame(samples)))
    assert names.tolist() == ["lean · xnnpack · host · 8da4w", "tutorial · xnnpack · host · 8da8w"]


def test_results_that_are_all_failures_say_so(tmp_path):
    results.append(results.path_in(Workspace(tmp_path)), [results.new_sample(error="No phone.")])
    command = ("results", "--workspace", tmp_path, "--csv", tmp_path / "all.csv")
    assert "is a failure" in nbhelpers(*command, expect=1).stderr
    assert "No phone." in (tmp_path / "all.csv").read_text()


def test_resuming_skips_only_the_samples_that_did_the_same_work(complete, tmp_path):
    notes = Notes(Workspace(shutil.copytree(complete, tmp_path / "w")))
    for length in (4, 4, 6):
        protocol = benchmark.Protocol([16], length, repeats=1)
        benchmark.measure(notes.deployments(cpu_threads=1), protocol, "mine")
    samples = results.load(results.path_in(notes.workspace)).query("measurement_id == 'mine'")
    assert samples["generation_length"].tolist() == [4, 6]


def test_every_round_has_each_configuration_once_in_a_changing_order():
    turns = benchmark.schedule("abcd", 5)
    rounds = ["".join(name for repeat, name in turns if repeat == n) for n in range(5)]
    assert {"".join(sorted(order)) for order in rounds} == {"abcd"} and len(set(rounds)) > 1


def test_killing_the_writer_loses_no_finished_sample(tmp_path):
    path = tmp_path / "results.jsonl"
    script = (
        "import sys, pathlib; from nbhelpers.compare import results\n"
        "for n in range(10**5):\n"
        "    sample = results.new_sample(n=n, text='x' * 20000)\n"
        "    results.append(pathlib.Path(sys.argv[1]), [sample])\n"
        "    print(n, flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        time.sleep(0.1)
        writer.kill()
        finished = 1 + len(writer.stdout.readlines())
    assert [each["n"] for each in results.read(path)][:finished] == list(range(finished))


@given(st.integers(0, 500))
def test_a_file_cut_at_any_byte_keeps_its_whole_samples_and_takes_more(tmp_path_factory, length):
    path, samples = tmp_path_factory.mktemp("cut") / "results.jsonl", [sample(), sample(), sample()]
    whole = "".join(json.dumps(each) + "\n" for each in samples[:2])
    path.write_text(whole[:length])
    kept = samples[: whole[: length + 1].count("\n")]
    assert results.read(path) == kept
    results.append(path, samples[2:])
    assert results.read(path) == [*kept, samples[2]]
    assert len(pd.read_json(path, lines=True)) == len(kept) + 1


def test_a_class_merges_without_duplicates_however_the_files_were_saved(tmp_path):
    shared, a, b = sample(participant="row 1"), tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    results.append(a, [shared, sample(participant="=cmd|' /c calc'!A1", text="@SUM(1)\n<b>")])
    lines = [json.dumps(each) for each in (shared, sample(participant="row 3", target="0123456"))]
    b.write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    command = ("results", "--workspace", tmp_path / "class", "--merge", a, b)
    assert "Merged 3 new" in nbhelpers(*command, "--csv", tmp_path / "all.csv").stderr
    result = nbhelpers(*command, "--markdown", tmp_path / "board.md")
    assert "Merged 0 new" in result.stderr and "=cmd\\|" in (tmp_path / "board.md").read_text()
    rows = list(csv.DictReader(io.StringIO((tmp_path / "all.csv").read_text("utf-8-sig"))))
    assert (rows[1]["participant"][:2], rows[1]["text"], rows[2]["target"]) == (
        "'=",
        "'@SUM(1)\n<b>",
        public_name("0123456"),
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 2, "id": "x"}\n', "Upgrade"),
        ("recipe,decode\nlean,5\n", "Line 1"),
        ("hello", "Line 1"),
    ],
)
def test_a_foreign_file_is_refused_and_nothing_is_merged(tmp_path, content, message):
    results.append(tmp_path / "good", [sample()])
    (tmp_path / "bad").write_text(content)
    with pytest.raises(CookbookError, match=message):
        results.merge([tmp_path / "good", tmp_path / "bad"], tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def taken(name, rate, **fields):
    return [sample(decode=rate + noise, measurement_id=name, **fields) for noise in range(-2, 3)]


def test_measurements_share_a_row_only_while_they_agree():
    samples = [*taken("monday", 100), *taken("tuesday", 103), *taken("next-week", 50)]
    board = tables.leaderboard(statistics.summarize(pd.DataFrame(samples)))
    assert board[["configuration", "samples", "decode vs best"]].to_numpy().tolist() == [
        ["lean · xnnpack · host · tuesday", 10, "fastest"],
        ["lean · xnnpack · host · next-week", 5, "51% slower"],
    ]


def test_a_chart_has_one_line_for_a_recipe_whose_measurements_disagree_at_one_length():
    samples = [
        *taken("monday", 100, prompt_length=32),
        *taken("tuesday", 50, prompt_length=32),
        *taken("today", 100, prompt_length=32),
        *taken("today", 80, prompt_length=128),
    ]
    table = statistics.summarize(pd.DataFrame(samples))
    today = newest(pd.DataFrame(samples), "today")
    curves = Outcome(today, "m", table, choice=None).curves
    assert len(table) == 3 and set(curves["label"]) == {"lean · xnnpack · host"}
    assert curves["decode"].tolist() == [100, 80]


def test_a_rehearsal_judges_another_recipe_against_the_export_round_by_round():
    def rounds(recipe, share, **fields):
        rates = enumerate([100, 50, 200, 80, 120, 60, 150, 90])  # a drift that both files share
        fields |= {"measurement_id": "a", "program_sha256": recipe, "decode_seconds": 1.0}
        return [sample(recipe, share * rate, repeat=n, runner="r", **fields) for n, rate in rates]

    exported = rounds("calibrated", 1, exported=True)
    assert compare.rehearse(newest(pd.DataFrame(exported)), 0.1) is None
    both = newest(pd.DataFrame([*exported, *rounds("lean", 0.8)]))
    decode = compare.rehearse(both, 0.1).table().set_index("metric").loc["decode"]
    assert (decode["verdict"], decode["method"]) == ("worse", "interleaved")
    assert decode["change_percent"] == pytest.approx(-20)


def test_throttled_samples_are_counted_but_stay_out_of_a_median_that_has_others():
    samples = [sample(decode=20, throttled=True) for _ in range(6)]
    assert statistics.summarize(pd.DataFrame(samples))["decode"].tolist() == [20]
    table = statistics.summarize(pd.DataFrame([*samples, *taken(None, 100)]))
    assert table[["samples", "throttled", "decode"]].to_numpy().tolist() == [[11, 6, 100]]


def test_variants_of_a_recipe_are_named_and_none_is_beaten_on_unknown_quality():
    samples = [
        *taken("a", 100, quantization="8da4w", fp16=True),
        *taken("a", 50, quantization="4w", kl=None),
    ]
    table = statistics.summarize(pd.DataFrame(samples))
    assert tables.labels(table).tolist() == [
        "lean · xnnpack · host · fp16 · 8da4w",
        "lean · xnnpack · host · 4w",
    ]
    assert table["unbeaten"].all()


def test_a_failed_measurement_is_not_pooled_with_a_later_right_one():
    samples = [*taken("old-driver", 100, check="failed"), *taken("new-driver", 100)]
    assert statistics.summarize(pd.DataFrame(samples))["check"].tolist() == ["failed", "passed"]


SERIAL = "R5CX10ABCDE"


@pytest.mark.parametrize("serial", [SERIAL, "192.168.1.20:41235"])
def test_nothing_that_is_handed_round_holds_a_serial(tmp_path, serial):
    lost = f"The phone {serial} was lost.\nLog: logs/1-run-vulkan-{safe_name(serial)}.log"
    several = "Several phones are connected. Give one as the target: OTHER1, OTHER2."
    fields = [{}, {"error": lost, "cell": f"target={serial}"}, {"error": several}]
    older = [sample() | {"target": serial} | each for each in fields]  # as 0.3 stored them
    results.append(tmp_path / "older.jsonl", older)
    results.merge([tmp_path / "older.jsonl"], tmp_path / "merged.jsonl")
    stored = results.load(tmp_path / "older.jsonl")
    handed_round = [
        json.dumps([sample(target=serial, **each) for each in fields]),
        (tmp_path / "merged.jsonl").read_text(),
        results.to_csv(stored),
        results.to_markdown(tables.leaderboard(statistics.summarize(stored))),
    ]
    for text in handed_round:
        assert public_name(serial) in text
        assert serial[:11] not in text and "OTHER1" not in text


@pytest.mark.parametrize(("backend", "target"), [("vLLM", "cloud-ai-100"), ("API", "localhost:80")])
def test_another_server_is_not_taken_for_a_phone(tmp_path, backend, target):
    results.append(tmp_path / "results.jsonl", [sample(backend=backend, target=target)])
    assert results.load(tmp_path / "results.jsonl")["target"].tolist() == [target]


def test_the_rss_that_a_llama_main_inherits_on_the_host_is_not_shown():
    on = [taken("a", 100, runner="llama_main 1", peak_rss_mib=900, target=t) for t in ("host", "A")]
    table = statistics.summarize(pd.DataFrame([*on[0], *on[1]]))
    assert table["peak_mib"].fillna(-1).tolist() == [-1, 900]


def test_a_legend_numbers_files_runners_and_measurements_and_shows_no_raw_id():
    samples = [
        *taken("20270101-072752-660517", 100, program_sha256="a" * 64),
        *taken("sweep-0123456789ab-1", 50, program_sha256="a" * 64),
        *taken("x", 100, recipe="tutorial", program_sha256="b" * 64),
        *taken("x", 100, recipe="tutorial", program_sha256="c" * 64),
        *taken("x", 100, recipe="calibrated", runner="llama_main 0123456789ab"),
        *taken("x", 100, recipe="calibrated", runner="Python runtime 1.5.1"),
    ]
    names = tables.labels(statistics.summarize(pd.DataFrame(samples)))
    assert names.str.replace(" · xnnpack · host", "").tolist() == [
        "lean · measurement 1",
        "lean · measurement 2",
        "tutorial · file 2",
        "tutorial · file 3",
        "calibrated · runner 1",
        "calibrated · Python runtime 1.5.1",
    ]


@pytest.mark.parametrize(
    ("gpu", "peaks", "unbeaten"),
    [("Adreno (TM) 840", [1165, -1], [True, True]), ("Mali-G925", [1165, 265], [False, True])],
)
def test_an_rss_that_leaves_out_the_gpu_is_not_shown_and_beats_nothing(gpu, peaks, unbeaten):
    cpu = taken("a", 100, gpu=gpu, peak_rss_mib=1165)
    vulkan = taken("a", 100, gpu=gpu, peak_rss_mib=265, backend="vulkan")
    table = statistics.summarize(pd.DataFrame([*cpu, *vulkan]))
    assert (table["peak_mib"].fillna(-1).tolist(), table["unbeaten"].tolist()) == (peaks, unbeaten)


def requests(backend, seconds, repeats=5, **fields):
    """Samples of an exported file, from each prompt length's (prefill, decode) seconds."""
    return [
        sample(backend=backend, program_sha256=backend, device="Pixel", measurement_id="m")
        | {"exported": True, "repeat": n, "prompt_length": length, **fields}
        | {"prefill_seconds": prefill * (1 + n / 10), "decode_seconds": decode * (1 + n / 10)}
        for length, (prefill, decode) in seconds.items()
        for n in range(repeats)
    ]


CPU = {128: (0.4, 1.0), 1024: (3.0, 2.0)}
SLOW_DECODE = {128: (0.3, 4.0), 1024: (2.0, 5.0)}  # though its prefill is the faster


@pytest.mark.parametrize(
    ("vulkan", "backend", "words"),
    [
        (requests("vulkan", SLOW_DECODE), "xnnpack", "On Pixel, use the xnnpack file"),
        (
            requests("vulkan", {128: (0.3, 1.4), 1024: (1.5, 1.5)}),
            "vulkan",
            "1.68 s on xnnpack, so for such requests alone, xnnpack is faster",
        ),
        (requests("vulkan", {128: (0.4, 1.0), 1024: (2.9, 2.0)}), "", "neither is clearly ahead"),
        (requests("vulkan", SLOW_DECODE, repeats=4), "", "takes 5 repeats"),
        (requests("vulkan", {128: (0.1, 0.1)}), "", "Cannot tell"),
        (
            requests("vulkan", {128: (0.1, 0.1), 1024: (0.1, 0.1)}, check="failed"),
            "xnnpack",
            "wrong answers",
        ),
    ],
    ids=["slow decode", "wins deep", "close", "too few", "cut short", "wrong"],
)
def test_the_file_with_the_quicker_whole_requests_is_chosen(tmp_path, vulkan, backend, words):
    workspace = Workspace(tmp_path)
    results.append(results.path_in(workspace), [*requests("xnnpack", CPU), *vulkan])
    choice = compare.conclude(workspace).choice
    assert choice.backend == backend and words in choice.reason
    assert verdicts.choices(workspace, ["vulkan", "xnnpack"]) == [choice]


@pytest.mark.parametrize(
    "samples",
    [
        requests("xnnpack", CPU),
        [*requests("xnnpack", CPU, merged=True), *requests("vulkan", SLOW_DECODE, merged=True)],
    ],
    ids=["one back end", "someone else's"],
)
def test_no_choice_is_kept_without_two_files_that_were_measured_here(tmp_path, samples):
    results.append(results.path_in(workspace := Workspace(tmp_path)), samples)
    compare.conclude(workspace)
    assert verdicts.choices(workspace, ["vulkan", "xnnpack"]) == []


@pytest.mark.parametrize(
    ("contexts", "lengths"), [([2048], [128, 1024]), ([2048, 256], [48, 192]), ([66], [2])]
)
def test_the_default_prompts_are_a_short_and_a_deep_one_that_fit_every_file(contexts, lengths):
    deployments = [
        SimpleNamespace(max_prompt_tokens=n - 1, program=SimpleNamespace(context_length=n))
        for n in contexts
    ]
    assert benchmark.short_and_deep(deployments, 64) == lengths


def test_a_variant_is_measured_only_on_the_back_end_that_has_it(complete, monkeypatch):
    notes = Notes(Workspace(complete))
    (cpu,) = notes.deployments()
    gpu = replace(cpu, program=notes.programs()[0])
    asked = []

    def with_recipe(_workspace, program, recipe):
        asked.append((recipe, program.backend))
        return program

    monkeypatch.setattr(benchmark, "with_recipe", with_recipe)
    compare.with_recipes([gpu, cpu], ["lean", "lean 4w", "lean int8"])
    assert asked == [
        ("lean", "vulkan"),
        ("lean", "xnnpack"),
        ("lean 4w", "vulkan"),
        ("lean int8", "xnnpack"),
    ]
    for recipe, deployments in (("lean 4w", [cpu]), ("lean 4w int8", [gpu, cpu])):
        with pytest.raises(CookbookError, match="Take it out of recipes"):
            compare.with_recipes(deployments, [recipe])
