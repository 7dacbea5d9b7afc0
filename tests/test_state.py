"""A notebook's `Step`, and what the workspace says after runs that fail, die or overlap."""

import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import zipfile

import nbformat
import pytest
import tiny
from support import NBHELPERS, TINY, nbhelpers, wait_until

from nbhelpers import CookbookError
from nbhelpers.cli import main, pack, pipeline
from nbhelpers.cli.report import headline
from nbhelpers.notes import Notes, declared, notebook_path
from nbhelpers.serve.server import Routes
from nbhelpers.step import Step
from nbhelpers.workspace import Workspace


def summary_of(workspace):
    return json.loads((workspace.root / "summary.json").read_text())


def variables_of(step, folder, **given):
    return declared(step) | {"workspace": str(folder)} | given


def test_a_step_converts_its_parameters_and_leaves_other_variables(tmp_path):
    variables = variables_of("build", tmp_path, host_vulkan="false", jobs="2", colour="red")
    variables["In"] = ["# Parameters\njobs = 2"]
    step = variables["step"] = Step("build", variables)
    assert (variables["host_vulkan"], variables["jobs"], step.headless) == (False, 2, False)
    variables |= {"runners": [], "model": object()}  # later cells', when it is run again
    Step("build", variables).finish(runners={})
    assert set(step.notes.get("build")["parameters"]) == set(pipeline.defaults("build"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"jobs": -1}, "jobs must be a whole number"),
        ({"host_vulcan": 1}, "Did you mean 'host_vulkan'"),
        ({"recipe": "lean"}, "Unknown parameter 'recipe'"),
    ],
)
def test_a_step_refuses_what_papermill_would_let_through(tmp_path, given, message):
    with pytest.raises(CookbookError, match=message):
        Step("build", variables_of("build", tmp_path, **given))


def test_a_notebook_of_your_own_has_the_parameters_that_it_sets(tmp_path):
    variables = {"workspace": tmp_path, "repeats": "3", "model": object()}
    assert Step("mine", variables).parameters == {"workspace": str(tmp_path), "repeats": 3}


@pytest.mark.parametrize(("run_id", "start"), [("", "."), ("headless", "notebooks")])
def test_paths_start_at_the_top_of_a_checkout_whatever_the_workspaces_name(
    tmp_path, monkeypatch, run_id, start
):
    (tmp_path / "Makefile").touch()
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    step = Step("build", variables_of("build", "other", run_id=run_id))
    assert step.workspace.root == (tmp_path / start / "other").resolve()


def test_importing_step_leaves_the_exporter_and_the_runner_alone():
    script = "import sys, nbhelpers.step; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"nbhelpers.export", "nbhelpers.run", "nbhelpers.model", "torch"} & set(loaded)


def test_a_notebook_opened_too_early_names_all_that_must_run_first(tmp_path):
    step = Step("deploy", variables_of("deploy", tmp_path))
    with pytest.raises(CookbookError, match="Run 01_setup, then 02_export, then 03_build first"):
        step.deployments()
    step.notes.put("export", {"facts": {}})  # as with a file from elsewhere, which needs no model
    with pytest.raises(CookbookError, match="Run 03_build first"):
        step.deployments()


def test_in_colab_a_notebook_opened_alone_runs_what_is_missing(workspace, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "google.colab", sys)
    Notes(workspace).drop("build")
    with pytest.raises(CookbookError, match="03_build first"):  # a headless run never does
        Step("deploy", variables_of("deploy", workspace.root, run_id="headless")).deployments()
    assert Step("deploy", variables_of("deploy", workspace.root)).deployments()
    assert "nothing from 03_build" in capsys.readouterr().out


@pytest.mark.parametrize(("folder", "shown"), [("diagrams", 0), ("other", 1)])
def test_a_notebook_shows_its_diagram_if_its_page_cannot(tmp_path, monkeypatch, folder, shown):
    (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path)
    displayed = []
    monkeypatch.setattr("IPython.get_ipython", object)
    monkeypatch.setattr("IPython.display.display", displayed.append)
    Step("deploy", variables_of("deploy", tmp_path))
    assert ["llama_main" in image.data for image in displayed] == [True] * shown


