"""Is the answer right? A broken run can exit 0, so its greedy text is checked in PyTorch.

This is the last link of a chain. Converting a model held our float transformer to `transformers`,
and quantizing held the same on its integers to that. Here the file's answer is held to those.

Rounding can part two right answers, so texts are not compared. Each token's *regret* is how many
nats less likely it was than the control's first choice, given the text so far.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from nbhelpers._core import CookbookError
from nbhelpers.backends import BACKENDS
from nbhelpers.export import Program, source_model
from nbhelpers.export.artifacts import WEIGHTS_FILE
from nbhelpers.model import Tokenizer
from nbhelpers.run.generate import Deployment, Generation
from nbhelpers.workspace import Json, Workspace, digest, tool_versions

# docs/benchmarks.md has the right and the wrong runs that these lie between.
WORST_REGRET, MEAN_REGRET = 2.5, 0.6
FILLER = (
    "The river runs past the old mill, and the road follows it as far as the market. Traders "
    "come on Fridays with fruit, cloth and tools, and leave before the evening rain. "
)
DOUBTED = "another answer of this file failed"


class Verdict(NamedTuple):
    check: str  # "passed", "failed", or "unchecked" when nothing independent has seen the text
    mean_regret: float | None = None
    worst_regret: float | None = None
    reason: str = ""  # why it did not pass


def _judge(regrets: Sequence[float], overran: bool) -> Verdict:
    if not regrets:
        return Verdict("failed", reason="it is empty, or holds bytes that no token prints")
    figures = round(fmean(regrets), 3), round(max(regrets), 3)
    # In an answer of a few tokens, one close call would be most of the mean.
    if not (max(regrets) <= WORST_REGRET and sum(regrets) <= MEAN_REGRET * max(len(regrets), 4)):
        return Verdict("failed", *figures, "the file's integers would not give it")
    if overran:
        return Verdict("failed", *figures, "it runs on past the end of its turn")
    return Verdict("passed", *figures)


def check_answers(
    workspace: Workspace,
    program: Program,
    answers: Sequence[tuple[str, bytes]],
    threads: int = 0,
    quiet: bool = False,
    ignore_eos: bool = False,
) -> list[Verdict]:
    """A verdict on each (prompt, greedy output) that `program` gave."""
    if not program.weights:
        return [Verdict("unchecked", reason="a file from elsewhere has no control")] * len(answers)
    model, weights = source_model(workspace, program), workspace.open(program.weights)
    one_table = BACKENDS[program.backend].on_gpu and program.options.gpu_graph == "tuned"
    how = {"rounds_inputs": program.options.rounds_inputs, "one_table": one_table}

    def job() -> Json:
        from safetensors.torch import load_file

        from nbhelpers.quantize.integers import Rounded
        from nbhelpers.run.regret import Control

        net = Rounded(model.shape, load_file(weights.folder / WEIGHTS_FILE), **how)
        return {"answers": Control(net, model.tokenizer, MEAN_REGRET, WORST_REGRET).score(answers)}

    # Not `compute`, which would wait for the cores that a measurement holds while it checks.
    def build(_: object) -> Json:
        weights.verify()
        env = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        return workspace.in_worker("Checking in PyTorch", job, quiet=quiet, env=env)

    inputs = {"integers": weights.content_id, "model": model.content, "how": how}
    inputs |= {"answers": digest(repr(answers)), "tools": tool_versions("nbhelpers", "torch")}
    scored = workspace.make("checks", "regrets", inputs, build).facts["answers"]
    stops = set() if ignore_eos else set(model.tokenizer.eos_ids)
    # A runner does not look for a stop in the first token, which prefill makes.
    return [_judge(each["regrets"], bool(stops & set(each["tokens"][1:-1]))) for each in scored]


def marked(
    deployments: Sequence[Deployment], runs: dict[str, Generation], fault: str = ""
) -> list[Json]:
    """Each run's summary, with the verdict on its own text.

    One wrong answer fails all of its file's. A `fault` fails those of the first deployment.
    """
    verdicts = dict.fromkeys(runs, Verdict("unchecked", reason="it was sampled, not greedy"))
    for index, each in enumerate(deployments):
        own = {n: run for n, run in runs.items() if run.origin["backend"] == each.program.backend}
        greedy = {name: (run.prompt, run.output) for name, run in own.items() if run.greedy}
        found = check_answers(each.workspace, each.program, [*greedy.values()], each.cpu_threads)
        verdicts |= dict(zip(greedy, found, strict=True))
        wrong = any(verdict.check == "failed" for verdict in found)
        if why := ("" if index else fault) or (DOUBTED if wrong else ""):
            for name in (name for name in own if verdicts[name].check != "failed"):
                verdicts[name] = verdicts[name]._replace(check="failed", reason=why)
    return [
        {"name": name, **run.origin, "prompt": run.prompt, "text": run.text}
        | {"stop_reason": run.stop_reason, "metrics": run.metrics, **verdicts[name]._asdict()}
        for name, run in runs.items()
    ]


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
