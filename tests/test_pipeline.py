"""The notebooks, run as users run them."""

import json
import re
import shutil
import signal
import subprocess
import sys
import zipfile

import nbformat
import psutil
import pytest
import tiny
from papermill import execute_notebook
from support import (
    CAPTURES,
    NBHELPERS,
    ROOT,
    TINY,
    descendant,
    is_gone,
    last_executed,
    nbhelpers,
    outputs_of,
    wait_until,
)

from nbhelpers import profile
from nbhelpers._core.errors import CookbookError
from nbhelpers.cli import pack, pipeline
from nbhelpers.cli.this_python import ThisPython
from nbhelpers.notes import TITLES, Notes
from nbhelpers.run.metrics import METRICS
from nbhelpers.workspace import Workspace


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def papermill(step, output, *arguments):
    argv = [sys.executable, "-m", "papermill", pipeline.notebook_path(step), output, *arguments]
    return subprocess.run(argv, capture_output=True, text=True)


def test_the_main_job_answers_and_leaves_its_summary(finished):
    summary = summary_of(finished)
    assert (summary["format"], summary["status"], summary["model"]) == (1, "ok", "tiny")
    assert [(p["backend"], p["recipe"]) for p in summary["programs"]] == [
        ("vulkan", "calibrated"),
        ("xnnpack", "calibrated"),
    ]
    assert all((finished / p["path"]).stat().st_size == p["bytes"] for p in summary["programs"])
    runs = {run["name"]: run for run in summary["runs"]}
    assert runs["chat"]["text"] == runs["long prompt"]["text"] == tiny.ANSWER
    assert runs["long prompt"]["metrics"]["prompt_tokens"] > tiny.WIDTH
    assert list(runs["chat"]["metrics"]) == list(METRICS)
    traced = summary["profile"]
    assert (traced["backend"], traced["target"]) == ("xnnpack", "host")
    assert traced["prefill_ms"] > traced["decode_ms_per_token"] > 0
    assert (finished / traced["path"]).stat().st_size > 0


def test_the_lessons_use_upstreams_own_calls_and_their_loop_gets_the_answer(finished):
    exported, deployed = (last_executed(finished, name) for name in ("02_export", "04_deploy"))
    assert "of 1 Vulkan partition" in outputs_of(exported)
    cells = nbformat.read(deployed, 4).cells
    loop = next(cell for cell in cells if "answer.append(" in cell.source)
    assert loop.outputs[-1].text.strip() == f"{tiny.ANSWER}<|end|>"


def test_an_etrecord_names_the_modules_of_each_partition(finished):
    shown = outputs_of(last_executed(finished, "05_profile"))
    assert all(f">{modules}<" in shown for modules in ("up, gate", "norm", "down"))


def test_the_report_stands_alone_and_no_notebook_shows_a_warning(finished, complete):
    page = (finished / "report.html").read_text()
    assert tiny.ANSWER in page and page.count("data:image/png") == 3
    assert not re.search(r'(src|href)="(?!data:)', page)
    for notebook in complete.glob("runs/*/*.ipynb"):
        outputs = [o for cell in nbformat.read(notebook, 4).cells for o in cell.get("outputs", [])]
        assert [o.text for o in outputs if o.get("name") == "stderr"] == [], notebook.name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "promt", "Hi"], "Did you mean 'prompt'"),
        (["--recipe", "leen"], "Did you mean 'lean'"),
        (["--only", "exprot"], "Did you mean 'export'"),
        (["--only", "deploy", "--recipe", "lean"], "02_export, which is not in this run"),
    ],
)
def test_a_mistake_is_refused_before_any_notebook_starts(tmp_path, arguments, message):
    assert message in nbhelpers("run", "--workspace", tmp_path, *arguments, expect=1).stderr
    assert not (tmp_path / "runs").exists()


def test_a_notebook_that_is_run_too_early_names_the_one_before(tmp_path):
    result = nbhelpers("run", "--workspace", tmp_path, "--only", "build", expect=1)
    assert (
        "Run 01_setup, then 02_export first" in result.stderr and "03_build.ipynb" in result.stderr
    )
    assert summary_of(tmp_path)["status"] == "failed"


def test_plain_papermill_gets_the_same_checks_and_the_same_work(workspace, tmp_path):
    where = ["-r", "workspace", str(workspace.root)]
    misspelt = papermill("build", tmp_path / "a.ipynb", *where, "-p", "host_vulcan", "1")
    assert misspelt.returncode and "Did you mean 'host_vulkan'" in misspelt.stderr
    assert (
        papermill("build", tmp_path / "b.ipynb", *where, "-p", "host_vulkan", "false").returncode
        == 0
    )
    assert "will run on xnnpack" in outputs_of(tmp_path / "b.ipynb")