def test_the_report_has_its_date_its_question_and_why_the_answer_stopped(workspace):
    main(["report", "--workspace", str(workspace.root)])
    page = (workspace.root / "report.html").read_text()
    assert f"Question: {tiny.QUESTION}\nAnswer: {tiny.ANSWER}" in page
    assert "stopped by: eos" in page and summary_of(workspace)["time"] in page


def assert_no_earlier_answer(workspace, error):
    for _ in ("as the run left it", "after `nbhelpers report`"):
        summary = summary_of(workspace)
        assert (summary["status"], summary["runs"]) == ("failed", [])
        assert error in summary["error"] and summary["programs"]
        assert tiny.ANSWER not in (workspace.root / "report.html").read_text()
        assert main(["report", "--workspace", str(workspace.root)]) == 0


def test_a_failed_run_shows_no_earlier_answer_until_its_step_is_finished(workspace):
    deploy = ("run", "--workspace", workspace.root, "--only", "deploy")
    nbhelpers(*deploy, "-p", "backend", "vulkan", expect=1)
    assert_no_earlier_answer(workspace, "04_deploy")
    Step("deploy", variables_of("deploy", workspace.root)).finish(runs=[])
    main(["report", "--workspace", str(workspace.root)])
    assert summary_of(workspace)["status"] == "ok"


