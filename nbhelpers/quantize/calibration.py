"""The recipe `calibrated`: choose 4-bit weights by their effect on the model's predictions.

Each layer is rounded on its own, so any of them can later have 8 bits and the rest stay as they
are. So the file also holds each layer's 8-bit forms, and the error that they would remove.
"""

import torch
from torch import Tensor
from torch.nn import functional

from nbhelpers._core import advance
from nbhelpers.model.shape import Shape, parts_of
from nbhelpers.model.transformer import Transformer, Weights
from nbhelpers.quantize.curvature import Curvature, Curvatures
from nbhelpers.quantize.file_weights import file_weights
from nbhelpers.quantize.gptq import Rounder
from nbhelpers.quantize.precision import (
    ERROR,
    FINE,
    FREQUENT,
    TABLE,
    TO_EMBEDDING,
    WHOLE,
    Precision,
    output_rows,
)
from nbhelpers.quantize.rotate import random_rotation, rotate_block, rotate_curvature
from nbhelpers.quantize.weights import Quantized, QuantizedTransformer

DOWN_BALANCE = 0.25  # the down projection's inputs are not rotated, so they keep their outliers
ONE_TABLE_SHARE, ONE_TABLE_NATS = 0.1, 0.002  # what sharing a table may add to the divergence
RARE_SHARE = 0.15  # of a text's tokens, about those whose rows have only 4 bits


def calibrate(
    shape: Shape, weights: Weights, tokens: Tensor, group_size: int, table_group_size: int
) -> dict[str, Tensor]:
    """The tensors of a file of quantized weights, fitted to the rows of `tokens`.

    The work is done on their device, where the weights must be too.
    """
    calibration = Calibration(shape, weights, tokens, group_size)
    for layer in range(shape.n_layers):
        advance(0.7 + 0.25 * layer / shape.n_layers, f"block {layer + 1} of {shape.n_layers}")
        calibration.quantize_block(layer)
    advance(0.95, "the output layer")
    calibration.quantize_output()
    advance(0.97, "the embedding")
    calibration.quantize_embedding(table_group_size)
    return calibration.stored


