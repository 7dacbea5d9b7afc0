"""A second fine-tune fills the first one's template, and gets the bytes that tracing gives."""

import sys
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file

from nbhelpers import export
from nbhelpers._core import worker
from nbhelpers.export import constants, lowering
from nbhelpers.export.writing import write_program
from nbhelpers.model import Shape, prepare
from nbhelpers.model.answer_mask import MaskTable
from nbhelpers.quantize import calibration
from nbhelpers.quantize.nearest import round_each
from nbhelpers.workspace import Workspace

SIZES = {"context_length": 128, "prefill_chunk": 40, "group_size": 32}
PLAIN = Shape(64, 1, 4, 2, 16, 128, 384, 1e-5, 1e4, tied=True)
EVERY_SWITCH = replace(PLAIN, n_layers=2, vocab_size=387, qkv_bias=True, qk_norm=True)
LEAN = export.plan(PLAIN, "lean", **SIZES, prompt_cache=False)
METADATA = {"get_eos_ids": [1]}
FIRST_GAIN, SECOND_GAIN = "layers.0.attention_norm.weight", "layers.0.ffn_norm.weight"


class TracedError(Exception):
    """Raised in the place of tracing, by an export that did not use a template."""


def no_tracing():
    return mock.patch.object(lowering, "trace", side_effect=TracedError)


@cache
def fine_tune(shape, settings, seed):
    torch.manual_seed(seed)
    sizes = shape.tensor_shapes.items()
    floats = {n: torch.randn(s) / 10 if len(s) == 2 else torch.rand(s) + 0.5 for n, s in sizes}
    floats["output.weight"] = floats["tok_embeddings.weight"]
    if settings.rounding == "nearest":
        return round_each(floats, settings.bits, settings.group_size, settings.embedding_group_size)
    with mock.patch.object(calibration, "ONE_TABLE_NATS", 100):  # random weights cannot tell
        return calibration.calibrate(shape, floats, torch.randint(384, (16, 64)), 32, 32)


def saved(weights, folder):
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "weights")
    return folder / "weights"


def random_mask(shape, seed):
    draw = np.random.default_rng(seed)
    classes = draw.integers(5, size=shape.vocab_size, dtype=np.int32)
    return MaskTable(classes, draw.integers(7, size=(7, 5), dtype=np.int16))


CASES = [
    ("vulkan", EVERY_SWITCH, "calibrated", {}),
    ("xnnpack", EVERY_SWITCH, "calibrated", {}),
    ("vulkan", PLAIN, "calibrated", {"fp16": True, "json_schema": {"type": "boolean"}}),
    ("xnnpack", PLAIN, "lean", {"kv_cache": "int8", "json_schema": {"type": "boolean"}}),
    ("vulkan", PLAIN, "lean", {"quantization": "4w", "prompt_cache": False}),
    ("xnnpack", PLAIN, "tutorial", {"quantization": "8da8w", "group_size": 0}),
]


@pytest.mark.parametrize(
    ("backend", "shape", "recipe", "chosen"), CASES, ids=[f"{c[0]}-{c[2]}-{c[3]}" for c in CASES]
)
def test_a_filled_template_is_the_traced_file(tmp_path, backend, shape, recipe, chosen):
    options = export.plan(shape, recipe, [backend], **SIZES | chosen)
    if options.is_calibrated:
        options = replace(options, upgrades=["layers.0.attention.wv", "layers.0.feed_forward.w2"])

    def write(writer, seed, name, *templates):
        weights = saved(fine_tune(shape, options.weight_settings, seed), tmp_path)
        mask = random_mask(shape, seed) if options.json_schema else None
        path = tmp_path / name
        contents = writer(shape, options, backend, weights, METADATA, path, mask, *templates)
        return path.read_bytes(), contents

    first = write(write_program, 1, "first.pte", tmp_path)
    with no_tracing():
        filled = write(write_program, 2, "filled.pte", tmp_path)
    assert filled != first
    assert filled == write(lowering.write_pte, 2, "traced.pte")


def write_lean(folder, templates, weights=None, **changes):
    given = {"shape": PLAIN, "options": LEAN, "backend": "xnnpack", "token_metadata": METADATA}
    path = saved(fine_tune(PLAIN, LEAN.weight_settings, 1) | (weights or {}), folder)
    write_program(**given | changes, weights_path=path, path=folder / "pte", templates=templates)
    return (folder / "pte").read_bytes()


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    write_lean(folder, folder / "templates")
    (path,) = (folder / "templates").iterdir()
    with no_tracing():  # so a miss in a test is for the one thing that the test changes
        write_lean(folder, path.parent, {FIRST_GAIN: torch.rand(64)})
    return path


