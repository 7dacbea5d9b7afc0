"""Is the answer right? A broken GPU run exits 0, so its greedy text is checked on the CPU.

Rounding can part two right answers, so texts are not compared. Each token's *regret* is how many
nats less likely it was than the control's first choice, given the text so far.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from statistics import fmean

from nbhelpers._core.errors import CookbookError
from nbhelpers.export import Program, control_for
from nbhelpers.model import Tokenizer
from nbhelpers.run.generate import Generation
from nbhelpers.workspace import Json, Workspace

# docs/benchmarks.md has the right and the wrong runs that these lie between.
WORST_REGRET, MEAN_REGRET = 2.5, 0.6
FILLER = (
    "The river runs past the old mill, and the road follows it as far as the market. Traders "
    "come on Fridays with fruit, cloth and tools, and leave before the evening rain. "
)


@dataclass(frozen=True)
class Verdict:
    check: str  # "passed", "failed", or "unchecked" when there is no control
    mean_regret: float | None = None
    worst_regret: float | None = None

    @classmethod
    def of(cls, regrets: Sequence[float]) -> "Verdict":
        if not regrets:
            return cls("failed")
        mean, worst = fmean(regrets), max(regrets)
        # In an answer of a few tokens, one close call would be most of the mean.
        passed = worst <= WORST_REGRET and sum(regrets) <= MEAN_REGRET * max(len(regrets), 4)
        return cls("passed" if passed else "failed", round(mean, 3), round(worst, 3))


def check_answers(
    workspace: Workspace,
    program: Program,
    answers: Sequence[tuple[str, bytes]],
    threads: int = 0,
    quiet: bool = False,
) -> list[Verdict]:
    """A verdict on each (prompt, greedy output) that `program` gave."""
    control = control_for(workspace, program)
    if control is None:
        return [Verdict("unchecked") for _ in answers]
    job = partial(_regrets, control, answers, threads)
    result = workspace.in_worker("Checking on the CPU", job, quiet=quiet)
    return [Verdict.of(regrets) for regrets in result["regrets"]]


def _regrets(control: Program, answers: Sequence[tuple[str, bytes]], threads: int) -> Json:
    from nbhelpers.run.regret import judge

    return judge(control, answers, MEAN_REGRET, threads)


def marked(runs: dict[str, Generation], verdicts: list[Verdict], consistent: bool) -> list[Json]:
    """Each run with its verdict. A back end that is wrong once, or not `consistent`, fails all."""
    rows = [
        {"name": name, **run.summary(), **asdict(verdict)}
        for (name, run), verdict in zip(runs.items(), verdicts, strict=True)
    ]
    wrong = {row["backend"] for row in rows if row["check"] == "failed"}
    wrong |= set() if consistent else {rows[0]["backend"]}
    return [row | {"check": "failed"} if row["backend"] in wrong else row for row in rows]


def long_prompt(program: Program, question: str) -> str:
    """A chat prompt that fills one prefill chunk and runs into the next, where the file allows."""
    tokenizer, chunk = program.tokenizer, program.contents["tokens_per_call"]
    wanted = min(chunk + 32, program.max_prompt_tokens - 16)
    spare = wanted - len(tokenizer.encode(tokenizer.chat_prompt(f"\n\n{question}")))
    return tokenizer.chat_prompt(f"{_filler(tokenizer, spare)}\n\n{question}".lstrip())


def exact_prompt(tokenizer: Tokenizer, length: int) -> str:
    """Plain text of exactly `length` tokens."""
    for filled in range(length, max(length - 4, -1), -1):
        prompt = tokenizer.plain_prompt(_filler(tokenizer, filled))
        if len(tokenizer.encode(prompt)) == length:
            return prompt
    raise CookbookError(f"No prompt of exactly {length} tokens was found. Try {length + 1}.")


def _filler(tokenizer: Tokenizer, tokens: int) -> str:
    return tokenizer.decode(tokenizer.encode(FILLER * (tokens // 20 + 1))[: max(tokens, 0)])
