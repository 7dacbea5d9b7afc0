import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from support import descendant, is_gone, wait_until

from nbhelpers._core import advance, console, process, read_text, showing_progress
from nbhelpers._core.errors import CookbookError
from nbhelpers.workspace import Workspace


def writes(text):
    def build(folder):
        (folder / "file").write_text(text)
        return {"said": text}

    return build


def test_an_artifact_is_reused_exactly_while_its_inputs_hold_even_after_a_move(tmp_path):
    assert not Workspace(tmp_path / "a").make("things", "x", {"n": 1}, writes("one")).reused
    moved = Workspace(shutil.move(tmp_path / "a", tmp_path / "b é"))
    assert moved.make("things", "x", {"n": 1}, writes("two")).facts == {"said": "one"}
    assert moved.make("things", "x", {"n": 2}, writes("two")).facts == {"said": "two"}


@pytest.mark.parametrize("damage", ["on", "eno"], ids=["cut short", "same size"])
def test_a_changed_file_is_made_again(tmp_path, damage):
    workspace = Workspace(tmp_path)
    artifact = workspace.make("things", "x", {}, writes("one"))
    time.sleep(0.02)
    (artifact.folder / "file").write_text(damage)
    with pytest.raises(CookbookError, match="damaged"):
        workspace.open(workspace.relative(artifact.folder))
    assert (workspace.make("things", "x", {}, writes("one")).folder / "file").read_text() == "one"


