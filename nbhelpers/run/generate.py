"""One run of a runner on a target: send the prompt, stream the text, read the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.process import Completed
from nbhelpers.export import Program
from nbhelpers.run import gpu, runlog
from nbhelpers.run.runner import Runner
from nbhelpers.run.stream import TextStream
from nbhelpers.target import HOST, Target, Upload, Watch
from nbhelpers.workspace import Json, Workspace

PROMPT_FILE, DUMP_FILE = "prompt.txt", "run.etdump"
DEFAULT_SEQ_LEN = 128  # llama_main's


@dataclass(frozen=True)
class Settings:
    """`llama_main`'s flags. Those left as None are not passed."""

    max_new_tokens: int | None = None
    seq_len: int | None = None
    temperature: float = 0.0
    cpu_threads: int | None = None
    warmup: bool | None = None
    ignore_eos: bool | None = None

    def within(self, context_length: int, prompt_tokens: int) -> "Settings":
        """The same settings, with the count of new tokens spelled out.

        When a file's chunk is shorter than its context, the runner leaves the prompt out of its
        sums: it would run past `seq_len`, and fail when the KV cache is full.
        """
        if self.seq_len is not None and self.seq_len <= prompt_tokens:
            raise CookbookError(
                f"seq_len includes the prompt's {prompt_tokens} tokens. Make it larger."
            )
        wanted = self.max_new_tokens or (self.seq_len or DEFAULT_SEQ_LEN) - prompt_tokens
        return replace(self, max_new_tokens=max(1, min(wanted, context_length - prompt_tokens)))

    def flags(self) -> list[str]:
        return [f"--{name}={value + 0}" for name, value in vars(self).items() if value is not None]


@dataclass(frozen=True)
class Generation:
    origin: Json  # model, recipe, backend, target, runner
    prompt: str
    output: bytes  # all that was generated, with its EOS token
    text: str  # for people: no EOS token
    stop_reason: str  # "eos", "max_new_tokens", "seq_len" or "context_length"
    metrics: runlog.Metrics
    log: Path
    greedy: bool
    vulkan_libraries: Json

    def summary(self) -> Json:
        names = ("prompt", "text", "stop_reason", "metrics")
        return {**self.origin, **{name: getattr(self, name) for name in names}}