def test_a_dump_of_your_own_needs_no_earlier_step(tmp_path):
    dumps = ["-p", "etdump", CAPTURES / "etdump_4tok.etdump.xz"]
    dumps += ["-p", "other_etdump", profile.RECORDINGS["calibrated"]]
    nbhelpers("run", "--workspace", tmp_path, "--only", "profile", *dumps)
    traced = summary_of(tmp_path)["profile"]
    assert (traced["backend"], round(traced["decode_ms_per_token"])) == ("vulkan", 447)
    assert "the dump etdump_4tok" in traced["target"] and round(traced["prefill_ms"]) == 504
    shown = outputs_of(last_executed(tmp_path, "05_profile"))
    assert all(words in shown for words in ("30 blocks", "(not a phone)", "group_size"))
    for weights in (576 * (2 * 576 + 2 * 192), 3 * 576 * 1536):  # each role has its own layers
        assert f">{30 * weights * (1 / 2 + 4 / 64) / 1e6:.2f}<" in shown
    (timeline,) = tmp_path.glob("runs/*/timeline.json")
    slices = [e for e in json.loads(timeline.read_text())["traceEvents"] if e["ph"] == "X"]
    assert sum(e["cat"] == "GPU shaders" for e in slices) == traced["shader_dispatches"]


def test_a_pte_of_your_own_needs_no_model_and_its_prompt_stays_text(finished, tiny_model, tmp_path):
    pte, prompt = Notes(Workspace(finished)).programs()[1].path, "<script>alert(1)</script> $x$"
    (tmp_path / "p.yaml").write_text(
        f"pte: {pte}\ntokenizer: {tiny_model}/tokenizer.json\nprompt: {prompt}\ncpu_threads: 1"
    )
    nbhelpers(
        "run", "--workspace", tmp_path, "--only", "export,build,deploy", "-f", tmp_path / "p.yaml"
    )
    assert [program["recipe"] for program in summary_of(tmp_path)["programs"]] == ["imported"]
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_export_leaves_no_process_and_nothing_to_trust(workspace, how):
    before = {artifact.folder for artifact in workspace.artifacts("programs")}
    argv = [
        *NBHELPERS,
        "run",
        "--workspace",
        workspace.root,
        "--only",
        "export",
        "-p",
        "context_length",
        "99",
    ]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as run:
        wait_until(lambda: descendant(run.pid, "Exporting-for"))
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(how)
        assert run.wait(30) != 0 and "Traceback" not in run.stderr.read()
    wait_until(lambda: all(map(is_gone, children)), 15)
    assert {artifact.folder for artifact in workspace.artifacts("programs")} == before


def test_two_runs_at_once_leave_one_consistent_workspace(complete, tmp_path):
    folder = shutil.copytree(complete, tmp_path / "shared")
    common = [
        *NBHELPERS,
        "run",
        "--workspace",
        folder,
        "--only",
        "export,build",
        "-p",
        "backends",
        "xnnpack",
        *TINY[:3],
    ]
    runs = [subprocess.Popen([*common, "--recipe", recipe]) for recipe in ("lean", "tutorial")]
    assert [run.wait() for run in runs] == [0, 0]
    notes, summary = Notes(Workspace(folder)), summary_of(folder)
    assert [p.recipe for p in notes.programs()] == [p["recipe"] for p in summary["programs"]]
    assert list(notes.all()) == ["setup", "export", "build"] and summary["runs"] == []


def test_a_headless_run_says_in_the_terminal_what_its_notebook_waits_for(workspace):
    argv = [*NBHELPERS, "run", "--workspace", workspace.root, "--only", "export"]
    (weights,) = workspace.artifacts("weights")
    with workspace.lock(weights.place.replace("/", "-")):
        run = subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)
        said = [run.stdout.readline() for _ in range(2)]
        run.terminate()
        run.communicate()
    assert said[1].startswith("  Waiting for another run to finish with weights-")


def test_quality_ranks_the_recipes(complete):
    recipes = summary_of(complete)["quality"]
    assert recipes["calibrated"]["kl"] < recipes["lean"]["kl"]
    assert recipes["lean"]["megabytes"] < recipes["tutorial"]["megabytes"]