def test_a_killed_build_leaves_nothing_that_is_trusted(tmp_path):
    script = (
        "import os, sys; from nbhelpers.workspace import Workspace\n"
        "def build(folder): (folder / 'half').write_text('x'); os.kill(os.getpid(), 9)\n"
        "Workspace(sys.argv[1]).make('things', 'x', {}, build)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    assert Workspace(tmp_path).artifacts("things") == []
    made = Workspace(tmp_path).make("things", "x", {}, writes("whole"))
    assert list(made.record["files"]) == ["file"]


def test_racing_makers_build_once(tmp_path):
    def slow(folder):
        time.sleep(0.2)

    with ThreadPoolExecutor(4) as pool:
        made = pool.map(lambda _: Workspace(tmp_path).make("things", "x", {}, slow), range(4))
    assert sorted(artifact.reused for artifact in made) == [False, True, True, True]


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    record = Workspace(tmp_path).make("things", "x", {}, writes("one")).folder / "record.json"
    record.write_text(json.dumps({"format": 2}))
    with pytest.raises(CookbookError, match="Upgrade"):
        Workspace(tmp_path).make("things", "x", {}, writes("two"))
    assert record.with_name("file").read_text() == "one"


def test_a_command_keeps_its_streams_apart_and_logs_both(tmp_path, capsys):
    result = process.run(
        ["sh", "-c", "echo out; echo err >&2; exit 3"], log=tmp_path / "log", show=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (3, "out\n", "err\n")
    assert sorted((tmp_path / "log").read_text().split()) == ["err", "out"]
    assert capsys.readouterr().out == "$ sh -c 'echo out; echo err >&2; exit 3'\n"


def test_a_timeout_ends_grandchildren_that_ignore_sigterm():
    seen = []
    with pytest.raises(CookbookError, match="stopped after"):
        process.run(
            ["sh", "-c", "(trap '' TERM; exec sleep 99) & echo $!; wait"],
            timeout=0.5,
            on_stdout=lambda chunk: seen.append(psutil.Process(int(chunk))),
        )
    wait_until(lambda: is_gone(seen[0]), 10)


def test_children_end_when_we_are_killed():
    script = "from nbhelpers._core import process; process.run(['sh', '-c', 'sleep 98 & wait'])"
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        sleeper = wait_until(lambda: descendant(parent.pid, "sleep 98"))
        wait_until(lambda: descendant(parent.pid, "read -r"))
        parent.send_signal(signal.SIGKILL)
    wait_until(lambda: is_gone(sleeper), 10)


@pytest.mark.parametrize(
    "body",
    ["import torch; torch.empty(2**60, dtype=torch.int8)", "import os; os.kill(os.getpid(), 9)"],
    ids=["allocation fails", "the kernel kills it"],
)
def test_a_worker_that_runs_out_of_memory_says_so(tmp_path, body):
    with pytest.raises(CookbookError, match=r"(?s)out of memory.*Log: .*\.log"):
        Workspace(tmp_path).in_worker("Export", partial(exec, body, {}))


def test_a_bar_follows_a_count_that_starts_again(capsys):
    steps = "echo '[9/9] inner'; sleep 0.8; echo '[1/4] outer'; sleep 0.8"
    process.follow("Compiling", ["sh", "-c", steps])
    assert re.search(r"25%.*outer", capsys.readouterr().err)


def test_advance_moves_a_bar_in_this_process_or_from_a_worker_and_is_otherwise_silent(
    tmp_path, capsys
):
    def work():
        time.sleep(0.6)  # a bar is drawn at most twice a second
        advance(0.25, "rounding")

    advance(0.25, "rounding")
    assert capsys.readouterr() == ("", "")
    with showing_progress("Quantizing"):
        work()
    assert re.search(r"(?s)Quantizing +25%.*rounding.*100%.*done", capsys.readouterr().err)
    Workspace(tmp_path).in_worker("Exporting", partial(advance, 0.25, "rounding"))
    assert "[25/100] rounding" in next(tmp_path.glob("logs/*.log")).read_text()


def test_only_whole_leading_folders_are_shortened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert console.shorten(f"--a={tmp_path}/x /other{tmp_path}/y") == f"--a=x /other{tmp_path}/y"
    assert console.shorten(os.path.expanduser("~/z")) == "~/z"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_worker_leaves_none_of_its_input_behind(tmp_path, how):
    script = (
        "import sys, time; from nbhelpers.workspace import Workspace\n"
        "chats = 'My PIN is ' + str(1233 + 1)\n"
        "Workspace(sys.argv[1]).in_worker('Calibrating', lambda: chats and time.sleep(97))"
    )
    argv, env = [sys.executable, "-c", script, tmp_path], {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(argv, env=env, stderr=subprocess.DEVNULL) as parent:
        worker = wait_until(lambda: descendant(parent.pid, "_core.worker"))
        wait_until(lambda: descendant(parent.pid, "read -r"))
        parent.send_signal(how)
    wait_until(lambda: is_gone(worker), 10)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and not [path.name for path in files if b"PIN is 1234" in path.read_bytes()]


@pytest.mark.parametrize("size", [1000, 1001])
def test_a_size_limit_holds_for_a_pipe_too(tmp_path, size):
    os.mkfifo(pipe := tmp_path / "pipe")
    content = b"\xef\xbb\xbfa\r\nb\r".ljust(size)
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    if size == 1000:
        assert read_text(pipe, limit_bytes=1000).rstrip(" ") == "a\nb\n"
    else:
        with pytest.raises(CookbookError, match="the limit"):
            read_text(pipe, limit_bytes=1000)


@pytest.mark.parametrize("use", ["import nbhelpers", "from nbhelpers.cli import main"])
def test_on_windows_the_package_says_to_use_wsl(use):
    as_windows = "sys.platform = 'win32'; sys.modules['fcntl'] = sys.modules['resource'] = None"
    argv = [sys.executable, "-c", f"import sys; {as_windows}; {use}"]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 1 and "WSL" in result.stderr and "Traceback" not in result.stderr


def test_a_large_file_that_changes_just_after_it_was_made_is_found_damaged(tmp_path):
    def build(folder):
        (folder / "large").write_bytes(bytes(51_000_000))

    artifact = Workspace(tmp_path).make("things", "large", {}, build)
    artifact.verify()
    with (artifact.folder / "large").open("r+b") as file:
        file.write(b"x")
    assert artifact.damaged_files() == ["large"]
