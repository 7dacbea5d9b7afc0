"""Each back end's graph against something that shares no code with it, on random weights.

Vulkan files run in PyTorch through upstream's reference operators; XNNPACK files, on the runtime.
"""

from collections import Counter
from dataclasses import replace

import pytest
import tiny
import torch
from safetensors.torch import save_file
from vulkan_reference import VulkanProgram

from nbhelpers import export
from nbhelpers._core.upstream import use_threads
from nbhelpers.backends import BACKENDS
from nbhelpers.export.lowering import write_pte
from nbhelpers.model import Shape, prepare
from nbhelpers.quantize import calibration
from nbhelpers.quantize.integers import Quantized, Rounded
from nbhelpers.quantize.nearest import round_each
from nbhelpers.run.logits import Engine
from nbhelpers.workspace import Workspace

TOKENS = torch.randint(384, (100,), generator=torch.Generator().manual_seed(0))
SIZES = {"context_length": 128, "prefill_chunk": 40, "group_size": 32}
PLAIN = Shape(64, 2, 4, 2, 16, 128, 384, 1e-5, 1e4, tied=True)
EVERY_SWITCH = replace(PLAIN, vocab_size=387, qkv_bias=True, qk_norm=True, no_rope_interval=2)
STEP = 2**-5


def exported(shape, stored, options, backend, folder):
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, folder / "weights")
    write_pte(shape, options, backend, folder / "weights", {"get_eos_ids": [1]}, folder / "pte")
    use_threads(1)
    return VulkanProgram(folder / "pte") if backend == "vulkan" else Engine(str(folder / "pte"))


def error(program, expected):
    """Relative, after prompts that end in a full chunk, part of one, and a chunk of one token."""
    worst = 0
    for length in (40, 57, 81):
        steps = program.follow(TOKENS[:length].tolist(), TOKENS[length : length + 6].tolist())
        found, wanted = torch.stack([step.clone() for step in steps]), expected[length - 1 :][:6]
        worst = max(worst, (found - wanted).norm() / wanted.norm())
    return worst


def random_weights(shape):
    torch.manual_seed(0)
    sizes = shape.tensor_shapes.items()
    weights = {n: torch.randn(s) / 10 if len(s) == 2 else torch.rand(s) + 0.5 for n, s in sizes}
    return weights | {"output.weight": weights["tok_embeddings.weight"]}


