from dataclasses import replace

import pytest
import tiny
import torch
from support import ROOT

from nbhelpers import export, quality
from nbhelpers._core.errors import CookbookError
from nbhelpers.model import Shape
from nbhelpers.model.chats import CALIBRATION_TEXT
from nbhelpers.model.transformer import Transformer, divergence
from nbhelpers.notes import Notes
from nbhelpers.quantize import checkpoint, curvature, gptq, rotate
from nbhelpers.quantize import text as sample
from nbhelpers.quantize.calibration import calibrate
from nbhelpers.quantize.file_weights import file_weights
from nbhelpers.quantize.nearest import round_each, round_to_extremes, round_to_nearest
from nbhelpers.quantize.precision import FREQUENT, TO_EMBEDDING, Precision
from nbhelpers.quantize.weights import QuantizedTransformer
from nbhelpers.workspace import Workspace


@pytest.fixture(scope="module")
def model(finished):
    return Notes(Workspace(finished)).model()


@pytest.fixture(scope="module")
def weights(model):
    return torch.load(model.weights_path)


def logits(shape, weights, tokens):
    model = QuantizedTransformer(shape, file_weights(shape, weights, Precision()))
    return model.logits(model.hidden(tokens))


def test_gptq_halves_the_error_of_rounding_on_correlated_inputs():
    torch.manual_seed(0)
    mixing = torch.randn(128, 128) * torch.logspace(0, -2, 128)[:, None]
    seen, unseen, weight = (
        torch.randn(2000, 128) @ mixing,
        torch.randn(500, 128) @ mixing,
        torch.randn(48, 128),
    )
    hessian = seen.T @ seen
    rounded = gptq.Rounder(hessian + 0.01 * torch.diag(hessian.diag()), 32)(weight)
    ours, nearest = (
        (unseen @ (q.dequantize() - weight).T).square().mean()
        for q in (rounded, round_to_nearest(weight, 32))
    )
    assert ours < nearest / 2
    assert rounded.integers.min() >= -8 and rounded.integers.max() <= 7


def test_rounding_in_turns_moves_the_error_to_outputs_that_matter_less():
    torch.manual_seed(0)
    matters = torch.linalg.qr(torch.randn(64, 64)).Q * torch.logspace(0, -1.5, 64)
    weight, rounder = torch.randn(64, 128), gptq.Rounder(torch.eye(128), 32)
    in_turns = rounder.in_turns(weight, matters @ matters.T + 0.01 * torch.eye(64))
    ours, plain = (
        (matters.T @ (q.dequantize() - weight)).square().sum() for q in (in_turns, rounder(weight))
    )
    assert ours < 0.7 * plain


def test_eight_bits_by_gptq_have_one_scale_a_row_and_beat_plain_rounding():
    torch.manual_seed(0)
    inputs = torch.randn(2000, 128) @ (torch.randn(128, 128) * torch.logspace(0, -2, 128)[:, None])
    weight, hessian = torch.randn(48, 128), inputs.T @ inputs
    rounded = gptq.Rounder(hessian + 0.01 * torch.diag(hessian.diag()), 32).quickly(weight, bits=8)
    ours, plain = (
        (inputs @ (q.dequantize() - weight).T).square().mean()
        for q in (rounded, round_to_extremes(weight, 128, bits=8))
    )
    assert rounded.scales.shape == (48, 1) and ours < plain / 2


def small_model():
    torch.manual_seed(0)
    shape = Shape(64, 1, 4, 2, 16, 320, 32, 1e-5, 1e4)  # its widest layer needs two strips
    sizes = shape.tensor_shapes.items()
    return shape, {n: torch.randn(s) / 8 if len(s) == 2 else torch.rand(s) + 0.5 for n, s in sizes}


BLOCK_LAYERS = [f"layers.0.attention.{name}" for name in ("wqkv", "wo")]
BLOCK_LAYERS += [f"layers.0.feed_forward.{name}" for name in ("w1", "w3", "w2")]


def test_curvatures_turn_as_those_of_the_rotated_model_do(monkeypatch):
    monkeypatch.setattr(curvature, "INPUT_DAMPING", 0)  # which favours the basis that it is in
    monkeypatch.setattr(curvature, "OUTPUT_DAMPING", 0)
    shape, weights = small_model()
    tokens, rotation = torch.randint(32, (4, 20)), rotate.random_rotation(64, 0)
    turned = weights | rotate.rotate_block(shape, weights, 0, rotation)
    turned["tok_embeddings.weight"] = weights["tok_embeddings.weight"] @ rotation
    turned["output.weight"] = weights["output.weight"] * weights["norm.weight"] @ rotation
    turned["norm.weight"] = torch.ones(64)
    found, expected = (curvature.Curvatures(shape, each, tokens) for each in (weights, turned))
    for name in ["tok_embeddings", *BLOCK_LAYERS, "output"]:
        rotated = rotate.rotate_curvature(shape, name, found.take(name), rotation)
        for ours, wanted in zip(rotated, expected.take(name), strict=True):
            assert (ours - wanted).norm() < 1e-3 * wanted.norm()


