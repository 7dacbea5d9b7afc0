"""One run of a runner on a target: send the prompt, stream the text, read the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers.export import Program
from nbhelpers.run import gpu, runlog
from nbhelpers.run.runner import Runner
from nbhelpers.run.stream import TextStream
from nbhelpers.target import HOST, Target, Upload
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
        wanted = self.max_new_tokens or (self.seq_len or DEFAULT_SEQ_LEN) - prompt_tokens
        return replace(self, max_new_tokens=max(1, min(wanted, context_length - prompt_tokens)))

    def flags(self) -> list[str]:
        values = {flag.name: getattr(self, flag.name) for flag in fields(self)}
        return [f"--{name}={value + 0}" for name, value in values.items() if value is not None]


@dataclass(frozen=True)
class Generation:
    origin: Json  # model, recipe, backend, target, runner
    prompt: str
    output: bytes  # all that was generated, with its EOS token
    text: str  # for people: no EOS token
    stop_reason: str  # "eos", "max_new_tokens", "seq_len" or "context_length"
    metrics: runlog.Metrics
    log: Path
    vulkan_libraries: Json = field(default_factory=dict)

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

    def send(self) -> list[str]:
        """Put on the target whatever is not there yet. Returns the command that runs it."""
        program, tokenizer = self.program, self.program.tokenizer
        self.runner.choose([program])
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
        count = self.program.count_prompt(prompt)
        settings = Settings(**{"cpu_threads": self.cpu_threads or None, **flags})  # type: ignore[arg-type]
        if settings.seq_len is not None and settings.seq_len <= count:
            raise CookbookError(f"seq_len includes the prompt's {count} tokens. Make it larger.")
        run_flags = settings.within(self.program.context_length, count).flags()
        stream = TextStream(self.program.tokenizer, prompt, on_text, bool(settings.ignore_eos))
        sent = self.program.tokenizer.for_runner(prompt)
        libraries: Json = {}

        def on_poll(read_maps: Callable[[], str]) -> None:
            stream.add(b"")
            # Asking a phone disturbs its timing, and its one driver is certain once seen.
            if watch_libraries and (len(libraries) < 2 or self.target.name == HOST):
                libraries.update(gpu.vulkan_libraries(read_maps()))

        log = self.workspace.new_log(f"run-{self.program.backend}-{self.target.name}")
        with self.target.in_use(), _logged(log, keep_log):
            argv = [*self.send(), f"--prompt_file={PROMPT_FILE}", *run_flags]
            with self.target.scratch({PROMPT_FILE: sent.encode()}) as folder:
                result = self.target.run(
                    argv + ([f"--etdump_path={DUMP_FILE}"] if etdump else []),
                    folder,
                    timeout=self.timeout_seconds,
                    log=log,
                    on_stdout=stream.add,
                    on_poll=on_poll,
                    show=show,
                )
                dumped = etdump and self.target.fetch(f"{folder}/{DUMP_FILE}", etdump)
        output, summary = stream.finish()
        # The prompt and the answer are left out, so that they cannot pass for log lines.
        reading = runlog.read((result.stderr + summary).decode(errors="replace"), result.exit_code)
        if problem := reading.failure or _unseen_problem(reading, stream, count):
            raise CookbookError(f"The run failed. {problem}\nLog: {shorten(log)}")
        if not keep_log:
            log.unlink()
        if etdump:
            require_dump(etdump if dumped else None, log)
        reason = self._stop_reason(output, reading.metrics, settings)
        origin, metrics = self.origin, reading.metrics
        return Generation(origin, prompt, output, stream.text, reason, metrics, log, libraries)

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
    """Point a timeout or a lost phone to what the runner had written by then."""
    try:
        yield
    except CookbookError as error:
        if log.exists():
            error.args = (f"{error}\nLog: {shorten(log)}",)
        raise
    except Exception:
        if not keep:
            log.unlink(missing_ok=True)
        raise


def require_dump(dump: Path | None, log: Path) -> None:
    if dump is None or dump.stat().st_size == 0:
        raise CookbookError(
            "The runner exited normally, but no ETDump was written. One without tracing accepts "
            "--etdump_path and ignores it: use the tracing runner that 03_build makes.\n"
            f"Log: {shorten(log)}"
        )


def _unseen_problem(reading: runlog.Reading, stream: TextStream, count: int) -> str | None:
    if not stream.echoed:
        return "The runner did not echo the prompt that was sent. Use a llama_main of 1.4 or newer."
    if (counted := reading.metrics["prompt_tokens"]) != count:
        return (
            f"The runner split the prompt into {counted} tokens, not {count}, so the model read "
            "something else. Use a runner that 03_build made."
        )
    return None