def logits_of(model):
    return model.logits(model.hidden(TOKENS[None]))[0]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_both_files_of_each_architecture_give_transformers_logits(tmp_path, architecture):
    """The weights lie on a 4-bit grid, so only the 8-bit inputs stand between the two."""
    theirs = tiny.save_untrained(tmp_path / "model", architecture, initializer_range=0.1)
    with torch.no_grad():
        for weight in (weight for weight in theirs.parameters() if weight.ndim == 2):
            weight.copy_((weight / STEP).round().clamp(-8, 7) * STEP)
        expected = theirs(TOKENS[None]).logits[0]
    theirs.save_pretrained(tmp_path / "model")
    model, stored = prepare(Workspace(tmp_path / "w"), str(tmp_path / "model")), {}
    for name, weight in torch.load(model.weights_path).items():
        if weight.ndim == 1:
            stored[name] = weight
        else:
            scales = torch.full((len(weight), weight.shape[1] // 32), STEP)
            integers = Quantized((weight / STEP).to(torch.int8), scales)
            stored |= integers.stored(name.removesuffix(".weight"))
    options = replace(export.plan(model.shape, "lean", **SIZES), cpu_graph="tuned")
    for backend in BACKENDS:
        assert error(exported(model.shape, stored, options, backend, tmp_path), expected) < 0.04


@pytest.fixture(scope="module")
def calibrated():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibration, "ONE_TABLE_NATS", 100)  # random weights tell nothing of that
        rows = torch.randint(384, (16, 64), generator=torch.Generator().manual_seed(0))
        return calibration.calibrate(EVERY_SWITCH, random_weights(EVERY_SWITCH), rows, 32, 32)


def test_calibration_keeps_the_predictions_with_every_switch_on(calibrated):
    floats = logits_of(Rounded(EVERY_SWITCH, random_weights(EVERY_SWITCH))).log_softmax(-1)
    found = logits_of(Rounded(EVERY_SWITCH, calibrated)).log_softmax(-1)
    assert (found - floats).norm() < 0.2 * (floats - floats.mean(-1, True)).norm()


@pytest.mark.parametrize(
    ("backend", "variant"),
    [
        ("vulkan", {}),
        ("vulkan", {"fp16": True}),
        ("vulkan", {"quantization": "4w"}),
        ("xnnpack", {}),
    ],
    ids=str,
)
def test_calibrated_files_give_the_transformers_logits(calibrated, tmp_path, backend, variant):
    options = export.plan(EVERY_SWITCH, "calibrated", **SIZES, **variant)
    program = exported(EVERY_SWITCH, calibrated, options, backend, tmp_path)
    expected = logits_of(Rounded(EVERY_SWITCH, calibrated, one_table=backend == "vulkan"))
    assert error(program, expected) < (0.02 if options.rounds_inputs else 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_tutorials_files_have_every_switch_too(tmp_path, backend):
    stored = round_each(random_weights(EVERY_SWITCH), 4, 32, None)
    options = export.plan(EVERY_SWITCH, "tutorial", **SIZES)
    program = exported(EVERY_SWITCH, stored, options, backend, tmp_path)
    assert error(program, logits_of(Rounded(EVERY_SWITCH, stored))) < 0.02


@pytest.mark.parametrize("heads", [{"n_kv_heads": 1, "head_dim": 32}, {"n_kv_heads": 4}], ids=str)
def test_both_cpu_graphs_match_pytorch_however_the_heads_are_grouped(tmp_path, heads):
    shape = replace(PLAIN, n_layers=1, **heads)
    stored = round_each(random_weights(shape), 4, 32, 32)
    for graph in ("exact", "tuned"):
        options = replace(export.plan(shape, "lean", **SIZES), cpu_graph=graph)
        program = exported(shape, stored, options, "xnnpack", tmp_path)
        assert error(program, logits_of(Rounded(shape, stored))) < 0.05


@pytest.mark.parametrize("context_length", [50, 100])
def test_the_tuned_cpu_graph_fills_a_context_that_ends_inside_a_block(tmp_path, context_length):
    stored = round_each(random_weights(PLAIN), 4, 32, 32)
    options = export.plan(PLAIN, "calibrated", **SIZES | {"context_length": context_length})
    program = exported(PLAIN, stored, options, "xnnpack", tmp_path)
    found = program.feed(TOKENS[:context_length].tolist(), 0)
    wanted = logits_of(Rounded(PLAIN, stored))[context_length - 1]
    assert (found - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX2", reason="established only for AVX2's kernels"
)
def test_the_tuned_cpu_graph_gives_the_same_bits_however_a_text_is_cut(calibrated, tmp_path):
    options, text = export.plan(EVERY_SWITCH, "calibrated", **SIZES), TOKENS.tolist()
    program = exported(EVERY_SWITCH, calibrated, options, "xnnpack", tmp_path)
    stepwise = [step.clone() for step in program.follow(text[:1], text[1:])]
    for length in range(3, 100, 7):
        assert torch.equal(program.feed(text[:length], 0), stepwise[length - 1])


def test_a_decode_step_on_the_gpu_measures_no_scales(tmp_path):
    stored = round_each(random_weights(PLAIN), 4, 32, 32)
    program = exported(PLAIN, stored, export.plan(PLAIN, "lean", **SIZES), "vulkan", tmp_path)
    program.feed([1, 2], 0)
    assert Counter(program.busy)["torchao.choose_qparams_affine.default"] == 4 + 2
    program.feed([3], 2)
    assert "torchao.choose_qparams_affine.default" not in program.busy
    assert Counter(program.busy)["aten.view_copy.default"] == 2 * PLAIN.n_layers
