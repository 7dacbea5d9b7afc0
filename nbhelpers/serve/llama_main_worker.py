"""Answers by starting the runner for each request: `llama_main` cannot keep a model loaded."""

import threading
from collections.abc import Callable
from contextlib import suppress

from executorch.examples.llm_server.python.worker_client import WorkerStats

from nbhelpers._core import Json
from nbhelpers.run.generate import Deployment
from nbhelpers.serve.options import Job, Options, refuse


def refuse_what_it_lacks(options: Options) -> None:
    """At temperature 0 only the penalties can change an answer."""
    names = ["frequency_penalty", "presence_penalty", "repetition_penalty"]
    if options.temperature > 0:
        names += ["top_p", "seed"] + ["top_k"] * (options.top_k > 0)
    changed = [name for name in names if name in options.model_dump(exclude_defaults=True)]
    refuse(changed + ["a temperature above 1"] * (options.temperature > 1), "llama_main lacks it")


class _Stopped(Exception):
    """The client has gone, or the text reached one of its stop strings."""


class LlamaMainWorker:
    """What upstream's `SessionRuntime` calls, one request at a time."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._stopped = deployment, threading.Event()
        self.stop, self.reserve_request = self._stopped.set, self._stopped.clear

    def generate(self, job_json: str, _: object, on_text: Callable, on_stats: Callable) -> None:
        job, text = Job.model_validate_json(job_json), ""
        tokenizer, run = self._deployment.program.tokenizer, None

        def emit(piece: str) -> None:
            nonlocal text
            text += piece
            on_text(piece)
            if self._stopped.is_set() or any(stop in text for stop in job.stop):
                raise _Stopped

        flags: Json = {"max_new_tokens": job.max_tokens, "temperature": job.temperature}
        log = self._deployment.workspace.new_log("request")
        with suppress(_Stopped):
            run = self._deployment.generate(job.prompt, on_text=emit, log=log, **flags)
        log.unlink(missing_ok=True)  # it holds the client's text, so only a failure's is kept
        # A runner that is stopped early reports no count.
        count = (run.metrics["generated_tokens"] or 0) + 1 if run else len(tokenizer.encode(text))
        # Not `stop_reason`: the runner goes on past an EOS that is its very first token.
        ended = not run or any(eos.encode() in run.output for eos in tokenizer.eos_texts)
        reason = "stop" if ended else "length"
        on_stats(WorkerStats(len(tokenizer.encode(job.prompt)), count, reason))
