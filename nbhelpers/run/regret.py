"""Score generated text under the transformer on the file's integers. Runs in a worker."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import repeat

import torch
from torch import Tensor

from nbhelpers._core import Json, advance
from nbhelpers.model import Tokenizer
from nbhelpers.model.transformer import Transformer, states

LONGEST_PIECE = 64


class Control:
    """A token with over `usual` regret may be misread, and after one over `worst` all is lost."""

    def __init__(self, net: Transformer, tokenizer: Tokenizer, usual: float, worst: float) -> None:
        self.net, self.tokenizer, self.usual, self.worst = net, tokenizer, usual, worst
        # The output layer and its finer rows are then unpacked once for all answers.
        net.matrix = lru_cache(2)(net.matrix)  # type: ignore[method-assign]

    @torch.no_grad()
    def score(self, answers: Sequence[tuple[str, bytes]]) -> list[Json]:
        """For each (prompt, output), its tokens and their regrets."""
        cases = {each: (self.tokenizer.encode(each[0]), self._spell(each[1])) for each in answers}
        scored: dict[tuple[str, bytes], Json] = {}
        for answer, hidden in zip(cases, states(self.net, [*cases.values()]), strict=True):
            advance(len(scored) / len(cases), "scoring answers")
            scored[answer] = self._regrets(*cases[answer], self.net.logits(hidden))
        return [scored[answer] for answer in answers]

    def _regrets(self, prompt: list[int], tokens: list[int], logits: Tensor) -> Json:
        """The runner prints text, not tokens, and a model can spell a word in more than one way. So
        where a token looks wrong, a likelier one that fits the text takes its place.
        """
        index = 0
        while index < len(tokens):
            if (regret := logits[index].max() - logits[index, tokens[index]]) > self.usual:
                rest = b"".join(map(self.tokenizer.piece, tokens[index:]))
                fitting = [tokens[index], *self._openings(rest)]
                if (better := fitting[int(logits[index, fitting].argmax())]) != tokens[index]:
                    # A model that repeats one token prints what the tokenizer would merge.
                    repeats, rest = self._take(rest, repeat(better))
                    tokens = tokens[:index] + repeats + self._spell(rest)
                    logits = self.net.logits(*states(self.net, [(prompt, tokens)]))
                    continue
                if regret > self.worst:
                    break
            index += 1
        chosen = logits[range(len(tokens)), tokens]
        return {"tokens": tokens, "regrets": (logits.amax(1) - chosen).tolist()}

    def _spell(self, output: bytes) -> list[int]:
        """Tokens that spell every byte of `output`, even where that is not valid text."""
        tokens: list[int] = []
        while output:
            usual = self.tokenizer.encode(output.decode(errors="ignore"))
            taken, output = self._take(output, usual)
            if not taken:
                taken, output = self._take(output, self._openings(output)[:1])
            if not taken:
                return []  # no token prints this byte, so the model cannot have written it
            tokens += taken
        return tokens

    def _take(self, output: bytes, tokens: Iterable[int]) -> tuple[list[int], bytes]:
        """As many of `tokens` as `output` begins with, and what is left of it."""
        taken = []
        for token in tokens:
            if not (piece := self.tokenizer.piece(token)) or not output.startswith(piece):
                break
            taken.append(token)
            output = output.removeprefix(piece)
        return taken, output

    def _openings(self, output: bytes) -> list[int]:
        """Each token that `output` begins with, from the longest."""
        starts = (output[:length] for length in range(min(len(output), LONGEST_PIECE), 0, -1))
        return [self._by_piece[start] for start in starts if start in self._by_piece]

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return {self.tokenizer.piece(token): token for token in range(self.tokenizer.size)}
