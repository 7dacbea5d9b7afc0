"""Is the answer right? A broken run can exit 0, so its greedy text is checked in PyTorch.

This is the last link of a chain. Converting a model held our float transformer to `transformers`,
and quantizing held the same on its integers to that. Here the file's answer is held to those.

Rounding can part two right answers, so texts are not compared. Each token's *regret* is how many
nats less likely it was than the control's first choice, given the text so far.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean

from nbhelpers._core.errors import CookbookError
from nbhelpers.backends import BACKENDS
from nbhelpers.export import Options, Program, source_model
from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.model import Model, Tokenizer
from nbhelpers.run.generate import Deployment, Generation
from nbhelpers.workspace import Artifact, Json, Workspace, digest, tool_versions

# docs/benchmarks.md has the right and the wrong runs that these lie between.
WORST_REGRET, MEAN_REGRET = 2.5, 0.6
FILLER = (
    "The river runs past the old mill, and the road follows it as far as the market. Traders "
    "come on Fridays with fruit, cloth and tools, and leave before the evening rain. "
)


DOUBTED = "another answer of this file failed"
Answers = Sequence[tuple[str, bytes]]  # each a prompt, and all that was generated after it


@dataclass(frozen=True)
class Verdict:
    check: str  # "passed", "failed", or "unchecked" when nothing independent has seen the text
    mean_regret: float | None = None
    worst_regret: float | None = None
    reason: str = ""  # why it did not pass

    @classmethod
    def of(cls, regrets: Sequence[float], overran: bool = False) -> "Verdict":
        if not regrets:
            return cls("failed", reason="it is empty, or holds bytes that no token prints")
        figures = round(fmean(regrets), 3), round(max(regrets), 3)
        # In an answer of a few tokens, one close call would be most of the mean.
        if not (
            max(regrets) <= WORST_REGRET and sum(regrets) <= MEAN_REGRET * max(len(regrets), 4)
        ):
            return cls("failed", *figures, "the file's integers would not give it")
        if overran:
            return cls("failed", *figures, "it runs on past the end of its turn")
        return cls("passed", *figures)


def check_answers(
    workspace: Workspace,
    program: Program,
    answers: Answers,
    threads: int = 0,
    quiet: bool = False,
    ignore_eos: bool = False,
) -> list[Verdict]:
    """A verdict on each (prompt, greedy output) that `program` gave."""
    if "weights" not in program.artifact.facts:
        return [
            Verdict("unchecked", reason="a file from elsewhere has no control") for _ in answers
        ]
    model, weights = source_model(workspace, program), program.artifact.facts["weights"]
    control = Control(model, workspace.open(weights), program.options, program.backend)
    return control.check(workspace, answers, threads, quiet, ignore_eos)


@dataclass(frozen=True)
class Control:
    """The transformer in PyTorch, on the integers that a back end's file was made from."""

    model: Model
    weights: Artifact
    options: Options
    backend: str

    def check(
        self,
        workspace: Workspace,
        answers: Answers,
        threads: int = 0,
        quiet: bool = False,
        ignore_eos: bool = False,
    ) -> list[Verdict]:
        one_table = BACKENDS[self.backend].on_gpu and self.options.gpu_graph == "tuned"
        how = {"rounds_inputs": self.options.mode.rounds_inputs, "one_table": one_table}
        job = partial(_score, self.model, self.weights, how, answers, threads)

        def build(_: object) -> Json:
            self.weights.verify()
            return workspace.in_worker("Checking in PyTorch", job, quiet=quiet)

        inputs = {
            "integers": self.weights.content_id,
            "model": self.model.content,
            "answers": digest([(prompt, output.hex()) for prompt, output in answers]),
            "how": how,
            "tools": tool_versions("nbhelpers", "torch"),
        }
        scored = workspace.make("checks", "regrets", inputs, build).facts["answers"]
        stops = set() if ignore_eos else set(self.model.tokenizer.eos_ids)
        # A runner does not look for a stop in the first token, which prefill makes.
        return [Verdict.of(s["regrets"], bool(stops & set(s["tokens"][1:-1]))) for s in scored]


def _score(model: Model, weights: Artifact, how: Json, answers: Answers, threads: int) -> Json:
    from nbhelpers.run.regret import score

    limits = MEAN_REGRET, WORST_REGRET
    return score(model, weights.folder / WEIGHTS_FILE, how, answers, limits, threads)


def marked(
    deployments: Sequence[Deployment],
    runs: dict[str, Generation],
    threads: int = 0,
    fault: str = "",
) -> list[Json]:
    """Each run's summary, with the verdict on its own text.

    One wrong answer fails all of its file's. A `fault` fails those of the first deployment.
    """
    verdicts = dict.fromkeys(runs, Verdict("unchecked", reason="it was sampled, not greedy"))
    for index, deployment in enumerate(deployments):
        program = deployment.program
        own = {n: run for n, run in runs.items() if run.origin["backend"] == program.backend}
        greedy = {name: (run.prompt, run.output) for name, run in own.items() if run.greedy}
        found = check_answers(deployment.workspace, program, [*greedy.values()], threads)
        verdicts |= dict(zip(greedy, found, strict=True))
        wrong = any(verdict.check == "failed" for verdict in found)
        if why := ("" if index else fault) or (DOUBTED if wrong else ""):
            for name in (name for name in own if verdicts[name].check != "failed"):
                verdicts[name] = replace(verdicts[name], check="failed", reason=why)
    return [{"name": name, **run.summary(), **asdict(verdicts[name])} for name, run in runs.items()]


def require_passed(rows: Sequence[Json]) -> None:
    for row in (row for row in rows if row["check"] == "failed" and row["reason"] != DOUBTED):
        remedy = "Export again into a new workspace, or try another runner."
        if BACKENDS[row["backend"]].on_gpu:
            remedy = "Try `-p backend xnnpack`, no fp16, a smaller prefill_chunk or a newer driver."
        raise CookbookError(
            "An answer of {model} · {recipe} · {backend} · {target} failed its check, so its speed "
            "means nothing. The link from the integers to the file's answer broke at {name!r}: "
            "{reason}. ".format_map(row)
            + remedy
        )


def long_prompt(deployment: Deployment, question: str) -> str:
    """A chat prompt that fills one prefill chunk and runs into the next, where the file allows."""
    tokenizer, chunk = deployment.program.tokenizer, deployment.program.contents["tokens_per_call"]
    wanted = min(chunk + 32, deployment.max_prompt_tokens - 16)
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
