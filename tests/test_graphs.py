"""Each back end's graph against `transformers`, which shares no code with it, on random weights.

Vulkan files run in PyTorch through upstream's reference operators; XNNPACK files, on the runtime.
"""

import random
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import tiny
import torch
from safetensors.torch import save_file
from transformers_reference import reference_logits
from vulkan_reference import VulkanProgram

from nbhelpers import export
from nbhelpers._core.upstream import use_threads
from nbhelpers.backends import BACKENDS
from nbhelpers.export.contents import read_contents
from nbhelpers.export.lowering import write_pte
from nbhelpers.model import Shape, prepare
from nbhelpers.quantize import calibration
from nbhelpers.quantize.file_weights import file_weights
from nbhelpers.quantize.nearest import round_each
from nbhelpers.quantize.precision import TABLE, TO_EMBEDDING, Precision, upgrade_sizes
from nbhelpers.quantize.weights import Quantized, QuantizedTransformer, packed
from nbhelpers.run.logits import Engine
from nbhelpers.workspace import Workspace

TOKENS = torch.randint(384, (100,), generator=torch.Generator().manual_seed(0))
SIZES = {"context_length": 128, "prefill_chunk": 40, "group_size": 32}
PLAIN = Shape(64, 2, 4, 2, 16, 128, 384, 1e-5, 1e4, tied=True)
EVERY_SWITCH = replace(PLAIN, vocab_size=387, qkv_bias=True, qk_norm=True, no_rope_interval=2)
NARROW_KEYS = replace(EVERY_SWITCH, n_kv_heads=1)  # unlike those, it does not decode in place
UNTIED = replace(EVERY_SWITCH, tied=False)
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


@cache
def calibrated(shape=EVERY_SWITCH):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibration, "ONE_TABLE_NATS", 100)  # random weights tell nothing of that
        rows = torch.randint(384, (16, 64), generator=torch.Generator().manual_seed(0))
        return calibration.calibrate(shape, random_weights(shape), rows, 32, 32)


# The values alone, all of a stacked layer, two in the feed-forward half, and more of the output.
SOME = ("layers.0.attention.wv", "layers.1.attention.wv", "layers.1.attention.wqk")
SOME += ("layers.0.feed_forward.w3", "layers.1.feed_forward.w2", "output.2")
ALL = tuple(name for name in upgrade_sizes(EVERY_SWITCH) if name != TABLE)


def calibration_error(shape, precision):
    floats = reference_logits(shape, random_weights(shape), TOKENS).log_softmax(-1)
    weights = file_weights(shape, calibrated(shape), precision)
    found = reference_logits(shape, weights, TOKENS).log_softmax(-1)
    return (found - floats).norm() / (floats - floats.mean(-1, True)).norm()


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("shape", "everything"), [(EVERY_SWITCH, ALL), (UNTIED, (*ALL, TABLE))])
def test_calibration_keeps_the_predictions_and_each_upgrade_more(shape, everything, on_gpu):
    in_4_bits, mixed, in_8_bits = (
        calibration_error(shape, Precision(on_gpu, upgrades)) for upgrades in ((), SOME, everything)
    )
    assert in_4_bits < 0.2
    assert 3 * in_8_bits < mixed < in_4_bits


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("shape", "upgrades"), [(EVERY_SWITCH, SOME), (UNTIED, (*SOME, TABLE))])
def test_the_reference_model_of_the_answer_check_gives_transformers_logits(shape, upgrades, on_gpu):
    weights = file_weights(shape, calibrated(shape), Precision(on_gpu, upgrades))
    found = QuantizedTransformer(shape, weights).all_logits(TOKENS[None])[0]
    expected = reference_logits(shape, weights, TOKENS)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_embeddings_8_bit_layer_is_within_a_fiftieth_of_the_float_one(on_gpu):
    matrix = calibrated()[f"{TO_EMBEDDING}.weight"]
    weights = file_weights(EVERY_SWITCH, calibrated(), Precision(on_gpu))
    found = QuantizedTransformer(EVERY_SWITCH, weights).matrix(TO_EMBEDDING)
    assert 0 < (found - matrix).norm() < 0.02 * matrix.norm()


@pytest.mark.parametrize(
    ("backend", "shape", "upgrades", "variant"),
    [
        ("vulkan", EVERY_SWITCH, (), {}),
        ("vulkan", EVERY_SWITCH, SOME, {"fp16": True}),
        ("vulkan", EVERY_SWITCH, SOME, {"quantization": "4w"}),
        ("vulkan", EVERY_SWITCH, ALL, {}),
        ("vulkan", UNTIED, (*SOME, TABLE), {}),
        ("xnnpack", EVERY_SWITCH, SOME, {}),
        ("xnnpack", EVERY_SWITCH, ALL, {"kv_cache": "int8"}),
        ("xnnpack", UNTIED, (TABLE,), {}),
    ],
)
def test_calibrated_files_give_transformers_logits_within_their_estimated_size(
    tmp_path, backend, shape, upgrades, variant
):
    options = replace(export.plan(shape, "calibrated", **SIZES, **variant), upgrades=list(upgrades))
    program = exported(shape, calibrated(shape), options, backend, tmp_path)
    weights = file_weights(shape, calibrated(shape), options.precision(backend))
    expected = reference_logits(shape, weights, TOKENS)
    assert error(program, expected) < (0.02 if options.rounds_inputs else 1e-4)
    assert (tmp_path / "pte").stat().st_size <= export.file_bytes(shape, options, backend)
    if backend == "vulkan":  # some Adreno drivers get a float layer wrong
        assert not [call for call in program.graph.chain if call.name.startswith("aten.linear")]


