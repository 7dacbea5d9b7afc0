"""One run of a runner on a target: send the prompt, stream the text, read the result."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbhelpers._core import CookbookError, Json, process, require_known, shorten
from nbhelpers._core.process import Completed
from nbhelpers.export import Program
from nbhelpers.run import gpu, runlog
from nbhelpers.run.runner import Runner
from nbhelpers.run.stream import TextStream
from nbhelpers.target import DUMP_FILE, HOST, Target
from nbhelpers.workspace import Workspace

PROMPT_FILE = "prompt.txt"
FLAGS = ("max_new_tokens", "seq_len", "temperature", "cpu_threads", "warmup", "ignore_eos")
DEFAULT_SEQ_LEN = 128  # llama_main's


class Generation(NamedTuple):
    origin: Json  # model, recipe, backend, target, runner
    prompt: str
    output: bytes  # all that was generated, with its EOS token
    text: str  # for people: no EOS token
    stop_reason: str  # "eos", "max_new_tokens", "seq_len" or "context_length"
    metrics: runlog.Metrics
    log: Path
    greedy: bool
    vulkan_libraries: Json


@dataclass
class Deployment:
    """A program and a runner on a target."""

    workspace: Workspace
    target: Target
    runner: Runner
    program: Program
    cpu_threads: int = 0  # 0 leaves the choice to the runner
    timeout_seconds: float = 1800

    def __post_init__(self) -> None:
        where = {"target": self.target.name, "runner": self.runner.name}
        self.origin = self.program.origin | where
        self.label = "{model} · {recipe} · {backend} · {target}".format_map(self.origin)

    @property
    def max_prompt_tokens(self) -> int:
        now, before = self.program.max_prompt_tokens, self.program.max_prompt_tokens_before_1_5
        return before if before != now and self.runner.predates_1_5 else now

    def send(self) -> list[str]:
        """Put on the target whatever is not there yet. Returns the command that runs it."""
        program, tokenizer = self.program, self.program.tokenizer
        self.runner.choose([program])
        for artifact in filter(None, (program.artifact, tokenizer.artifact, self.runner.artifact)):
            artifact.verify()
        files = (program.path, tokenizer.runner_path, *self.runner.binary)
        memory = program.artifact.facts.get("run_bytes", program.bytes)
        model_path, tokenizer_path, *binary = self.target.put(files, memory)
        paths = [f"--model_path={model_path}", f"--tokenizer_path={tokenizer_path}"]
        return [*(binary or process.python_module("nbhelpers.run.host_runner")), *paths]

    def generate(
        self,
        prompt: str,
        *,
        on_text: Callable[[str], None] | None = None,
        etdump: Path | None = None,
        log: Path | None = None,
        watch_libraries: bool = False,
        show: bool = False,
        **flags: float,
    ) -> Generation:
        """Run once, with `llama_main`'s `flags`. `etdump` is where to put a trace.

        `on_text` gets the text as it comes, and "" in between, so that it can raise to cancel.
        """
        count, tokenizer = self._count(prompt), self.program.tokenizer
        words = [f"--prompt_file={PROMPT_FILE}", *self._flags(count, flags)]
        stream = TextStream(tokenizer, prompt, on_text, bool(flags.get("ignore_eos")))
        log = log or self.workspace.new_log(f"run-{self.program.backend}-{self.target.name}")
        libraries: Json = {}

        def on_poll(read_maps: Callable[[], str]) -> None:
            stream.add(b"")
            # Asking a phone disturbs its timing, and its one driver is certain once seen.
            if watch_libraries and (len(libraries) < 2 or self.target.name == HOST):
                libraries.update(gpu.vulkan_libraries(read_maps()))

        with tempfile.TemporaryDirectory(prefix="nbhelpers-") as folder:
            Path(folder, PROMPT_FILE).write_bytes(tokenizer.for_runner(prompt).encode())
            argv = [*self.send(), *words, *[f"--etdump_path={DUMP_FILE}"] * bool(etdump)]
            how: Json = {"timeout": self.timeout_seconds, "log": log, "on_stdout": stream.add}
            try:
                result = self.target.run(argv, Path(folder), on_poll, show=show, **how)
                output, metrics = _read(result, stream, count)
                if etdump:
                    _keep_dump(Path(folder, DUMP_FILE), etdump)
            except CookbookError as error:
                where = f"\nLog: {shorten(log)}" if log.exists() else ""
                raise CookbookError(f"The run failed. {error}{where}") from error
        reason, greedy = self._stop_reason(output, metrics, flags), not flags.get("temperature")
        return Generation(
            self.origin, prompt, output, stream.text, reason, metrics, log, greedy, libraries
        )

    def _count(self, prompt: str) -> int:
        if (count := self.program.count_prompt(prompt)) > (limit := self.max_prompt_tokens):
            raise CookbookError(
                f"The prompt has {count:,} tokens. A runner from before ExecuTorch 1.5 gives "
                f"garbage beyond {limit:,} with this file. Use a newer one, or export with a "
                f"prefill_chunk of {limit}."
            )
        return count

    def _flags(self, count: int, given: Json) -> list[str]:
        """With the count of new tokens spelled out.

        When a file's chunk is shorter than its context, the runner leaves the prompt out of its
        sums: it would run past `seq_len`, and fail when the KV cache is full.
        """
        flags: Json = {"temperature": 0.0, "cpu_threads": self.cpu_threads or None}
        flags |= {require_known("flag", name, FLAGS): value for name, value in given.items()}
        if flags.get("seq_len") is not None and flags["seq_len"] <= count:
            raise CookbookError(f"seq_len includes the prompt's {count} tokens. Make it larger.")
        wanted = flags.get("max_new_tokens") or (flags.get("seq_len") or DEFAULT_SEQ_LEN) - count
        flags["max_new_tokens"] = max(1, min(wanted, self.program.context_length - count))
        return [f"--{name}={value + 0}" for name, value in flags.items() if value is not None]

    def _stop_reason(self, output: bytes, metrics: runlog.Metrics, flags: Json) -> str:
        eos = tuple(text.encode() for text in self.program.tokenizer.eos_texts)
        if output.endswith(eos) and not flags.get("ignore_eos"):
            return "eos"
        tokens = (metrics["prompt_tokens"] or 0) + (metrics["generated_tokens"] or 0) + 1
        if tokens >= self.program.context_length:
            return "context_length"
        return "max_new_tokens" if flags.get("max_new_tokens") else "seq_len"


def _read(result: Completed, stream: TextStream, count: int) -> tuple[bytes, runlog.Metrics]:
    """The output and the metrics of a run that read the prompt as we did, and ended well."""
    output, summary = stream.finish()
    # The prompt and the answer are left out, so that they cannot pass for log lines.
    reading = runlog.read(result.stderr + summary.decode(errors="replace"), result.returncode)
    if stream.after_prompt() is None and not result.returncode:
        raise CookbookError("The runner did not echo the prompt. Use a llama_main of 1.4 or newer.")
    if reading.failure:
        raise CookbookError(reading.failure)
    if (counted := reading.metrics["prompt_tokens"]) != count:
        raise CookbookError(
            f"The runner split the prompt into {counted} tokens, not {count}, so the model read "
            "something else. Use a runner that 03_build made."
        )
    return output, reading.metrics


def _keep_dump(written: Path, destination: Path) -> None:
    if not (written.is_file() and written.stat().st_size):
        raise CookbookError(
            "The runner exited normally, but no ETDump was written. One without tracing "
            "accepts --etdump_path and ignores it: use the tracing runner that 03_build makes."
        )
    shutil.move(written, destination)
