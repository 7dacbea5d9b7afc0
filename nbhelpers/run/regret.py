"""Score generated text under a CPU program's logits. Runs in a worker."""

from collections.abc import Iterable, Sequence

from nbhelpers._core.upstream import use_threads
from nbhelpers._core.worker import advance
from nbhelpers.export import Program
from nbhelpers.model import Tokenizer, spelling
from nbhelpers.run.logits import Engine
from nbhelpers.workspace import Json

CANDIDATES = 50


def judge(program: Program, cases: Sequence[tuple[str, bytes]], limit: float, threads: int) -> Json:
    use_threads(threads)
    engine, tokenizer = Engine(str(program.path)), program.tokenizer
    results: list[list[float]] = []
    for text, output in cases:
        advance(len(results) / len(cases), "scoring answers")
        prompt = tokenizer.encode(text)
        room = program.context_length - len(prompt)
        # The runner prints text, not tokens. Read it as the tokenizer would; if that looks wrong,
        # also as the model would, since a model can spell a word in more than one way.
        tokens = tokenizer.encode(output.decode(errors="ignore"))[:room]
        steps = zip(engine.follow(prompt, tokens), tokens, strict=False)
        regrets = [float(logits.max() - logits[token]) for logits, token in steps]
        if max(regrets, default=0) > limit and tokenizer.is_byte_level:
            respelled = _likeliest_spelling(engine, tokenizer, prompt, output, room)
            regrets = min(regrets, respelled or regrets, key=max)
        results.append(regrets)
    return {"regrets": results}


def _likeliest_spelling(
    engine: Engine, tokenizer: Tokenizer, prompt: list[int], output: bytes, room: int
) -> list[float] | None:
    def first_match(candidates: Iterable[int]) -> tuple[int, bytes] | None:
        for token in candidates:
            piece = spelling.to_bytes(tokenizer.backend.id_to_token(token) or "")
            if piece and output.startswith(piece):
                return token, piece
        return None

    logits, regrets = engine.feed(prompt, 0), []
    for position in range(len(prompt), len(prompt) + room):
        if not (match := first_match(logits.topk(CANDIDATES).indices.tolist())):
            return None
        token, piece = match
        regrets.append(float(logits.max() - logits[token]))
        if not (output := output.removeprefix(piece)):
            break
        logits = engine.feed([token], position)
    return regrets