@pytest.mark.parametrize(
    "change",
    [
        {"backend": "vulkan"},
        {"shape": replace(PLAIN, norm_eps=1e-6)},
        {"options": replace(LEAN, prefill_chunk=32)},
        {"options": replace(LEAN, prompt_cache=True)},
        {"token_metadata": {"get_eos_ids": [2]}},
        {"weights": {FIRST_GAIN: torch.zeros(64)}},
        {"weights": {FIRST_GAIN: torch.ones(64), SECOND_GAIN: torch.ones(64)}},
        {"weights": fine_tune(PLAIN, LEAN.weight_settings._replace(bits=8, group_size=0), 1)},
    ],
    ids=["backend", "shape", "chunk", "cache", "metadata", "zeros", "equal gains", "8 bits"],
)
def test_whatever_else_changes_the_file_is_traced_again(tmp_path, template, change):
    with no_tracing(), pytest.raises(TracedError):
        write_lean(tmp_path, template.parent, **change)


def test_other_code_or_tools_trace_again(tmp_path, template):
    for name, other in {"SOURCES": ["export/*.py"], "version": lambda _: "0"}.items():
        changed = mock.patch(f"nbhelpers.export.writing.{name}", other)
        with changed, no_tracing(), pytest.raises(TracedError):
            write_lean(tmp_path, template.parent)


def test_constants_that_were_stored_as_one_and_now_differ_are_traced_again(tmp_path):
    write_lean(tmp_path, tmp_path, {FIRST_GAIN: torch.ones(64), SECOND_GAIN: torch.ones(64)})
    with no_tracing():
        gain = torch.rand(64)
        write_lean(tmp_path, tmp_path, {FIRST_GAIN: gain, SECOND_GAIN: gain})
        with pytest.raises(TracedError):
            write_lean(tmp_path, tmp_path)


def test_a_damaged_template_is_made_anew(tmp_path, template):
    whole, copy = template.read_bytes(), tmp_path / template.name
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for damaged in (b"", whole[:-100], flipped):
        copy.write_bytes(damaged)
        with no_tracing(), pytest.raises(TracedError):
            write_lean(tmp_path, tmp_path)
    traced = write_lean(tmp_path, tmp_path)
    with no_tracing():
        assert write_lean(tmp_path, tmp_path) == traced


def test_a_file_with_weights_in_an_unknown_form_gives_no_template(tmp_path):
    with mock.patch.object(constants, "_as_xnnpack_stores", lambda tensor, *_: tensor):
        assert write_lean(tmp_path, tmp_path / "templates")
    assert not (tmp_path / "templates").exists()


def test_a_users_cache_that_cannot_be_written_does_not_stop_an_export(
    tmp_path, monkeypatch, capsys
):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("NBHELPERS_TEMPLATES", str(tmp_path / "a file"))
    assert write_lean(tmp_path, templates=None)
    assert "No template was kept" in capsys.readouterr().out


@pytest.mark.parametrize("backend", ["vulkan", "xnnpack"])
def test_a_new_process_fills_a_template_without_importing_the_compiler(tmp_path, backend):
    traced = write_lean(tmp_path, tmp_path, backend=backend)
    given = (PLAIN, LEAN, backend, tmp_path / "weights", METADATA, tmp_path / "filled", None)

    def job():
        from nbhelpers.export.writing import write_program

        write_program(*given, templates=tmp_path)
        return {"compiles": "executorch.exir" in sys.modules}

    assert not worker.call("Filling", job, tmp_path / "log")["compiles"]
    assert (tmp_path / "filled").read_bytes() == traced


def test_a_workspace_traces_only_the_first_of_two_fine_tunes(tmp_path):
    workspace, programs, stamps = Workspace(tmp_path / "workspace"), [], []
    for seed in (1, 2):
        folder = tmp_path / f"model-{seed}"
        theirs = tiny.save_untrained(folder, "llama", num_hidden_layers=1)
        theirs.model.embed_tokens.weight.data *= seed
        theirs.save_pretrained(folder)
        model = prepare(workspace, str(folder))
        options = export.plan(model.shape, "lean", **SIZES)
        weights = export.quantize(workspace, model, options)
        programs += export.lower(workspace, model, weights, options, ["xnnpack"])
        stamps.append([path.stat().st_mtime_ns for path in workspace.root.glob("templates/*")])
    assert len(stamps[0]) == 1
    assert stamps[0] == stamps[1]  # tracing would have written one
    assert programs[0].path.read_bytes() != programs[1].path.read_bytes()


def test_with_fp16_a_chance_tie_between_two_norms_still_fills_the_template(tmp_path):
    options = export.plan(PLAIN, "calibrated", **SIZES, fp16=True, prompt_cache=False)
    weights = fine_tune(PLAIN, options.weight_settings, 1)
    tied = weights | {SECOND_GAIN: weights[FIRST_GAIN].flip(0)}  # with the same largest gain

    def write(stored):
        path = saved(stored, tmp_path)
        write_program(PLAIN, options, "vulkan", path, METADATA, tmp_path / "pte", None, tmp_path)

    write(weights)
    with no_tracing():
        write(tied)
