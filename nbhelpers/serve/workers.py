"""The Llama workers that the wheel's server lacks: one for the host, one for any runner."""

import json
import subprocess
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from tokenizers.decoders import DecodeStream

from nbhelpers._core import process
from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers.run.generate import Deployment


@dataclass
class Usage:
    num_prompt_tokens: int
    num_generated_tokens: int = 0
    finish_reason: str = "length"


class _Stopped(Exception):
    """The client has gone, or the text reached one of its stop strings."""


class Worker:
    """What the wheel's `SessionRuntime` calls, one request at a time."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.tokenizer = deployment, deployment.program.tokenizer
        self._stop = threading.Event()

    def reserve_request(self) -> None:
        self._stop.clear()

    def stop(self) -> bool:
        self._stop.set()
        return True

    def generate(
        self,
        prompt: str,
        request: Any,
        on_text: Callable[[str], None],
        on_usage: Callable[..., None],
    ) -> None:
        program, text = self.deployment.program, ""
        usage = Usage(program.count_prompt(prompt))
        room = program.context_length - usage.num_prompt_tokens
        limit = min(request.max_new_tokens, room) if request.max_new_tokens > 0 else room

        def emit(piece: str) -> None:
            nonlocal text
            text += piece
            if piece:
                on_text(piece)
            if self._stop.is_set() or any(stop in text for stop in request.stop):
                raise _Stopped

        try:
            self._run(prompt, limit, request.temperature, emit, usage)
        except _Stopped:
            # A runner that is stopped early reports no count.
            usage.num_generated_tokens = usage.num_generated_tokens or len(
                self.tokenizer.encode(text)
            )
            usage.finish_reason = "stop"
        on_usage(usage)

    def _run(
        self, prompt: str, limit: int, temperature: float, emit: Callable[[str], None], usage: Usage
    ) -> None:
        raise NotImplementedError


class RunnerWorker(Worker):
    """Starts the runner for each request: `llama_main` cannot keep a model loaded."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        deployment.send()

    def _run(
        self, prompt: str, limit: int, temperature: float, emit: Callable[[str], None], usage: Usage
    ) -> None:
        run = self.deployment.generate(
            prompt, on_text=emit, keep_log=False, max_new_tokens=limit, temperature=temperature
        )
        usage.num_generated_tokens = int(run.metrics["generated_tokens"] or 0) + 1
        # Not `stop_reason`: the runner goes on past an EOS that is its very first token.
        ended = any(eos.encode() in run.output for eos in self.tokenizer.eos_texts)
        usage.finish_reason = "stop" if ended else "length"


class ResidentWorker(Worker):
    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        self._running, self._log = ExitStack(), deployment.workspace.new_log("resident")
        self._start()

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._running.close()

    def _start(self) -> None:
        self.close()
        arguments = (self.deployment.program.path, str(self.deployment.cpu_threads))
        argv = process.python_module("nbhelpers.serve.resident", *arguments)
        with self._log.open("ab") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._child = self._running.enter_context(process.started(argv, **pipes))  # type: ignore[arg-type]
        self._exchange(None)

    def _exchange(self, line: str | None) -> str:
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            if line:
                self._child.stdin.write(f"{line}\n".encode())
                self._child.stdin.flush()
            if reply := self._child.stdout.readline():
                return reply.decode().strip()
        raise CookbookError(f"The model's process died. Log: {shorten(self._log)}")

    def _tokens(self, **request: Any) -> Generator[int]:
        if self._child.poll() is not None:
            self._start()
        reply = self._exchange(json.dumps(request))
        try:
            while reply != "end":
                yield int(reply)
                reply = self._exchange("more")
        except GeneratorExit:
            self._exchange("end")

    def _run(
        self, prompt: str, limit: int, temperature: float, emit: Callable[[str], None], usage: Usage
    ) -> None:
        stream, eos_ids = DecodeStream(skip_special_tokens=False), self.tokenizer.eos_ids
        ids = self.tokenizer.encode(prompt)
        tokens = self._tokens(prompt=ids, limit=limit, temperature=temperature, stop_ids=eos_ids)
        with closing(tokens):
            for token in tokens:
                usage.num_generated_tokens += 1
                if token in eos_ids:
                    usage.finish_reason = "stop"
                else:
                    emit(stream.step(self.tokenizer.backend, token) or "")


def worker_for(deployment: Deployment) -> Worker:
    return RunnerWorker(deployment) if deployment.runner.artifact else ResidentWorker(deployment)