def test_a_layers_curvature_predicts_the_divergence_that_its_errors_cause():
    shape, weights = small_model()
    weights |= {name: torch.ones(64) for name in weights if "norm" in name}
    tokens = torch.randint(32, (32, 32))
    curvatures = curvature.Curvatures(shape, weights, tokens)
    expected = Transformer(shape, weights).all_logits(tokens)
    for name in [*BLOCK_LAYERS[1:], "output"]:
        errors = torch.randn_like(weights[f"{name}.weight"]) / 100
        changed = weights | {f"{name}.weight": weights[f"{name}.weight"] + errors}
        real = divergence(expected, Transformer(shape, changed).all_logits(tokens)).mean()
        assert 0.6 < curvatures.take(name).cost(errors).sum() / real < 1.6, name


def test_the_last_layers_gradient_is_that_of_the_cross_entropy():
    shape, weights = small_model()
    tokens = torch.randint(32, (1, 64))
    reader, units = curvature.Curvatures(shape, weights, tokens), torch.randn(64, 64)
    at_logits = []
    reader.learn = lambda _name, _inputs, gradient: at_logits.append(gradient[0])
    found = reader._predict(units, weights["output.weight"], torch.Generator().manual_seed(0))

    logits = units.requires_grad_() * weights["norm.weight"] @ weights["output.weight"].T
    drawn = at_logits[0].argmin(1)
    torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
    assert (found - units.grad).norm() < 0.02 * units.grad.norm()


def test_the_first_tokens_logits_gain_from_their_second_layer(model, weights):
    rows = sample.calibration_rows(model.tokenizer)[:16, :64]
    shape, draws = replace(model.shape, n_layers=0, tied=False), torch.randn(50, tiny.WIDTH)
    stored = file_weights(shape, calibrate(shape, weights, rows, 32, 32), Precision())
    rounded = QuantizedTransformer(shape, stored)
    coarse = QuantizedTransformer(shape, {n: t for n, t in stored.items() if FREQUENT not in n})
    exact = Transformer(shape, weights).logits(draws)
    turned = draws @ rotate.random_rotation(tiny.WIDTH, 0)
    first = slice(shape.frequent_tokens)
    fine, rough = ((m.logits(turned) - exact)[:, first].std(1).mean() for m in (rounded, coarse))
    assert fine < rough / 2


def test_rows_of_zeros_get_positive_scales():
    rounded = gptq.Rounder(torch.eye(64), 32)(torch.zeros(4, 64))
    assert (rounded.scales > 0).all() and not rounded.integers.any()


def test_rotation_changes_nothing_that_a_block_computes():
    torch.manual_seed(0)
    shape = Shape(64, 1, 4, 2, 16, 128, 32, 1e-5, 1e4, qkv_bias=True, qk_norm=True)
    weights = {
        n: torch.randn(s) / s[-1] ** (len(s) / 2 - 0.5) for n, s in shape.tensor_shapes.items()
    }
    rotation, tokens = rotate.random_rotation(64, 0), torch.arange(18).view(2, 9)
    turned = rotate.rotate_block(shape, weights, 0, rotation)
    turned["tok_embeddings.weight"] = weights["tok_embeddings.weight"] @ rotation
    expected = Transformer(shape, weights).hidden(tokens) @ rotation
    torch.testing.assert_close(
        Transformer(shape, turned).hidden(tokens), expected, atol=1e-4, rtol=0
    )


def test_the_check_after_quantizing_passes_rounding_and_fails_a_damaged_layer(model, weights):
    exact, stored = Transformer(model.shape, weights), round_each(weights, 4, 64, 32)
    probe = model.tokenizer.encode(checkpoint.PROBE)
    assert checkpoint.require_close(exact, QuantizedTransformer(model.shape, stored), probe) > 0
    for damage in (lambda scales: -scales, lambda scales: scales * torch.nan):
        broken = QuantizedTransformer(
            model.shape, stored | {"output.scales": damage(stored["output.scales"])}
        )
        with pytest.raises(CookbookError, match="Quantizing broke this model"):
            checkpoint.require_close(exact, broken, probe)


