"""On a real `llama_main` and Vulkan driver, when NBHELPERS_TEST_RUNNER names a folder of them."""

import json
import shutil
from dataclasses import replace

import jsonschema
import pytest
import tiny
from support import last_executed, nbhelpers, outputs_of

from nbhelpers import build, export
from nbhelpers.model import prepare
from nbhelpers.notes import Notes
from nbhelpers.run import check
from nbhelpers.run.generate import Deployment
from nbhelpers.run.runner import Runner
from nbhelpers.target import Host
from nbhelpers.workspace import Workspace


def test_04_and_05_pass_on_vulkan_and_the_cpu_file_runs_beside_it(real_runners, workspace):
    given = ("-p", "runner", real_runners, "-p", "cpu_threads", "1", "--workspace", workspace.root)
    nbhelpers("run", "--only", "build,deploy,profile", *given)
    summary = json.loads((workspace.root / "summary.json").read_text())
    runs = {run["name"]: run for run in summary["runs"]}
    assert {run["check"] for run in runs.values()} == {"passed"}
    for name, backend in {
        "chat": "vulkan",
        "long prompt": "vulkan",
        "chat on xnnpack": "xnnpack",
    }.items():
        assert (runs[name]["backend"], runs[name]["text"]) == (backend, tiny.ANSWER)
        assert runs[name]["runner"].startswith("llama_main")
    assert summary["profile"]["backend"] == "vulkan" and summary["profile"]["shader_dispatches"]
    assert "2 blocks" in outputs_of(last_executed(workspace.root, "05_profile"))


def test_a_vulkan_file_keeps_to_its_schema_also_after_a_last_chunk_of_one_token(
    real_runners, cafe, tmp_path
):
    space = Workspace(shutil.copytree(cafe / "workspace", tmp_path / "workspace"))
    program, runner = Notes(space).programs()[0], Runner(build.adopt(space, real_runners)["plain"])
    deployment, tokenizer = Deployment(space, Host(), runner, program), program.tokenizer
    order, reference = next(iter(tiny.ORDERS.items()))
    run = deployment.chat(order, tiny.ORDER_PROMPT, max_new_tokens=100)
    (row,) = check.marked([deployment], {"chat": run})
    assert (row["backend"], row["text"], row["check"]) == ("vulkan", reference, "passed")

    spare = program.prefill_chunk + 1 - len(tokenizer.encode(tokenizer.chat_prompt("")))
    for _ in range(3):
        run = deployment.chat("{" * spare, max_new_tokens=100, temperature=1)
        assert run.metrics["prompt_tokens"] == program.prefill_chunk + 1
        jsonschema.validate(json.loads(run.text), program.json_schema)


@pytest.mark.parametrize("upgrades", [["layers.0.attention.wv", "output.2"], None], ids=str)
def test_a_vulkan_file_with_some_or_all_layers_in_8_bits_answers(real_runners, notes, upgrades):
    space, model = notes.workspace, notes.model()
    options = export.plan(model.shape, "calibrated", ["vulkan"], max_megabytes=100)
    weights = export.quantize(space, model, options)
    (program,) = export.lower(
        space, model, weights, replace(options, upgrades=upgrades), ["vulkan"]
    )
    runner = Runner(build.adopt(space, real_runners)["plain"])
    deployment = Deployment(space, Host(), runner, program)
    run = deployment.chat(tiny.QUESTION, max_new_tokens=30)
    (row,) = check.marked([deployment], {"chat": run})
    assert (row["text"], row["check"]) == (tiny.ANSWER, "passed")


@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if name != "llama"])
def test_each_other_architecture_answers_on_vulkan(real_runners, tmp_path, architecture):
    tiny.train_briefly(tmp_path / "model", architecture)
    space = Workspace(tmp_path / "workspace")
    model, runner = prepare(space, str(tmp_path / "model")), build.adopt(space, real_runners)
    options = export.plan(model.shape, "calibrated", context_length=128)
    (program,) = export.lower(
        space, model, export.quantize(space, model, options), options, ["vulkan"]
    )
    deployment = Deployment(space, Host(), Runner(runner["plain"]), program)
    runs = {
        question: deployment.generate(model.tokenizer.chat_prompt(question), max_new_tokens=30)
        for question in (tiny.QUESTION, tiny.SPLIT_QUESTION)
    }
    for row in check.marked([deployment], runs):
        assert (row["text"], row["check"]) == (tiny.KNOWN[row["name"]], "passed")