@dataclass(frozen=True)
class Deployment:
    """A program and a runner on a target."""

    workspace: Workspace
    target: Target
    runner: Runner
    program: Program
    cpu_threads: int = 0  # 0 leaves the choice to the runner
    timeout_seconds: float = 1800

    @property
    def origin(self) -> Json:
        return {**self.program.origin, "target": self.target.name, "runner": self.runner.name}

    @property
    def label(self) -> str:
        return "{model} · {recipe} · {backend} · {target}".format_map(self.origin)

    @property
    def max_prompt_tokens(self) -> int:
        if self.runner.predates_1_5:
            return self.program.max_prompt_tokens_before_1_5
        return self.program.max_prompt_tokens

    def send(self) -> list[str]:
        """Put on the target whatever is not there yet. Returns the command that runs it."""
        program, tokenizer = self.program, self.program.tokenizer
        self.runner.choose([program])
        for artifact in filter(None, (program.artifact, tokenizer.artifact, self.runner.artifact)):
            artifact.verify()
        uploads = [
            Upload(program.path, program.sha256),
            Upload(tokenizer.runner_path, tokenizer.artifact.sha256(tokenizer.runner_path.name)),
            *self.runner.uploads,
        ]
        memory = program.artifact.facts.get("run_bytes", program.bytes)
        model_path, tokenizer_path, *binary = self.target.put(uploads, memory)
        paths = [f"--model_path={model_path}", f"--tokenizer_path={tokenizer_path}"]
        return [*self.runner.command(binary), *paths]

    def generate(
        self,
        prompt: str,
        *,
        on_text: Callable[[str], None] | None = None,
        etdump: Path | None = None,
        watch_libraries: bool = False,
        show: bool = False,
        keep_log: bool = True,
        **flags: float,
    ) -> Generation:
        """Run once. `flags` are the fields of `Settings`; `etdump` is where to put a trace.

        `on_text` gets the text as it comes, and "" in between, so that it can raise to cancel.
        """
        count = self._count(prompt)
        settings = Settings(**{"cpu_threads": self.cpu_threads or None, **flags})  # type: ignore[arg-type]
        run_flags = settings.within(self.program.context_length, count).flags()
        stream = TextStream(self.program.tokenizer, prompt, on_text, bool(settings.ignore_eos))
        libraries: Json = {}

        def on_poll(read_maps: Callable[[], str]) -> None:
            stream.add(b"")
            # Asking a phone disturbs its timing, and its one driver is certain once seen.
            if watch_libraries and (len(libraries) < 2 or self.target.name == HOST):
                libraries.update(gpu.vulkan_libraries(read_maps()))

        log = self.workspace.new_log(f"run-{self.program.backend}-{self.target.name}")
        with _logged(log, keep_log):
            watch = Watch(self.timeout_seconds, log, stream.add, on_poll, show)
            result = self._run(prompt, run_flags, etdump, watch)
            output, metrics = _read(result, stream, count)
        reason, greedy = self._stop_reason(output, metrics, settings), not settings.temperature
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

    def _run(self, prompt: str, flags: list[str], etdump: Path | None, watch: Watch) -> Completed:
        files = {PROMPT_FILE: self.program.tokenizer.for_runner(prompt).encode()}
        with self.target.in_use():
            argv = [*self.send(), f"--prompt_file={PROMPT_FILE}", *flags]
            argv += [f"--etdump_path={DUMP_FILE}"] if etdump else []
            with self.target.scratch(files) as folder:
                result = self.target.run(argv, folder, watch)
                dumped = etdump and self.target.fetch(f"{folder}/{DUMP_FILE}", etdump)
        if etdump and result.exit_code == 0 and not (dumped and etdump.stat().st_size):
            raise CookbookError(
                "The runner exited normally, but no ETDump was written. One without tracing "
                "accepts --etdump_path and ignores it: use the tracing runner that 03_build makes."
            )
        return result

    def _stop_reason(self, output: bytes, metrics: runlog.Metrics, settings: Settings) -> str:
        eos = tuple(text.encode() for text in self.program.tokenizer.eos_texts)
        if output.endswith(eos) and not settings.ignore_eos:
            return "eos"
        tokens = (metrics["prompt_tokens"] or 0) + (metrics["generated_tokens"] or 0) + 1
        if tokens >= self.program.context_length:
            return "context_length"
        return "max_new_tokens" if settings.max_new_tokens else "seq_len"


@contextmanager
def _logged(log: Path, keep: bool) -> Iterator[None]:
    """Point a failure to what the runner had written by then, and keep that log in any case."""
    try:
        yield
    except CookbookError as error:
        keep = True
        if log.exists():
            error.args = (f"{error}\nLog: {shorten(log)}",)
        raise
    finally:
        if not keep:
            log.unlink(missing_ok=True)


def _read(result: Completed, stream: TextStream, count: int) -> tuple[bytes, runlog.Metrics]:
    """The output and the metrics of a run that read the prompt as we did, and ended well."""
    output, summary = stream.finish()
    # The prompt and the answer are left out, so that they cannot pass for log lines.
    reading = runlog.read((result.stderr + summary).decode(errors="replace"), result.exit_code)
    if reading.failure:
        problem = reading.failure
    elif not stream.echoed:
        problem = (
            "The runner did not echo the prompt that was sent. Use a llama_main of 1.4 or newer."
        )
    elif (counted := reading.metrics["prompt_tokens"]) != count:
        problem = (
            f"The runner split the prompt into {counted} tokens, not {count}, so the model read "
            "something else. Use a runner that 03_build made."
        )
    else:
        return output, reading.metrics
    raise CookbookError(f"The run failed. {problem}")