def test_a_killed_run_does_not_leave_the_last_ok(workspace):
    argv = [*NBHELPERS, "run", "--workspace", workspace.root, "--only", "deploy"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as run:
        assert b"04_deploy" in run.stdout.readline()
        run.kill()
    assert_no_earlier_answer(workspace, "was killed")


def report(workspace):
    assert main(["report", "--workspace", str(workspace.root)]) == 0
    return summary_of(workspace), (workspace.root / "report.html").read_text()


def test_a_notebook_that_is_started_by_hand_keeps_its_results_and_says_it_is_unfinished(workspace):
    before = summary_of(workspace)["runs"]
    step = Step("deploy", variables_of("deploy", workspace.root))
    summary, page = report(workspace)
    assert (summary["status"], summary["runs"]) == ("failed", before)
    assert summary["unfinished"] == ["deploy"] and "04_deploy was started" in summary["error"]
    assert "These are its earlier results" in page and tiny.ANSWER in page
    step.finish(runs=before)
    summary, page = report(workspace)
    assert (summary["status"], summary["unfinished"]) == ("ok", []) and "was started" not in page


def test_later_notebooks_refuse_the_old_model_once_01_was_started_again(workspace, notes):
    facts = notes.facts("setup")
    setup = Step("setup", variables_of("setup", workspace.root, model="a-new-one"))
    for read in (notes.model, notes.programs, notes.deployments):
        with pytest.raises(CookbookError, match="01_setup was started and has not finished"):
            read()
    setup.finish(**facts)
    assert notes.deployments() and notes.get("deploy")


def test_an_export_of_a_file_from_elsewhere_does_not_wait_for_01(workspace, notes):
    facts, pte = notes.facts("export"), str(notes.programs()[1].path)
    Step("setup", variables_of("setup", workspace.root))
    Step("export", variables_of("export", workspace.root, pte=pte)).finish(**facts)
    assert notes.programs()


def test_the_old_model_is_not_shipped_after_a_new_one_failed_in_01(workspace, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(CookbookError, match="01_setup"):
        pipeline.run(workspace.root, {"model": str(tmp_path / "empty")})
    for _ in ("at once", "after that failure has replaced the first"):
        with pytest.raises(CookbookError, match="01_setup was started and has not finished"):
            pipeline.run(workspace.root, {"bundle": str(tmp_path / "bundle")}, ["ship"])
    assert not (tmp_path / "bundle").exists()


def test_an_older_workspaces_failure_in_01_stops_later_notebooks_too(workspace, notes):
    failure = {"format": 1, "step": "setup", "error": "No such model."}
    (notes.folder / "failure.json").write_text(json.dumps(failure))
    with pytest.raises(CookbookError, match="No such model"):
        notes.programs()


def test_a_run_is_ok_though_another_notebook_was_left_open(workspace):
    Step("serve", variables_of("serve", workspace.root))
    pipeline.run(workspace.root, {}, ["build"])
    summary = summary_of(workspace)
    assert (summary["status"], summary["unfinished"]) == ("ok", ["serve"])


def test_a_note_claims_no_parameter_that_was_changed_on_the_way(tmp_path):
    variables = variables_of("build", tmp_path, jobs=2)
    step = Step("build", variables)
    variables |= {"jobs": 3, "target": "host"}  # the second was empty, and a cell filled it in
    step.finish(runners={})
    used = step.notes.get("build")["parameters"]
    assert "jobs" not in used and used["target"] == "host"


def test_04_run_again_from_its_chat_reports_the_new_question_and_passes(workspace):
    cells = nbformat.read(notebook_path("deploy"), 4).cells
    cells = [cell for cell in cells if "lesson" not in cell.metadata.get("tags", [])]
    chat = next(index for index, cell in enumerate(cells) if cell.source.startswith("## A chat"))
    variables = variables_of("deploy", workspace.root, cpu_threads=1)

    def run(part):
        for cell in part:
            if cell.cell_type == "code" and "parameters" not in cell.metadata.get("tags", []):
                exec(cell.source, variables)

    run(cells[: chat + 3])
    variables |= {"prompt": tiny.SPLIT_QUESTION, "max_new_tokens": 40}
    run(cells[chat : chat + 3])
    variables |= {"prompt": "A question that was never asked", "max_new_tokens": 2}
    run(cells[chat + 3 :])
    summary, page = report(workspace)
    assert f"Question: {tiny.SPLIT_QUESTION}\nAnswer: {tiny.SPLIT_ANSWER}" in page
    assert summary["status"] == "ok" and "never asked" not in page + json.dumps(summary)
    assert {run["check"] for run in summary["runs"]} == {"passed"}


def test_a_full_disk_does_not_leave_the_last_ok(workspace):
    def allow_no_byte():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    deploy = ("run", "--workspace", workspace.root, "--only", "deploy")
    nbhelpers(*deploy, expect=1, preexec_fn=allow_no_byte)
    assert not {"summary.json", "report.html"} & {path.name for path in workspace.root.iterdir()}
    assert not list(workspace.root.rglob("*.partial"))
    assert report(workspace)[0]["status"] == "failed"


@pytest.mark.parametrize("name", ["summary.json", "report.html"])
@pytest.mark.parametrize("kind", ["own", "edited"])
def test_a_run_never_replaces_a_users_summary_or_report(workspace, notes, name, kind):
    report(workspace)
    path = workspace.root / name
    mine = '{"format": 1, "mine": true}' if kind == "own" else path.read_text() + "\n\n"
    path.write_text(mine)
    with pytest.raises(CookbookError, match=f"{name} .* would be lost"):
        pipeline.run(workspace.root, {}, ["build"])
    assert main(["report", "--workspace", str(workspace.root)]) == 1
    assert path.read_text() == mine and not notes.unfinished()


@pytest.mark.parametrize("option", ["--csv", "--markdown"])
def test_a_table_replaces_only_an_earlier_table_that_is_unchanged(complete, tmp_path, option):
    table = tmp_path / "table"
    command = [
        "results",
        "--workspace",
        str(tmp_path),
        "--merge",
        str(complete),
        option,
        str(table),
    ]
    assert main(command) == main(command) == 0
    table.write_text(annotated := table.read_text() + "my remark")
    assert main(command) == 1 and table.read_text() == annotated


def test_a_pack_is_not_written_over_a_link_nor_unpacked_over_a_users_folder(workspace, tmp_path):
    (tmp_path / "link.zip").symlink_to(tmp_path / "unmounted/class.zip")
    with pytest.raises(CookbookError, match="exists"):
        pack.pack(workspace, tmp_path / "link.zip")
    (mine := tmp_path / "project/models/mine").mkdir(parents=True)
    (mine / "weights").write_text("mine")
    files = {"models/mine/weights": {"bytes": 1, "sha256": hashlib.sha256(b"x").hexdigest()}}
    with zipfile.ZipFile(tmp_path / "odd.zip", "w") as archive:
        archive.writestr(pack.MANIFEST, json.dumps({"format": 1, "files": files, "notes": {}}))
        archive.writestr("models/mine/weights", "x")
    with pytest.raises(CookbookError, match="no part of a workspace"):
        pack.unpack(tmp_path / "odd.zip", Workspace(tmp_path / "project"))
    assert (mine / "weights").read_text() == "mine"


def test_a_users_file_among_the_notes_is_not_deleted(tmp_path):
    (tmp_path / "steps").mkdir()
    (tmp_path / "steps/quality.json").write_text("[1, 2]")
    with pytest.raises(CookbookError, match=r"quality\.json"):
        Step("setup", variables_of("setup", tmp_path)).finish(model="m")
    assert (tmp_path / "steps/quality.json").read_text() == "[1, 2]"


def test_the_headline_gives_each_shipped_files_own_verdict(workspace, notes):
    checks = {"vulkan.pte": "unchecked", "xnnpack.pte": "passed"}
    Step("ship", variables_of("ship", workspace.root)).finish(bundle="out", checks=checks)
    lines = headline(notes.all()).splitlines()
    assert lines[-2].startswith("  vulkan.pte: UNCHECKED") and lines[-1] == "  xnnpack.pte: passed"


def test_a_run_that_ends_after_anothers_export_does_not_put_the_old_one_back(workspace, notes):
    newer = notes.get("export")
    newer["facts"] = {name: values[:1] for name, values in newer["facts"].items()}
    argv = [*NBHELPERS, "run", "--workspace", workspace.root, "--only", "deploy", *TINY[3:]]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as run:
        wait_until(notes.failure)
        with workspace.lock("notes"):
            notes.put("export", newer)
        output = run.communicate()[0]
    assert run.returncode == 0 and tiny.ANSWER in output and "Another run changed" in output
    assert notes.facts("export") == newer["facts"] and list(notes.all()) == ["setup", "export"]
    assert (len(summary_of(workspace)["programs"]), summary_of(workspace)["runs"]) == (1, [])


def test_the_builds_needs_are_checked_before_an_export_even_without_01(workspace, tmp_path):
    (tmp_path / "empty").mkdir()
    executed = sorted(workspace.root.glob("runs/*/*.ipynb"))
    with pytest.raises(CookbookError, match="llama_main"):
        pipeline.run(workspace.root, {"runner": str(tmp_path / "empty")}, ["export", "build"])
    assert sorted(workspace.root.glob("runs/*/*.ipynb")) == executed


def damage_unnoticed(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(1000))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_pack_refuses_a_damaged_file_whose_time_stamp_was_kept(workspace, notes, tmp_path):
    damage_unnoticed(path := notes.model().weights_path)
    with pytest.raises(CookbookError, match=f"{path.name} is damaged"):
        pack.pack(workspace, tmp_path / "class.zip")
    assert not list(tmp_path.glob("*class.zip*"))


def test_the_server_refuses_a_damaged_file_whose_time_stamp_was_kept(notes):
    deployment = notes.deployments()[0]
    damage_unnoticed(deployment.program.path)
    with pytest.raises(CookbookError, match=r"model\.pte is damaged"):
        Routes(deployment)


def test_a_refused_run_with_a_pte_leaves_the_notes_as_they_were(workspace, notes):
    before, given = notes.all(), {"pte": str(notes.programs()[0].path), "repeats": "7"}
    with pytest.raises(CookbookError, match="repeats is a parameter of"):
        pipeline.run(workspace.root, given)
    assert "setup" in before and notes.all() == before


def test_a_pack_does_not_send_students_to_the_teachers_phone(workspace, notes, tmp_path):
    note = notes.get("build")
    note["parameters"] |= {"target": "SERIAL123", "ndk": "/teachers/ndk"}
    notes.put("build", note | {"facts": note["facts"] | {"target": "SERIAL123"}})
    pack.pack(workspace, tmp_path / "class.zip")
    manifest = zipfile.ZipFile(tmp_path / "class.zip").read(pack.MANIFEST)
    assert b"SERIAL123" not in manifest and b"/teachers" not in manifest
    pack.unpack(tmp_path / "class.zip", student := Workspace(tmp_path / "student"))
    assert Notes(student).deployments()[0].target.name == "host"


@pytest.mark.parametrize("other_name", ["a-000000000000", "z-000000000000"])
def test_of_a_packs_models_the_teachers_last_is_the_newest(workspace, notes, tmp_path, other_name):
    in_use = notes.model().artifact
    shutil.copytree(in_use.folder, in_use.folder.with_name(other_name))
    pack.pack(workspace, tmp_path / "class.zip")
    pack.unpack(tmp_path / "class.zip", student := Workspace(tmp_path / "student"))
    assert student.artifacts("models")[-1].place == in_use.place