def test_one_table_is_kept_only_where_the_output_layer_holds_the_embedding(model, weights):
    shape, rows = replace(model.shape, tied=True), torch.arange(384).view(6, 64)
    rows = torch.cat([sample.calibration_rows(model.tokenizer)[:16, :64], rows])
    stored = calibrate(shape, weights, rows, 32, 32)
    assert "tok_embeddings.weight" not in stored
    shared = QuantizedTransformer(shape, file_weights(shape, stored, Precision())).embed(rows)
    own = weights["tok_embeddings.weight"][rows].float() @ rotate.random_rotation(tiny.WIDTH, 0)
    assert 0 < (shared - own).norm() < 0.25 * own.norm()
    # A last norm that silences half of the channels leaves nothing to restore them from.
    half = weights | {"norm.weight": weights["norm.weight"] * (torch.arange(tiny.WIDTH) % 2)}
    assert f"{TO_EMBEDDING}.weight" not in calibrate(shape, half, rows, 32, 32)


@pytest.mark.parametrize("count", [sample.CPU_ROWS, sample.GPU_ROWS])
def test_the_shipped_text_fills_its_rows_and_some_are_chats_in_the_models_format(model, count):
    rows = sample.calibration_rows(model.tokenizer, count=count)
    texts = {model.tokenizer.decode(row) for row in rows.tolist()}
    assert rows.shape == (count, sample.ROW_TOKENS) and len(texts) == count
    assert all(text.startswith("<|begin|>") for text in texts)
    assert sum(text.startswith("<|begin|><|user|>\n") for text in texts) >= 12


def test_calibration_beats_rounding_on_text_that_it_has_not_seen(model, weights):
    shape, rows = model.shape, sample.calibration_rows(model.tokenizer)
    calibrated = calibrate(shape, weights, rows[:64], 64, 32)
    nearest = {
        n: round_to_nearest(w, 64).dequantize() if w.dim() == 2 else w for n, w in weights.items()
    }
    expected = logits(shape, weights, rows[64:])
    ours, plain = (
        divergence(expected, logits(shape, w, rows[64:])).mean() for w in (calibrated, nearest)
    )
    assert ours < 0.7 * plain


def test_the_users_text_is_used_however_it_was_saved_and_never_to_measure(notes, tmp_path):
    model, space, text = notes.model(), notes.workspace, quality.SHIPPED_TEXT.read_text()
    (tmp_path / "windows.txt").write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    options = export.plan(model.shape, "calibrated", context_length=256)
    own = export.quantize(space, model, options, str(quality.SHIPPED_TEXT))
    assert own.content_id != export.quantize(space, model, options).content_id
    assert (
        export.quantize(space, model, options, str(tmp_path / "windows.txt")).folder == own.folder
    )
    program = notes.programs()[1]
    program.weights = own.place
    with pytest.raises(CookbookError, match="calibrated on that text"):
        quality.score(space, model, program, quality.read_passages(model))


def test_the_shipped_calibration_text_is_never_measured_on_either(notes):
    passages = quality.read_passages(notes.model(), CALIBRATION_TEXT)
    with pytest.raises(CookbookError, match="calibrated on that text"):
        quality.score(notes.workspace, notes.model(), notes.programs()[1], passages)


def test_too_little_text_is_refused(model):
    with pytest.raises(CookbookError, match="It needs 2,032"):
        sample.calibration_rows(model.tokenizer, "Too short.")
    with pytest.raises(CookbookError, match="Lower passages"):
        quality.read_passages(model, ROOT / ".gitignore")


def test_the_score_of_a_file_is_that_of_its_weights_in_pytorch(complete):
    notes = Notes(Workspace(complete))
    model, program = notes.model(), export.with_recipe(notes.workspace, notes.programs()[1], "lean")
    passages = quality.read_passages(model)
    scores = quality.score(notes.workspace, model, program, passages)
    weights = torch.load(model.weights_path)
    tokens = torch.tensor([prompt + scored for prompt, scored in passages.cases])
    rounded = {
        n: round_to_nearest(w, 32 if "tok_" in n else 64).dequantize() if w.dim() == 2 else w
        for n, w in weights.items()
    }
    exact, simulated = (
        logits(model.shape, w, tokens)[:, 128:-1].flatten(0, 1) for w in (weights, rounded)
    )
    summary = quality.summarize(scores)
    assert summary["kl"] == pytest.approx(float(divergence(exact, simulated).mean()), rel=0.15)
    assert summary["kl_low"] < summary["kl"] < summary["kl_high"]
    loss = torch.nn.functional.cross_entropy(exact, tokens[:, 129:].flatten())
    assert scores["float_loss"].mean() == pytest.approx(float(loss), rel=1e-3)