class Calibration:
    """Quantizes the layers of the rotated model, into `stored`."""

    def __init__(self, shape: Shape, weights: Weights, tokens: Tensor, group_size: int) -> None:
        self.shape = shape
        self.weights = weights
        self.tokens = tokens.flatten()
        self.group_size = group_size
        self.rotation = random_rotation(shape.dim, seed=0).to(tokens.device)
        with tokens.device:  # only here: it would slow each of rounding's many small operations
            self.curvatures = Curvatures(shape, weights, tokens)
        self.stored: dict[str, Tensor] = {}

    @torch.inference_mode()  # which makes each of its many small operations quicker
    def quantize_block(self, layer: int) -> None:
        """Quantize a block's layers. Its biases and norms stay in floats."""
        rotated = rotate_block(self.shape, self.weights, layer, self.rotation)
        self.stored.update({name: each for name, each in rotated.items() if each.dim() == 1})
        block = Transformer(self.shape, rotated)
        self._quantize_attention(block, f"layers.{layer}")
        self._quantize_feed_forward(block, f"layers.{layer}")

    def _quantize_attention(self, block: Transformer, prefix: str) -> None:
        stacked, output = f"{prefix}.attention.wqkv", f"{prefix}.attention.wo"
        weight = block.matrix(stacked)
        gains = self._balance(f"{prefix}.attention_norm", weight)
        self._quantize(stacked, weight / gains, _with_inputs_times(self._take(stacked), gains))
        self._quantize(output, block.matrix(output), self._take(output))

    def _quantize_feed_forward(self, block: Transformer, prefix: str) -> None:
        gate, up, down = (f"{prefix}.feed_forward.{name}" for name in ("w1", "w3", "w2"))
        gate_weight, up_weight, down_weight = map(block.matrix, (gate, up, down))
        gains = self._balance(f"{prefix}.ffn_norm", torch.cat([gate_weight, up_weight]))
        of_gate = _with_inputs_times(self._take(gate), gains)
        self._quantize(gate, gate_weight / gains, of_gate)

        # The up projection's rows are free to balance the down projection's columns.
        of_down = self._take(down)
        factors = _column_sizes(down_weight) ** (1 - DOWN_BALANCE)
        factors /= of_down.inputs.diag() ** (DOWN_BALANCE / 2)
        factors /= factors.median()
        self._quantize(down, down_weight / factors, _with_inputs_times(of_down, factors))

        of_up = _with_inputs_times(self._take(up), gains)
        of_up = of_up._replace(outputs=of_up.outputs / factors**2)
        self._quantize(up, up_weight / gains * factors[:, None], of_up)

    def quantize_output(self) -> None:
        """Quantize the output layer, with the last norm's gains folded into it."""
        weight = self.weights["output.weight"].float() * self.weights["norm.weight"].float()
        weight = weight @ self.rotation
        # Softmax ignores what all rows share, and that is much of their size.
        weight -= weight[self.tokens].mean(0)
        gains = self._balance("norm", weight)
        weight /= gains
        curvature = _with_inputs_times(self._take("output"), gains)
        rounder = Rounder(curvature.inputs, self.group_size)
        coarse = rounder(weight)
        weight -= coarse.dequantize()
        self.stored |= coarse.stored("output")
        self.stored |= rounder.quickly(weight, bits=4).stored(FREQUENT)
        costs = curvature.cost(weight)
        for name, rows in output_rows(self.shape).items():
            self.stored[name + ERROR] = costs[rows].sum()

    def quantize_embedding(self, group_size: int) -> None:
        """Quantize the table, or have a tied model look its rows up in the output layer."""
        # Nothing multiplies the table's rows, so what counts is what their errors do to the loss.
        moments = self._take(TABLE).outputs
        rounder = Rounder(moments, group_size)
        table = self.weights[f"{TABLE}.weight"]
        seen_rows = table[self.tokens].float() @ self.rotation
        own_cost = self._token_costs(rounder(seen_rows).dequantize() - seen_rows, moments).sum()
        if self.shape.tied:
            matrix, bias = _fit_embedding(self.stored, table, self.rotation)
            shared_rows = functional.linear(self._seen_output_rows(), matrix, bias)
            shared_costs = self._token_costs(shared_rows - seen_rows, moments)
            errors = [each for name, each in self.stored.items() if name.endswith(ERROR)]
            allowed = ONE_TABLE_SHARE * (sum(errors) + own_cost) + ONE_TABLE_NATS
            if shared_costs.sum() - own_cost <= allowed:
                self._share_the_output_layer(matrix, bias, shared_costs)
                return

        rotated = table.float() @ self.rotation
        coarse = rounder(rotated)
        fine = rounder.quickly(rotated.sub_(coarse.dequantize()), bits=4)
        self.stored |= coarse.stored(TABLE) | fine.stored(TABLE + FINE)
        self.stored[TABLE + ERROR] = own_cost

    def _seen_output_rows(self) -> Tensor:
        """Each calibration token's row of the output layer, as the smallest file has it."""
        smallest = file_weights(self.shape, self.stored, Precision())
        return QuantizedTransformer(self.shape, smallest).output_rows(self.tokens)

    def _share_the_output_layer(self, matrix: Tensor, bias: Tensor, costs: Tensor) -> None:
        self.stored[f"{TO_EMBEDDING}.weight"] = matrix
        self.stored[f"{TO_EMBEDDING}.bias"] = bias
        # More bits for the output layer's rows now mend those tokens' embeddings too.
        for name, span in output_rows(self.shape).items():
            is_inside = (self.tokens >= span.start) & (self.tokens < span.stop)
            self.stored[name + ERROR] += costs[is_inside].sum()

    def _token_costs(self, errors: Tensor, moments: Tensor) -> Tensor:
        """What the error in each calibration token's embedding adds to the mean divergence."""
        return (errors @ moments * errors).sum(1) / 2 / len(self.tokens)

    def _quantize(self, name: str, weight: Tensor, curvature: Curvature) -> None:
        """Store a layer in 4 bits, and beside each of its parts the 8-bit forms and the cost."""
        rounder = Rounder(curvature.inputs, self.group_size)
        is_wide = curvature.outputs.dim() == 1
        coarse = rounder(weight) if is_wide else rounder.in_turns(weight, curvature.outputs)
        errors = weight - coarse.dequantize()
        versions = {
            "": coarse,
            FINE: rounder.quickly(errors, bits=4),
            WHOLE: rounder.quickly(weight, bits=8),
        }
        costs = curvature.cost(errors)
        start = 0
        for part in parts_of(name):
            rows = slice(start, start + len(self.weights[f"{part}.weight"]))
            for ending, version in versions.items():
                self.stored |= version[rows].stored(part + ending)
            self.stored[part + ERROR] = costs[rows].sum()
            start = rows.stop

    def _balance(self, norm: str, weight: Tensor) -> Tensor:
        """The rotation left a norm's gains at 1, so they can even out `weight`'s columns."""
        sizes = _column_sizes(weight)
        self.stored[f"{norm}.weight"] = sizes / sizes.median()
        return self.stored[f"{norm}.weight"]

    def _take(self, name: str) -> Curvature:
        return rotate_curvature(self.shape, name, self.curvatures.take(name), self.rotation)


def _column_sizes(weight: Tensor) -> Tensor:
    sizes = weight.norm(dim=0)
    return sizes.clamp(min=0.05 * float(sizes.median()) + 1e-12)


def _with_inputs_times(curvature: Curvature, factors: Tensor) -> Curvature:
    return curvature._replace(inputs=curvature.inputs * factors * factors[:, None])


def _fit_embedding(stored: Weights, table: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    """A layer's weights and bias, by least squares from the output layer's rows to the embedding's.

    In a tied model they began as one table; the output layer's has since taken in the last norm,
    the centring and the column factors, all of which a linear layer can undo.
    """
    width = len(rotation)
    gram = rotation.new_zeros(width + 1, width + 1)
    targets = rotation.new_zeros(width + 1, width)
    for rows in torch.arange(len(table), device=table.device).split(8192):
        # With as much rounding error left in them as a text's rows have on average.
        output_rows = Quantized.load(stored, "output", rows).dequantize()
        output_rows += (1 - RARE_SHARE**0.5) * Quantized.load(stored, FREQUENT, rows).dequantize()
        with_ones = functional.pad(output_rows, (0, 1), value=1)  # the ones fit the bias
        gram += with_ones.T @ with_ones
        targets += with_ones.T @ table[rows].float()
    solved = torch.linalg.solve(gram + torch.diag(1e-5 * gram.diag()), targets) @ rotation
    return solved[:-1].T.contiguous(), solved[-1].clone()
