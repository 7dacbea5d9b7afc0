"""The whole suite runs in a network namespace that has only loopback, where Linux allows one.

That is what makes a real adbd safe to start, and it proves that nothing needs the network.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
from android.sandbox import AdbServer, SandboxedPhone, build_runner
from huggingface_hub import try_to_load_from_cache
from hypothesis import settings
from support import ISOLATED, REAL_MODEL, TINY, nbhelpers

from nbhelpers._core.errors import CookbookError
from nbhelpers._core.locks import locked
from nbhelpers.model import source
from nbhelpers.notes import STEPS, Notes
from nbhelpers.quality import EXAMPLE_SCHEMA
from nbhelpers.workspace import Workspace

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
UNSHARE = [
    "unshare",
    "--user",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the runs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if ISOLATED in os.environ or not shutil.which("unshare"):
        return
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        return
    if not try_to_load_from_cache(REAL_MODEL, "model.safetensors"):
        with suppress(CookbookError):  # one test needs real weights: the last chance to fetch them
            source.find(REAL_MODEL, weights=True)
    config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
    argv = [*UNSHARE, sys.executable, "-m", "pytest", *config.invocation_params.args]
    os.execvpe("unshare", argv, {**os.environ, ISOLATED: "1"})


@pytest.fixture(scope="session", autouse=True)
def own_machine_locks():
    """Keep each test process's locks apart from the other's, and from the user's own runs."""
    with (
        tempfile.TemporaryDirectory(prefix="nbh-") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        patch.setenv("NBHELPERS_TEMPLATES", f"{folder}/templates")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.delenv("NBHELPERS_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Build a folder once for all test processes."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    base = Path(os.environ.get("NBHELPERS_TEST_CACHE", base))

    def make(name, build):
        folder, done = base / name, base / f"{name}.done"
        with locked(base / f"{name}.lock", name):
            if not done.exists():
                build(folder)
                done.touch()
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_model(made_once):
    return made_once("tiny", tiny.train)


@pytest.fixture(scope="session")
def tiny_qwen3(made_once):
    return made_once("tiny-qwen3", tiny.train_briefly)


@pytest.fixture(scope="session")
def tiny_adapter(made_once, tiny_model):
    return made_once("tiny-adapter", lambda folder: tiny.train_adapter(folder, tiny_model))


@pytest.fixture(scope="session")
def finished(made_once, tiny_model):
    """A workspace after the main job, at a path that trips upstream's exporter. Read-only."""

    def run(folder):
        nbhelpers("run", "--lessons", "--model", tiny_model, "--workspace", folder, *TINY)

    return made_once("wörk space 8da4w int8", run)


@pytest.fixture(scope="session")
def complete(made_once, finished):
    """That workspace after 06 and 07 as well, so with every recipe. Read-only."""

    def run(folder):
        shutil.copytree(finished, folder, dirs_exist_ok=True)
        small = ["-p", "repeats", "2", "-p", "prompt_lengths", "16", "-p", "generation_length", "8"]
        nbhelpers("run", "--only", "quality,compare", "--workspace", folder, *small, *TINY[3:])

    return made_once("complete", run)


@pytest.fixture(scope="session")
def cafe(made_once, tiny_model):
    """A folder in which an adapter, its chats and a schema went from 01 to 09. Read-only."""

    def run(folder):
        adapter = made_once("order-adapter", lambda to: tiny.train_order_adapter(to, tiny_model))
        records = [
            {"system": tiny.ORDER_PROMPT, "instruction": order, "output": reference}
            for order, reference in tiny.ORDERS.items()
        ]
        folder.mkdir(exist_ok=True)
        (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
        feature = ["-p", "text_file", folder / "chats.jsonl", "-p", "json_schema", EXAMPLE_SCHEMA]
        options = ["--model", adapter, "--recipe", "lean", *feature, *tiny.QUICK_MEASUREMENT]
        nbhelpers("run", "--only", ",".join(STEPS), *options, *TINY, cwd=folder)

    return made_once("cafe", run)


@pytest.fixture
def workspace(finished, tmp_path):
    """A copy of the finished workspace, to change."""
    return Workspace(shutil.copytree(finished, tmp_path / "moved"))


@pytest.fixture
def notes(workspace):
    return Notes(workspace)


@pytest.fixture(scope="session")
def android_runners(made_once):
    def build(folder):
        for name in ("plain", "tracing"):
            build_runner(folder / name / "llama_main", tracing=name == "tracing")

    return made_once("android-runners", build)


@pytest.fixture(scope="session")
def real_runners():
    """A folder with a plain and a tracing `llama_main` for this computer. CI builds none."""
    return os.environ.get("NBHELPERS_TEST_RUNNER") or pytest.skip("needs NBHELPERS_TEST_RUNNER")


@pytest.fixture
def adb_server(tmp_path, monkeypatch):
    with AdbServer(tmp_path) as server:
        monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(server.port))
        yield server


@pytest.fixture
def phone(adb_server, tmp_path):
    with SandboxedPhone(adb_server, tmp_path / "phone") as sandbox:
        yield sandbox