def test_the_solutions_run(complete, tmp_path):
    folder = shutil.copytree(complete, tmp_path / "w")
    argv = [
        sys.executable,
        "-m",
        "papermill",
        ROOT / "notebooks/solutions.ipynb",
        tmp_path / "out.ipynb",
    ]
    subprocess.run([*argv, "-r", "workspace", folder], check=True, capture_output=True)
    assert re.search(r"\d+ turns of \d+ tokens", outputs_of(tmp_path / "out.ipynb"))  # the last one


@pytest.fixture(scope="module")
def packed(complete, tmp_path_factory):
    path = tmp_path_factory.mktemp("pack") / "class.zip"
    nbhelpers("pack", path, "--workspace", complete)
    return path


def test_a_student_installs_a_wheel_unpacks_and_runs_with_no_network_and_no_export(
    packed, tmp_path
):
    quiet = {"check": True, "capture_output": True}
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], **quiet
    )
    install = [
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        tmp_path / "site",
        *tmp_path.glob("*.whl"),
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], **quiet)
    (home := tmp_path / "élève").mkdir()
    student = {
        "cwd": home,
        "env": {
            **psutil.Process().environ(),
            "PYTHONPATH": str(tmp_path / "site"),
            "OMP_NUM_THREADS": "1",
        },
    }
    where = subprocess.check_output(
        [sys.executable, "-c", "import nbhelpers; print(nbhelpers.__file__)"], **student
    )
    assert str(tmp_path / "site") in where.decode()

    nbhelpers("unpack", packed, **student)
    nbhelpers("run", "--model", "tiny", *TINY, **student)
    assert tiny.ANSWER in (home / "workspace/report.html").read_text()
    brief = ["-p", "repeats", "1", "-p", "prompt_lengths", "16", "-p", "concurrency", "1"]
    nbhelpers("run", "--only", "quality,compare,serve", *brief, *TINY[3:], **student)
    assert [
        log.name
        for log in home.glob("workspace/logs/*")
        if re.search("Export|Calibrat|Round", log.name)
    ] == []
    assert all(last_executed(home / "workspace", TITLES[step]) for step in pipeline.MAIN_JOB)

    nbhelpers("init", "course", **student)
    assert (
        len(list(home.glob("course/0*.ipynb"))) == 9
        and (home / "course/docs/models.md").exists()
        and (home / "course/diagrams/flow.svg").exists()
    )
    (home / "course/01_setup.ipynb").write_text("my work")
    assert "may hold your work" in nbhelpers("init", "course", expect=1, **student).stderr
    assert (home / "course/01_setup.ipynb").read_text() == "my work"


def test_a_damaged_pack_is_refused_naming_the_file(packed, tmp_path):
    content, space = bytearray(packed.read_bytes()), Workspace(tmp_path / "w")
    with zipfile.ZipFile(packed) as archive:
        victim = next(entry for entry in archive.infolist() if entry.filename.endswith(".pte"))
    content[victim.header_offset + 1000] ^= 1
    (tmp_path / "flipped.zip").write_bytes(content)
    (tmp_path / "cut.zip").write_bytes(content[:-500])
    with pytest.raises(CookbookError, match=f"{victim.filename} is damaged"):
        pack.unpack(tmp_path / "flipped.zip", space)
    with pytest.raises(CookbookError, match="cut short"):
        pack.unpack(tmp_path / "cut.zip", space)
    assert [path.name for path in space.root.iterdir()] == [".locks"]


def test_a_pack_cannot_write_outside_the_workspace(tmp_path):
    name = "models/../../escaped"
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr(pack.MANIFEST, json.dumps({"format": 1, "files": {name: {"bytes": 1}}}))
        archive.writestr(name, "x")
    with pytest.raises(CookbookError, match="no part of a workspace"):
        pack.unpack(tmp_path / "bad.zip", Workspace(tmp_path / "w"))


def test_notebooks_that_share_a_kernel_share_no_variables_and_it_ends_with_them():
    source = "import os; print(os.getpid(), 'left' in globals()); left = 1"
    notebook = nbformat.read(pipeline.notebook_path("build"), 4)
    notebook.cells = [nbformat.v4.new_code_cell(source)]
    with ThisPython() as kernel:
        ran = [execute_notebook(notebook, None, km=kernel) for _ in range(2)]
    first, second = (each.cells[0].outputs[0].text.split() for each in ran)
    assert first == second and first[1] == "False"
    assert not psutil.pid_exists(int(first[0]))
