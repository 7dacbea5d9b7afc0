"""Score generated text under the reference model: the transformer on a file's quantized weights."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from nbhelpers._core import advance
from nbhelpers.model import Shape, Tokenizer
from nbhelpers.model.answer_mask import AnswerMask
from nbhelpers.model.transformer import Transformer, states
from nbhelpers.quantize.file_weights import file_weights
from nbhelpers.quantize.precision import FREQUENT, Precision
from nbhelpers.quantize.weights import QuantizedTransformer

LONGEST_PIECE = 64  # bytes
TokensAndRegrets = tuple[list[int], list[float]]


class ReferenceModel(QuantizedTransformer):
    """A file's `QuantizedTransformer`. Every answer needs the output layers, so it keeps them."""

    def __init__(self, shape: Shape, path: Path, precision: Precision, rounds_inputs: bool) -> None:
        super().__init__(shape, file_weights(shape, load_file(path), precision), rounds_inputs)
        self._unpacked: dict[str, Tensor] = {}

    def matrix(self, name: str) -> Tensor:
        """A layer's weights as floats."""
        if name not in ("output", FREQUENT):
            return super().matrix(name)
        if name not in self._unpacked:
            self._unpacked[name] = super().matrix(name)
        return self._unpacked[name]


class Scorer:
    """Finds the tokens behind a runner's output, and the regret of each under `reference`.

    A token with a regret over `doubtful` may have been misread. After one over `hopeless`, the
    answer has failed, and the rest is not searched for better readings. A file with a JSON Schema
    chose among the tokens that its `mask` allows, and so must the reference model.
    """

    def __init__(
        self,
        reference: Transformer,
        tokenizer: Tokenizer,
        doubtful: float,
        hopeless: float,
        mask: AnswerMask | None = None,
    ) -> None:
        self.mask = mask
        self.reference, self.tokenizer = reference, tokenizer
        self.doubtful, self.hopeless = doubtful, hopeless

    @torch.no_grad()
    def score(self, answers: Sequence[tuple[str, bytes]]) -> list[TokensAndRegrets]:
        """For each (prompt, output), the output's tokens and their regrets."""
        distinct = list(dict.fromkeys(answers))
        cases = [(self.tokenizer.encode(prompt), self._spell(text)) for prompt, text in distinct]
        hidden_states = states(self.reference, cases)
        scored = {}
        for index, (prompt, tokens) in enumerate(cases):
            advance(index / len(cases), "scoring answers")
            logits = self._logits(hidden_states[index], tokens)
            scored[distinct[index]] = self._regrets(prompt, tokens, logits)
        return [scored[answer] for answer in answers]

    def _logits(self, hidden: Tensor, tokens: list[int]) -> Tensor:
        logits = self.reference.logits(hidden)
        return logits + torch.from_numpy(self.mask.along(tokens)) if self.mask else logits

    def _regrets(self, prompt: list[int], tokens: list[int], logits: Tensor) -> TokensAndRegrets:
        """The runner prints text, not tokens, and a model can spell a word in more than one way. So
        where a token looks wrong, a likelier one that fits the text takes its place.
        """
        index = 0
        while index < len(tokens):
            regret = logits[index].max() - logits[index, tokens[index]]
            if regret > self.doubtful:
                respelled = self._respell(tokens[index:], logits[index])
                if respelled is not None:
                    tokens = tokens[:index] + respelled
                    (hidden,) = states(self.reference, [(prompt, tokens)])
                    logits = self._logits(hidden, tokens)
                    continue
                if regret > self.hopeless:
                    break
            index += 1
        chosen = logits[range(len(tokens)), tokens]
        return tokens, (logits.amax(1) - chosen).tolist()

    def _respell(self, tokens: list[int], first_logits: Tensor) -> list[int] | None:
        """The same text, begun with the likeliest token that fits. None if it begins so already."""
        text = b"".join(self.tokenizer.piece(token) for token in tokens)
        fitting = [tokens[0], *self._openings(text)]
        likeliest = fitting[int(first_logits[fitting].argmax())]
        if likeliest == tokens[0]:
            return None
        # A model that repeats one token prints what the tokenizer would merge.
        repeats, rest = self._take(text, repeat(likeliest))
        return repeats + self._spell(rest)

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
            piece = self.tokenizer.piece(token)
            if not piece or not output.startswith(piece):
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
