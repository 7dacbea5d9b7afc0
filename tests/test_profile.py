"""Notebook 05's advice and labels. Reading dumps is in test_captures.py."""

import re
from copy import copy
from dataclasses import replace

import pytest

from nbhelpers import export, profile
from nbhelpers.notes import Notes
from nbhelpers.profile import advice
from nbhelpers.profile.dump import Dump
from nbhelpers.target import public_name
from nbhelpers.workspace import Workspace


def test_the_advice_for_a_gpu_names_only_group_sizes_that_vulkan_takes(finished):
    shape = replace(
        Notes(Workspace(finished)).model().shape, dim=2048, hidden_dim=8192, head_dim=64
    )
    leads = " ".join(advice.ON_A_GPU.values())
    sizes = re.findall(r"group_size(?: = (\d+))?", leads)
    assert sizes and all(sizes)
    for size in map(int, sizes):
        assert export.plan(shape, "lean", ["vulkan"], group_size=size).group_size <= 128


def test_a_captured_dumps_title_holds_no_serial(tmp_path):
    dump = Dump(tmp_path, {"backend": "vulkan", "target": "R5CX10ABCDE", "runner": "llama_main"})
    assert dump.label == f"vulkan · {public_name('R5CX10ABCDE')}"


def test_a_trace_is_reused_only_if_asked_only_for_the_same_run_and_says_so(notes, monkeypatch):
    deployment = replace(notes.deployments(tracing=True)[0], cpu_threads=1)
    first = profile.capture(deployment, "Hello", 2, reuse=True)
    stored = profile.capture(deployment, "Hello", 2, reuse=True)
    assert (first.reused, stored.reused, stored.path) == (False, True, first.path)
    assert stored.label == f"{first.label} · stored trace of {first.captured_at}"
    newer = profile.capture(deployment, "Hello", 2)
    assert not newer.reused and newer.path != first.path
    assert profile.capture(deployment, "Hello", 2, reuse=True).path == newer.path

    def ran(*_, **__):
        raise RuntimeError("it ran")

    monkeypatch.setattr(type(deployment), "generate", ran)
    other_computer = copy(deployment.target)
    other_computer.describe = lambda: deployment.target.describe() | {"chip": "another"}
    other_file = copy(deployment.program)
    other_file.sha256 = "0" * 64
    for other in (
        (deployment, "Hello!", 2),
        (deployment, "Hello", 3),
        (replace(deployment, cpu_threads=2), "Hello", 2),
        (replace(deployment, target=other_computer), "Hello", 2),
        (replace(deployment, program=other_file), "Hello", 2),
    ):
        with pytest.raises(RuntimeError, match="it ran"):
            profile.capture(*other, reuse=True)
