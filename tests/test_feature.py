"""An app team's feature, from a trained adapter and its chats to a bundle that answers them."""

import json
import shutil
import subprocess
import sys

import openai
import pandas as pd
import pytest
import tiny
from playwright.sync_api import sync_playwright
from support import TINY, last_executed, nbhelpers, need_program, outputs_of

from nbhelpers import quality
from nbhelpers.model.chats import from_list
from nbhelpers.model.feature import USUAL_QUESTION, Feature
from nbhelpers.notes import Notes
from nbhelpers.quality.requests import mark, share
from nbhelpers.run.check import check_answers
from nbhelpers.serve import client, launch
from nbhelpers.ship.readme import as_literal
from nbhelpers.step import as_html
from nbhelpers.workspace import Workspace

SCHEMA = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("answer", "reference", "schema", "right", "valid"),
    [
        ('{"b":2, "a":1}\n', '{"a": 1, "b": 2}', None, True, True),
        ('{"a": true}', '{"a": 1}', None, False, True),
        ('{"a": 1.0}', '{"a": 1}', None, True, True),
        ('{"a": NaN}', '{"a": 1}', None, False, False),
        ('```json\n{"a": 1}\n```', '{"a": 1}', None, False, False),
        ('{"a": "1"}', '{"a": 1}', SCHEMA, False, False),
        ("<think>Hm.</think>\n\nParis", "Paris", None, True, None),
        ("paris", "Paris", None, False, None),
        ("1.10", "1.1", None, False, None),
    ],
)
def test_an_answer_is_marked_against_its_reference(answer, reference, schema, right, valid):
    assert mark(answer, False, reference, schema) == {"exact_match": right, "valid_json": valid}


def test_an_answer_that_a_limit_cut_is_neither_right_nor_valid():
    assert mark("[1]", True, "[1]", None) == {"exact_match": False, "valid_json": False}


def test_a_share_has_wilsons_interval_and_leaves_out_what_is_unknown():
    figures = share("right", [True] * 7 + [False] * 33 + [None])
    assert list(figures.values()) == pytest.approx([0.175, 0.0875, 0.3195], abs=1e-4)
    assert share("right", [None]) == {}


def test_a_table_shows_line_breaks_as_such_and_markup_as_text():
    markup = as_html(pd.DataFrame({"answer": ["<b>One\nTwo \\n"]}))
    assert "&lt;b&gt;One<br>Two \\n" in markup


def test_a_question_in_the_readme_is_one_line_that_neither_language_expands():
    question = 'Pay ${"5"}\n```\n\\'
    assert json.loads(as_literal(question)) == question
    assert not {"$", "\n"} & set(as_literal(question))


def test_only_questions_that_fit_the_context_are_asked(finished):
    tokenizer = Notes(Workspace(finished)).model().tokenizer
    chats = from_list([{"instruction": q, "output": "Ho " * 30} for q in ("Hi " * 300, "Hi")])
    feature = Feature.of(chats, "Mine.", tokenizer, 256)
    assert (feature.question(), feature.question("Why?")) == ("Hi", "Why?")
    assert feature.chats[0].messages[0] == {"role": "system", "content": "Mine."}
    assert feature.chats[0].id == chats[0].id  # by which 06 knows what calibration read
    assert feature.room(0, 32) == 2 * len(tokenizer.encode(chats[1].messages[-1]["content"]))
    assert (Feature().question(), Feature().room(0, 32), feature.room(5, 32)) == (
        USUAL_QUESTION,
        32,
        5,
    )


def summary_of(folder):
    return json.loads((folder / "workspace/summary.json").read_text())


def test_each_notebook_asks_the_users_question_under_the_users_system_prompt(cafe):
    question, reference = next(iter(tiny.ORDERS.items()))
    runs = {run["name"]: run for run in summary_of(cafe)["runs"]}
    assert (runs["chat"]["question"], runs["chat"]["text"]) == (question, reference)
    assert all(tiny.ORDER_PROMPT in runs[name]["prompt"] for name in ("chat", "long prompt"))
    assert {run["check"] for run in runs.values()} == {"passed"}
    served = outputs_of(last_executed(cafe / "workspace", "08_serve"))
    assert question in served and "tea" in served and "France" not in served
    assert summary_of(cafe)["ship"]["chat"][1]["content"] == reference
    readme = (cafe / "bundle/README.md").read_text()
    assert readme.count(question) == 3 and "France" not in readme and "answer in 100%" in readme
    assert "Calibration read" not in readme
    handed_round = (cafe / "workspace/results.jsonl").read_text()
    assert question not in handed_round and "coffee" not in handed_round


def test_06_and_07_count_the_right_answers_of_the_file_itself(cafe):
    summary = summary_of(cafe)
    figures = summary["quality"]["lean"]
    for name in ("exact_match", "float_exact_match", "valid_json", "own_metric"):
        assert figures[name] == 1
    assert 0.5 < figures["exact_match_low"] < 1
    (row,) = summary["compare"]["requests"]
    assert (row["requests"], row["exact_match"], row["own_metric"]) == (len(tiny.ORDERS), 1, 1)
    assert row["request_seconds"] > 0 and row["requests_check"] == "passed"
    assert summary["compare"]["configurations"][0]["decode_vs_best"] == ""
    assert not summary["compare"]["configurations"][0]["unbeaten"]


