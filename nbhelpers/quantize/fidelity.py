"""How far the transformer on integers is from the float one."""

import torch
from torch import Tensor

from nbhelpers._core.errors import CookbookError
from nbhelpers.model.transformer import Transformer

PROBE = (
    "The ferry leaves at seven, and takes forty minutes to reach the island. In winter it carries "
    "mostly post and bread; in summer, bicycles. Ask the captain why the water is green, and she "
    "will tell you about the glacier, which grinds the rock under it into a fine flour."
)


def divergence(float_logits: Tensor, logits: Tensor) -> Tensor:
    """KL divergence in nats, for each token."""
    expected = float_logits.log_softmax(-1)
    return (expected.exp() * (expected - logits.log_softmax(-1))).sum(-1)


def require_close(exact: Transformer, rounded: Transformer, tokens: list[int]) -> float:
    """The second link of the answer check. Returns the mean KL divergence."""
    expected, found = (m.logits(m.hidden(torch.tensor([tokens])))[0] for m in (exact, rounded))
    error = float(divergence(expected, found).mean())
    # What broken integers would score: the predictions for other places in the text.
    unrelated = float(divergence(expected, found.roll(len(tokens) // 2, 0)).mean())
    if not error <= max(unrelated / 2, 0.05):
        raise CookbookError(
            "The link from the float model to its integers broke: their predictions differ by "
            f"{error:.2f} nats, and unrelated ones by {unrelated:.2f}. Use the recipe calibrated, "
            "a group_size of 32, or 8da8w."
        )
    return error
