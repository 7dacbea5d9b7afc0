import pytest
import tiny
import torch
from support import ROOT

from nbhelpers import export, quality
from nbhelpers._core.errors import CookbookError
from nbhelpers.model import reference
from nbhelpers.notes import Notes
from nbhelpers.quality.divergence import divergence
from nbhelpers.quantize import gptq, rotate
from nbhelpers.quantize import text as sample
from nbhelpers.quantize.calibration import calibrate
from nbhelpers.quantize.integers import Quantized, round_to_nearest
from nbhelpers.workspace import Workspace


@pytest.fixture(scope="module")
def model(finished):
    return Notes(Workspace(finished)).model()


@pytest.fixture(scope="module")
def weights(model):
    return torch.load(model.weights_path)


def logits(shape, weights, tokens):
    return reference.final_hidden(shape, weights, tokens) @ weights["output.weight"].float().T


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


def test_rows_of_zeros_get_positive_scales():
    rounded = gptq.Rounder(torch.eye(64), 32)(torch.zeros(4, 64))
    assert (rounded.scales > 0).all() and not rounded.integers.any()


def test_rotation_changes_nothing_that_a_block_computes(model, weights):
    block, rotation = reference.block_weights(weights, 0), rotate.random_rotation(tiny.WIDTH, 0)
    hidden, turned = (
        torch.randn(2, 9, tiny.WIDTH),
        rotate.rotate_block(model.shape, block, rotation, 1),
    )
    expected = reference.run_block(model.shape, block, hidden) @ rotation
    torch.testing.assert_close(
        reference.run_block(model.shape, turned, hidden @ rotation), expected, atol=1e-4, rtol=0
    )


def test_the_sampled_text_is_repeatable_and_is_what_the_model_would_say(model, weights):
    rows = sample.sample_rows(model.shape, weights, model.tokenizer, 8, 80)
    assert torch.equal(rows, sample.sample_rows(model.shape, weights, model.tokenizer, 8, 80))
    predicted = logits(model.shape, weights, rows).argmax(-1)
    assert (predicted[1::2, 45:-1] == rows[1::2, 46:]).float().mean() > 0.5


def test_calibration_beats_rounding_on_text_that_it_has_not_seen(model, weights):
    shape, rows = model.shape, sample.sample_rows(model.shape, weights, model.tokenizer, 40, 128)
    stored = calibrate(shape, weights, rows[:32], 64, 32)
    calibrated = {
        n: Quantized.load(stored, n.removesuffix(".weight")).dequantize()
        if w.dim() == 2
        else stored[n]
        for n, w in weights.items()
    }
    nearest = {
        n: round_to_nearest(w, 64).dequantize() if w.dim() == 2 else w for n, w in weights.items()
    }
    expected = logits(shape, weights, rows[32:])
    ours, plain = (
        divergence(expected, logits(shape, w, rows[32:])).mean() for w in (calibrated, nearest)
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
    program.artifact.facts["weights"] = space.relative(own.folder)
    with pytest.raises(CookbookError, match="calibrated on that text"):
        quality.score(space, model, program, quality.read_passages(model))


def test_too_little_text_is_refused(model):
    with pytest.raises(CookbookError, match="It needs 2,040"):
        sample.rows_from_text(model.tokenizer, "Too short.", 48, 256)
    with pytest.raises(CookbookError, match="Lower passages"):
        quality.read_passages(model, ROOT / ".gitignore")


def test_the_score_of_a_file_is_that_of_its_weights_in_pytorch(complete):
    notes = Notes(Workspace(complete))
    model, program = notes.model(), export.with_recipe(notes.workspace, notes.programs()[1], "lean")
    passages = quality.read_passages(model)
    scores = quality.score(notes.workspace, model, program, passages)
    weights, tokens = torch.load(model.weights_path), torch.tensor(passages.tokens)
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