def test_both_files_have_the_mask_and_each_is_scored_on_its_own_weights(cafe, tmp_path):
    notes = Notes(Workspace(shutil.copytree(cafe / "workspace", tmp_path / "workspace")))
    gpu, cpu = notes.programs()
    assert gpu.has_json_mask and cpu.has_json_mask and gpu.contents["partitions"] == 1
    assert not gpu.has_recurrent_state and not cpu.has_recurrent_state
    assert 0 < quality.standard_kl(notes.workspace, gpu) < 1


def test_the_answer_check_fails_what_the_mask_forbids(cafe, tmp_path):
    notes = Notes(Workspace(shutil.copytree(cafe / "workspace", tmp_path / "workspace")))
    program = notes.programs()[1]
    prompt = program.tokenizer.chat_prompt(tiny.QUESTION)
    (verdict,) = check_answers(notes.workspace, program, [(prompt, b"The capital")])
    assert verdict.check == "failed" and verdict.worst_regret > 1e6


def test_the_bundle_alone_gives_the_references_in_python(cafe):
    code = (
        "import json, sys; sys.modules['nbhelpers'] = None; from chat import Chat; c = Chat('.')\n"
        "answers = [(c.clear(), c.say(question).text)[1] for question in sys.argv[1:]]\n"
        "print(); print(json.dumps(answers))"
    )
    argv = [sys.executable, "-B", "-c", code, *tiny.ORDERS]
    printed = subprocess.check_output(argv, cwd=cafe / "bundle", text=True)
    assert json.loads(printed.splitlines()[-1]) == list(tiny.ORDERS.values())
    manifest = json.loads((cafe / "bundle/manifest.json").read_text())
    assert manifest["json_schema"] == json.loads(quality.EXAMPLE_SCHEMA.read_text())


@pytest.fixture
def phone_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=need_program("chromium"))
        yield browser.new_page(viewport={"width": 390, "height": 720})


def test_the_reports_first_screen_on_a_phone_answers_a_leads_questions(cafe, phone_page):
    phone_page.goto((cafe / "workspace/report.html").as_uri())
    overview = phone_page.locator("dl")
    box = overview.bounding_box()
    assert box["y"] + box["height"] <= 720
    assert phone_page.evaluate("document.documentElement.scrollWidth") <= 390
    count = len(tiny.ORDERS)
    for phrase in (
        tiny.ORDER_PROMPT,
        f"Before export, {count} of {count}",
        f"After it, {count} of {count}",
        "s for a request on the CPU of this computer, not a phone",
        "for vulkan",
        "Nothing here ran on a phone. No answer of the vulkan file was checked.",
    ):
        assert phrase in overview.inner_text()


def gated(cafe, folder, steps, *options, expect):
    """The gate's differences by metric, with a tolerance that a busy computer's speed is within."""
    shutil.copytree(cafe / "workspace", folder / "workspace")
    gate = ["-p", "baseline", cafe / "workspace", "-p", "tolerance", "0.9", *tiny.QUICK_MEASUREMENT]
    nbhelpers("run", "--only", steps, *gate, *options, *TINY[6:], cwd=folder, expect=expect)
    return {row["count"]: row for row in summary_of(folder)["compare"]["differences"]}


def test_the_gate_passes_the_adapter_against_itself(cafe, tmp_path):
    rows = gated(cafe, tmp_path, "compare", expect=0)
    assert [rows[name]["verdict"] for name in ("exact match", "valid JSON", "own metric")] == [
        "passed"
    ] * 3


def test_the_gate_fails_the_untuned_base_against_the_adapter(cafe, tiny_model, tmp_path):
    options = ["--model", tiny_model, "--recipe", "lean", "-p", "backends", "xnnpack", *TINY[:6]]
    options += ["-p", "text_file", cafe / "chats.jsonl"]
    rows = gated(cafe, tmp_path, "setup,export,build,compare", *options, expect=1)
    assert (rows["exact match"]["now"], rows["exact match"]["verdict"]) == (0, "worse")
    assert "exact match is worse (lean 8da4w · xnnpack · your requests" in str(summary_of(tmp_path))


def test_the_server_keeps_to_the_files_schema_and_refuses_what_the_mask_rules_out(cafe):
    (deployment,) = Notes(Workspace(cafe / "workspace")).deployments(cpu_threads=1)
    question, reference = next(iter(tiny.ORDERS.items()))
    messages = Feature(tiny.ORDER_PROMPT).messages(question)

    def following(schema):
        return {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}}

    api = client.Endpoint(launch.serve_deployment(deployment, 0).base_url)
    try:
        for wanted in ({"type": "json_object"}, following(deployment.program.json_schema)):
            assert api.stream(messages, 100, response_format=wanted).text == reference
        assert api.stream(messages, 5).was_cut
        refused = {
            "another schema": {"messages": messages, "response_format": following(SCHEMA)},
            "a begun answer": {"messages": [*messages, {"role": "assistant", "content": "{"}]},
        }
        for reason, request in refused.items():
            with pytest.raises(openai.BadRequestError, match=reason):
                api.client.chat.completions.create(model=api.model, **request)
    finally:
        launch.stop_servers()