def test_a_tied_models_cpu_file_holds_its_table_once(tmp_path):
    options = export.plan(EVERY_SWITCH, "calibrated", **SIZES)
    exported(EVERY_SWITCH, calibrated(), options, "xnnpack", tmp_path)
    table = packed(Quantized.load(calibrated(), "output").integers).numpy().tobytes()
    assert (tmp_path / "pte").read_bytes().count(table) == 1
    assert read_contents(tmp_path / "pte")["bytes"]["embedding table"] < len(table) / 4


def test_a_calibrated_decode_step_on_the_gpu_measures_nothing(tmp_path):
    options = export.plan(PLAIN, "calibrated", **SIZES)
    program = exported(PLAIN, calibrated(PLAIN), options, "vulkan", tmp_path)
    measuring = {"aten.abs.default", "torchao.choose_qparams_affine.default"}
    program.feed([1, 2], 0)
    assert measuring <= set(program.busy)
    program.feed([3], 2)
    assert not measuring & set(program.busy)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_tutorials_files_have_every_switch_too(tmp_path, backend):
    stored = round_each(random_weights(EVERY_SWITCH), 4, 32, None)
    options = export.plan(EVERY_SWITCH, "tutorial", **SIZES)
    program = exported(EVERY_SWITCH, stored, options, backend, tmp_path)
    assert error(program, reference_logits(EVERY_SWITCH, stored, TOKENS)) < 0.02


@pytest.mark.parametrize("heads", [{"n_kv_heads": 1, "head_dim": 32}, {"n_kv_heads": 4}], ids=str)
def test_both_cpu_graphs_give_transformers_logits_however_the_heads_are_grouped(tmp_path, heads):
    shape = replace(PLAIN, n_layers=1, **heads)
    stored = round_each(random_weights(shape), 4, 32, 32)
    for graph in ("exact", "tuned"):
        options = replace(export.plan(shape, "lean", **SIZES), cpu_graph=graph)
        program = exported(shape, stored, options, "xnnpack", tmp_path)
        assert error(program, reference_logits(shape, stored, TOKENS)) < 0.05


@pytest.mark.parametrize(("context_length", "shape"), [(50, PLAIN), (100, NARROW_KEYS)])
def test_the_tuned_cpu_graph_fills_a_context_that_ends_inside_a_block(
    tmp_path, context_length, shape
):
    stored = round_each(random_weights(shape), 4, 32, 32)
    options = export.plan(shape, "calibrated", **SIZES | {"context_length": context_length})
    program = exported(shape, stored, options, "xnnpack", tmp_path)
    found = program.feed(TOKENS[:context_length].tolist(), 0)
    wanted = reference_logits(shape, stored, TOKENS)[context_length - 1]
    assert (found - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="established only for x86's kernels",
)
def test_with_narrow_keys_the_tuned_cpu_graph_gives_the_same_bits_however_a_text_is_cut(tmp_path):
    options = export.plan(NARROW_KEYS, "calibrated", **SIZES, prompt_cache=False)
    stored, text = round_each(random_weights(NARROW_KEYS), 4, 32, 32), TOKENS.tolist()
    program = exported(NARROW_KEYS, stored, options, "xnnpack", tmp_path)
    stepwise = [step.clone() for step in program.follow(text[:1], text[1:])]
    for length in range(3, 100, 7):
        assert torch.equal(program.feed(text[:length], 0), stepwise[length - 1])


@pytest.mark.parametrize(
    ("shape", "kv_cache"), [(NARROW_KEYS, "float32"), (PLAIN, "float32"), (PLAIN, "int8")]
)
def test_a_cached_prompt_gives_the_logits_of_a_freshly_loaded_file(tmp_path, shape, kv_cache):
    options = export.plan(shape, "calibrated", **SIZES, kv_cache=kv_cache)
    stored = round_each(random_weights(shape), 4, 32, 32)
    remembering = exported(shape, stored, options, "xnnpack", tmp_path)
    is_exact = shape == NARROW_KEYS and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    draw, text = random.Random(0), [0]
    for _ in range(40):
        kept = draw.choice([len(text), draw.randrange(len(text))])
        length = draw.choice([39, 40, 41, 80, 81, 124, draw.randrange(1, 124)])
        text = (text[:kept] + [draw.randrange(384) for _ in range(length)])[:length]
        answer = [draw.randrange(384) for _ in range(5)]
        fresh = Engine(str(tmp_path / "pte"), warm_up=False)
        found, wanted = (
            torch.stack([step.clone() for step in each.follow(text, answer)])
            for each in (remembering, fresh)
        )
        assert (found - wanted).norm() <= (0 if is_exact else 0.01) * wanted.norm()
        text += answer


def test_a_decode_step_on_the_gpu_measures_no_scales(tmp_path):
    stored = round_each(random_weights(PLAIN), 4, 32, 32)
    program = exported(PLAIN, stored, export.plan(PLAIN, "lean", **SIZES), "vulkan", tmp_path)
    program.feed([1, 2], 0)
    assert Counter(program.busy)["torchao.choose_qparams_affine.default"] == 4 + 2
    program.feed([3], 2)
    assert "torchao.choose_qparams_affine.default" not in program.busy
    assert Counter(program.busy)["aten.view_copy.default"] == 2 * PLAIN.n_layers
