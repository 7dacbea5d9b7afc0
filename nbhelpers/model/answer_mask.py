"""The rule by which a file keeps its own answers inside a JSON Schema.

A file sees only tokens. Nobody tells it where an answer begins: an app may send a prompt in
pieces, at any position, and the last piece may be one token. So any token that the schema forbids
leads back to the start, and the chat template's opening of an answer is made of such tokens.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbhelpers._core import CookbookError
from nbhelpers.model.json_schema import (
    DEAD,
    ByteAutomaton,
    TokenAutomaton,
    Vocabulary,
    compile_schema,
)
from nbhelpers.model.tokenizer import Tokenizer

PENALTY = -1e9  # added to a forbidden token's logit. Not minus infinity, of which samplers make NaN
MAX_TABLE_CELLS = 16_000_000  # of two bytes each
MARKER = "8675309"  # digits, which no template's filter changes


class MaskTable(NamedTuple):
    """An `AnswerMask` as a file holds it. Tokens that behave alike in every state share a class."""

    classes: NDArray[np.int32]  # [token]
    moves: NDArray[np.int16]  # [state, class]: the next state, or DEAD


class AnswerMask(TokenAutomaton):
    """Which tokens a file with a schema allows. `schema` is JSON text, and the model has `rows`."""

    def __init__(self, schema: str, tokenizer: Tokenizer, rows: int) -> None:
        automaton = compile_schema(json.loads(schema))
        if not tokenizer.is_byte_level:
            automaton = _with_an_optional_space_first(automaton)
        super().__init__(automaton, Vocabulary.of(tokenizer, rows))

        opening = tokenizer.encode(answer_opening(tokenizer))
        anchor = self._anchor_in(opening, tokenizer)
        self._never_allowed = opening[anchor]  # so it leads to the start from any state...
        self._not_at_the_start = opening[anchor + 1 :]  # ...and these stay there

    def _anchor_in(self, opening: list[int], tokenizer: Tokenizer) -> int:
        """The place of the token that an answer can best do without."""
        for place, token in reversed(list(enumerate(opening))):
            is_control_token = self.vocabulary.lengths[token] == 0
            if is_control_token or b"\n" in tokenizer.piece(token):  # no answer holds either
                return place
        # Such as the INST of `[/INST]`, which an answer can still spell in smaller pieces.
        return int(self.vocabulary.lengths[opening].argmax())

    def next_states(self, state: int) -> NDArray[np.int32]:
        """For each token, the state that it leads to, or DEAD. A stop token leads to the start."""
        states = super().next_states(state)
        states[self._never_allowed] = DEAD
        if state == self.start:
            states[self._not_at_the_start] = DEAD
        if self.byte_automaton.is_complete[state]:
            states[self.vocabulary.stop_ids] = self.start
        return states

    def after(self, state: int, token: int) -> int:
        """The state after `token`, which is the start if it was not allowed."""
        following = super().after(state, token)
        return self.start if following == DEAD else following

    def penalties(self, state: int) -> NDArray[np.float32]:
        """What the file adds to its logits in that state."""
        return np.where(self.allowed(state), np.float32(0), np.float32(PENALTY))

    def along(self, answer: Sequence[int]) -> NDArray[np.float32]:
        """The `penalties` under which each token of an answer was chosen."""
        rows = np.empty((len(answer), len(self.vocabulary.lengths)), np.float32)
        state = self.start
        for place, token in enumerate(answer):
            rows[place] = self.penalties(state)
            state = self.after(state, token)
        return rows

    def table(self) -> MaskTable:
        """Every state's moves. Raises, by the schema's keyword, if that is too much for a file."""
        import pandas as pd  # only now: every command and worker imports this module

        states = range(len(self.byte_automaton.moves))
        classes = np.zeros(len(self.vocabulary.lengths), np.int64)
        for state in states:  # each state parts the tokens that it treats differently
            classes, kinds = pd.factorize(classes * (len(states) + 1) + self.next_states(state))
            if len(states) * len(kinds) > MAX_TABLE_CELLS:
                raise CookbookError(
                    f"The schema is too large for a file: its table would be over "
                    f"{2 * MAX_TABLE_CELLS // 10**6} MB. Its largest part is "
                    f"{self.byte_automaton.largest_part}. Make that smaller."
                )
        _, one_of_each = np.unique(classes, return_index=True)
        moves = np.array([self.next_states(state)[one_of_each] for state in states], np.int16)

        reachable = np.union1d(moves[moves != DEAD], [self.start])
        if (moves[reachable] == DEAD).all(axis=1).any():
            raise CookbookError("The model has no token for a character that the schema requires.")
        return MaskTable(classes.astype(np.int32), moves)


def mask_for(schema: str, tokenizer: Tokenizer, rows: int) -> AnswerMask | None:
    """The mask of a file that is exported with `schema`, or None if that is empty."""
    return AnswerMask(schema, tokenizer, rows) if schema else None


def mask_table(schema: str, tokenizer: Tokenizer, rows: int) -> MaskTable | None:
    """What a file holds of `mask_for`'s mask."""
    return AnswerMask(schema, tokenizer, rows).table() if schema else None


def answer_opening(tokenizer: Tokenizer) -> str:
    """What the chat template writes between a question and its answer."""
    if tokenizer.thinking:
        raise CookbookError(
            "With json_schema, an answer is JSON from its first token, so the model cannot think "
            "first. Turn `thinking` off, or leave json_schema out."
        )
    _, _, opening = tokenizer.chat_prompt(MARKER).rpartition(MARKER)
    if not tokenizer.has_chat_template or not opening.strip():
        raise CookbookError(
            "json_schema needs a chat template that marks where an answer begins, and this model "
            "has none. Give one as chat_template."
        )
    if opening.rstrip().endswith("<think>"):
        raise CookbookError(
            "This model's template always opens a <think>, where json_schema would put the JSON. "
            "Give a chat_template that closes it."
        )
    return opening


def _with_an_optional_space_first(automaton: ByteAutomaton) -> ByteAutomaton:
    """A SentencePiece model begins its answers with a space, which is no part of their text."""
    after_the_space = len(automaton.moves)
    moves = np.vstack([automaton.moves, automaton.moves[0]])
    moves[0, ord(" ")] = after_the_space
    is_complete = np.append(automaton.is_complete, automaton.is_complete[0])
    return ByteAutomaton(moves, is_complete, automaton.largest_part)
