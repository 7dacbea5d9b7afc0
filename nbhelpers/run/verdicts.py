"""Is the answer right? A broken run can exit 0, so its greedy text is checked in PyTorch.

This is the last of three comparisons. Converting a model compares our float transformer with
`transformers`. Quantizing compares the *reference model*, which is that transformer on the
quantized weights, with the float one. Here a file's answer is compared with the reference model.

Rounding can part two right answers, so texts are not compared. Each token's *regret* is how many
nats less likely it was than the reference model's first choice, given the text so far.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypedDict

from nbhelpers.export.options import Options
from nbhelpers.model import Shape, Tokenizer
from nbhelpers.model.answer_mask import mask_for
from nbhelpers.quantize.precision import Precision

# docs/benchmarks.md has the right and the wrong runs that these lie between.
WORST_REGRET, MEAN_REGRET = 2.5, 0.6
# In an answer of fewer tokens, one close call would be most of the mean.
FEWEST_TOKENS_IN_A_MEAN = 4

Answer = tuple[str, bytes]  # a prompt, and all that was generated from it


class Verdict(NamedTuple):
    """The outcome of checking one answer."""

    check: str  # "passed", "failed", or "unchecked" when nothing independent has seen the text
    mean_regret: float | None = None
    worst_regret: float | None = None
    reason: str = ""  # why it did not pass


class Score(TypedDict):
    """An answer's tokens, and the regret of each."""

    tokens: list[int]
    regrets: list[float]


class Computation(NamedTuple):
    """How a file computes with its weights, which the reference model must follow."""

    rounds_inputs: bool  # a layer rounds its inputs to 8 bits
    precision: Precision  # which layers have 8 bits
    json_schema: str = ""  # the logits are masked by it

    @classmethod
    def of(cls, options: Options, backend: str) -> "Computation":
        """That of the file that is exported for `backend` with `options`."""
        return cls(options.rounds_inputs, options.precision(backend), options.json_schema)


def judge_answers(
    shape: Shape,
    weights: Path,
    tokenizer: Tokenizer,
    computation: Computation,
    answers: Sequence[Answer],
    ignore_eos: bool = False,
) -> list[Verdict]:
    """A verdict on each greedy answer of a file that was made from the quantized `weights`."""
    scores = score_answers(shape, weights, tokenizer, computation, answers)
    return [judge(score, tokenizer, ignore_eos) for score in scores]


def score_answers(
    shape: Shape,
    weights: Path,
    tokenizer: Tokenizer,
    computation: Computation,
    answers: Sequence[Answer],
) -> list[Score]:
    """Run the reference model on each answer. This imports torch."""
    from nbhelpers.run.regret import ReferenceModel, Scorer

    reference = ReferenceModel(shape, weights, computation.precision, computation.rounds_inputs)
    mask = mask_for(computation.json_schema, tokenizer, shape.vocab_size)
    scored = Scorer(reference, tokenizer, MEAN_REGRET, WORST_REGRET, mask).score(answers)
    return [Score(tokens=tokens, regrets=regrets) for tokens, regrets in scored]


def judge(score: Score, tokenizer: Tokenizer, ignore_eos: bool = False) -> Verdict:
    """An answer passes if its regrets are small, and it ends with its turn."""
    regrets = score["regrets"]
    if not regrets:
        return Verdict("failed", reason="it is empty, or holds bytes that no token prints")
    mean, worst = round(fmean(regrets), 3), round(max(regrets), 3)

    allowed_total = MEAN_REGRET * max(len(regrets), FEWEST_TOKENS_IN_A_MEAN)
    is_close = max(regrets) <= WORST_REGRET and sum(regrets) <= allowed_total  # never with a NaN
    if not is_close:
        return Verdict("failed", mean, worst, "the file's quantized weights would not give it")

    # A runner does not look for a stop in the first token, which prefill makes.
    inner_tokens = score["tokens"][1:-1]
    if not ignore_eos and any(token in tokenizer.eos_ids for token in inner_tokens):
        return Verdict("failed", mean, worst, "it runs on past the end of its turn")
    return Verdict("passed", mean, worst)
