"""Measure speed: exact lengths, a warm-up, interleaved repeats, and an eye on the temperature."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbhelpers import quality
from nbhelpers._core import CookbookError, Progress
from nbhelpers.compare import results
from nbhelpers.export.recipes import LINEARS
from nbhelpers.run.check import check_answers, exact_prompt
from nbhelpers.run.generate import Deployment
from nbhelpers.target import HOST, Target
from nbhelpers.workspace import Json, safe_name, tool_versions, unique_name

POLL_SECONDS = 5
# A resumed measurement skips only the samples that agree with it on all of these.
SAME_WORK = (
    *("program_sha256", "target", "runner", "cpu_threads"),
    *("prompt_length", "generation_length"),
)


@dataclass(frozen=True)
class Protocol:
    prompt_lengths: Sequence[int] = (128,)
    generation_length: int = 64
    repeats: int = 5
    cool_celsius: float = 35
    settle_seconds: float = 120


def settle(target: Target, cool_celsius: float, limit_seconds: float) -> Json:
    """Wait until the target is cool, or for the time limit. Returns the state that it is in."""
    start = time.monotonic()
    while True:
        now, waited = target.conditions(), time.monotonic() - start
        cool = (now.temperature_c or 0) <= cool_celsius and not now.throttled
        if cool or waited >= limit_seconds:
            waiting = {"settled": cool, "waited_seconds": round(waited, 1)}
            return vars(now) | {"throttled": now.throttled} | waiting
        time.sleep(min(POLL_SECONDS, limit_seconds - waited))


def origin_of(deployment: Deployment, participant: str) -> Json:
    program, device = deployment.program, deployment.target.describe()
    options = program.artifact.facts.get("options", {})
    settings = ("quantization", "fp16", "group_size", "context_length")
    return {
        "participant": participant,
        **deployment.origin,
        "device": device["chip"] if deployment.target.name == HOST else device["model"],
        "chip": device["chip"],
        **{name: options.get(name) for name in settings},
        "prefill_chunk": program.options.chunk(program.backend) if options else None,
        "program_sha256": program.sha256,
        "program_bytes": program.bytes,
        "weight_bytes": program.contents["bytes"][LINEARS],
        "cpu_threads": deployment.cpu_threads,
        **{f"{name}_version": v for name, v in tool_versions("nbhelpers", "executorch").items()},
    }


def schedule(configurations: Sequence[Any], repeats: int) -> list[tuple[int, Any]]:
    """Rounds in which each configuration runs once, shuffled so that none always runs hottest."""
    shuffler = random.Random(0)
    rounds = (shuffler.sample(configurations, len(configurations)) for _ in range(repeats))
    return [(repeat, each) for repeat, order in enumerate(rounds) for each in order]


def measure(
    deployments: Sequence[Deployment],
    protocol: Protocol,
    measurement_id: str = "",
    participant: str = "",
) -> str:
    """Append samples to the results, and return their id. Given an id, take only what it lacks.

    The first deployment of each back end is stored as the `exported` one, which a gate judges.
    """
    measurement_id = safe_name(measurement_id or unique_name())
    workspace, target = deployments[0].workspace, deployments[0].target
    path = results.path_in(workspace)
    configurations = [
        _Configuration(deployment, length, protocol, participant)
        for deployment in deployments
        for length in protocol.prompt_lengths
    ]
    exported = {d.program.backend: d.program.sha256 for d in reversed(deployments)}.values()
    results.append(path, [])  # a half line is set aside now, and a bad one refused before any work
    with workspace.lock(f"measurement-{measurement_id}"):
        done = Counter(
            tuple(map(sample.get, SAME_WORK))
            for sample in results.read(path)
            if sample.get("measurement_id") == measurement_id and not sample.get("error")
        )
        turns = [(n, c) for n, c in schedule(configurations, protocol.repeats) if n >= done[c.key]]
        for deployment in deployments:
            deployment.send()
        # This is heavy work on the host, which would wait for our own lock below.
        kl = {d.program.sha256: quality.standard_kl(workspace, d.program) for d in deployments}
        with target.exclusive():
            cool_celsius = protocol.cool_celsius
            for repeat, configuration in Progress(turns, desc="Measuring", unit=" runs"):
                sample = configuration.sample(cool_celsius)
                if not (sample["settled"] or sample["throttled"]):
                    # In a warm room, it would wait in vain before every sample.
                    cool_celsius = sample["temperature_c"]
                file = sample["program_sha256"]
                sample |= {"kl": kl[file], "repeat": repeat, "exported": file in exported}
                results.append(path, [results.new_sample(measurement_id=measurement_id, **sample)])
    return measurement_id


class _Configuration:
    def __init__(self, deployment: Deployment, length: int, protocol: Protocol, who: str) -> None:
        program, new = deployment.program, protocol.generation_length
        if length + new > program.context_length:
            raise CookbookError(
                f"A prompt of {length} and {new} new tokens do not fit a context of "
                f"{program.context_length}. Shorten one, or export a longer context."
            )
        self.deployment, self.protocol = deployment, protocol
        self._checks: dict[bytes, str] = {}
        self.prompt = exact_prompt(program.tokenizer, length)
        self.origin = origin_of(deployment, who)
        self.origin |= {"prompt_length": length, "generation_length": new}
        self.key = tuple(map(self.origin.get, SAME_WORK))

    def sample(self, cool_celsius: float) -> Json:
        here, new = self.deployment, self.protocol.generation_length
        before = settle(here.target, cool_celsius, self.protocol.settle_seconds)
        run = here.generate(self.prompt, max_new_tokens=new, ignore_eos=True, warmup=True)
        after = here.target.conditions()
        if run.metrics["generated_tokens"] != new - 1:
            raise CookbookError("The runner ignored --ignore_eos. Use one that 03_build made.")
        if run.output not in self._checks:
            given = here.workspace, here.program, [(self.prompt, run.output)], here.cpu_threads
            (verdict,) = check_answers(*given, quiet=True, ignore_eos=True)
            self._checks[run.output] = verdict.check
        repeatable = len(self._checks) == 1  # greedy runs must agree with each other too
        return (self.origin | run.metrics | before) | {
            "temperature_after_c": after.temperature_c,
            "throttled": before["throttled"] or after.throttled,
            "check": self._checks[run.output] if repeatable else "failed",
            "text": run.text[:200],
        }
