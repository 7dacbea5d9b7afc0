"""Score generated text under the transformer on the file's integers. Runs in a worker."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nbhelpers._core.worker import advance
from nbhelpers.model import Model, Tokenizer
from nbhelpers.quantize.integers import Rounded
from nbhelpers.workspace import Json

LONGEST_PIECE, TOKENS_AT_ONCE = 64, 1024
Case = tuple[list[int], list[int]]  # the tokens of a prompt, and of its answer


def score(
    model: Model,
    weights: Path,
    how: Json,
    answers: Sequence[tuple[str, bytes]],
    limits: tuple[float, float],
    threads: int,
) -> Json:
    """For each answer, its tokens and their regrets. `limits` are the usual and the worst."""
    torch.set_grad_enabled(False)
    torch.set_num_threads(threads or torch.get_num_threads())
    control, speller = Rounded(model.shape, load_file(weights), **how), _Speller(model.tokenizer)
    cases = {a: (model.tokenizer.encode(a[0]), speller.tokens(a[1])) for a in answers}
    scored: dict[tuple[str, bytes], Json] = {}
    for batch in _batches(cases):
        advance(len(scored) / len(cases), "scoring answers")
        for answer, logits in zip(batch, _logits(control, [cases[a] for a in batch]), strict=True):
            scored[answer] = _regrets(control, speller, cases[answer], logits, limits)
    return {"answers": [scored[answer] for answer in answers]}


def _batches(cases: dict[tuple[str, bytes], Case]) -> Iterator[list[tuple[str, bytes]]]:
    """Answers of like lengths, so that the weights are unpacked once for all of them."""
    batch: list[tuple[str, bytes]] = []
    for answer in sorted(cases, key=lambda answer: sum(map(len, cases[answer]))):
        if batch and (len(batch) + 1) * sum(map(len, cases[answer])) > TOKENS_AT_ONCE:
            yield batch
            batch = []
        batch.append(answer)
    if batch:
        yield batch


def _logits(control: Rounded, cases: list[Case]) -> tuple[Tensor, ...]:
    """For each case, the logits from which each token of its answer had to be chosen."""
    hidden = control.hidden(pad_sequence([torch.tensor(p + a) for p, a in cases], batch_first=True))
    rows = [row[len(p) - 1 :][: len(a)] for row, (p, a) in zip(hidden, cases, strict=True)]
    return control.logits(torch.cat(rows)).split([*map(len, rows)])


def _regrets(
    control: Rounded, speller: "_Speller", case: Case, logits: Tensor, limits: tuple[float, float]
) -> Json:
    """The runner prints text, not tokens, and a model can spell a word in more than one way. So
    where a token looks wrong, a likelier one that fits the text takes its place.
    """
    (prompt, tokens), (usual, worst), index = case, limits, 0
    while index < len(tokens):
        if (regret := logits[index].max() - logits[index, tokens[index]]) > usual:
            rest = b"".join(map(speller.tokenizer.piece, tokens[index:]))
            fitting = [tokens[index], *speller.openings(rest)]
            better = fitting[int(logits[index, fitting].argmax())]
            if better != tokens[index]:
                tokens = tokens[:index]
                # A model that repeats one token prints what the tokenizer would merge.
                while speller.begins(rest, better):
                    tokens.append(better)
                    rest = rest.removeprefix(speller.tokenizer.piece(better))
                tokens += speller.tokens(rest)
                (logits,) = _logits(control, [(prompt, tokens)])
                continue
            if regret > worst:
                break
        index += 1
    chosen = logits.gather(1, torch.tensor(tokens, dtype=torch.long)[:, None])[:, 0]
    return {"tokens": tokens, "regrets": (logits.amax(1) - chosen).tolist()}


class _Speller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def begins(self, output: bytes, token: int) -> bool:
        return bool(piece := self.tokenizer.piece(token)) and output.startswith(piece)

    def openings(self, output: bytes) -> list[int]:
        """Each token that `output` begins with, from the longest."""
        starts = (output[:length] for length in range(min(len(output), LONGEST_PIECE), 0, -1))
        return [self._by_piece[start] for start in starts if start in self._by_piece]

    def tokens(self, output: bytes) -> list[int]:
        """Tokens that spell every byte of `output`, even where that is not valid text."""
        tokens: list[int] = []
        while output:
            text, before = output.decode(errors="ignore"), len(tokens)
            for token in self.tokenizer.encode(text):
                if not self.begins(output, token):
                    break
                tokens.append(token)
                output = output.removeprefix(self.tokenizer.piece(token))
            if len(tokens) == before:
                if not (longest := self.openings(output)[:1]):
                    return []  # no token prints this byte, so the model cannot have written it
                tokens += longest
                output = output.removeprefix(self.tokenizer.piece(tokens[-1]))
        return tokens

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return {self.tokenizer.piece(token): token for token in range(self.tokenizer.size)}
