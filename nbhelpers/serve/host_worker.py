"""The process that keeps a program loaded on the host. It speaks to upstream's `WorkerClient`."""

import codecs
import json
import os
import secrets
import signal
import sys
from collections.abc import Callable
from io import FileIO
from itertools import takewhile
from operator import eq

import torch
from transformers.generation import logits_process as hf

from nbhelpers._core.upstream import use_threads
from nbhelpers.export import Program
from nbhelpers.model import Tokenizer
from nbhelpers.run.logits import Engine
from nbhelpers.serve.options import Job
from nbhelpers.workspace import Workspace


def choose(job: Job, tokens: list[int], prompt_length: int, logits: torch.Tensor) -> int:
    """The token after `tokens`. OpenAI's two penalties count only the answer's tokens."""
    ids, scores = torch.tensor([tokens]), logits[None]
    if job.repetition_penalty != 1:
        scores = hf.RepetitionPenaltyLogitsProcessor(job.repetition_penalty)(ids, scores)
    if job.frequency_penalty or job.presence_penalty:
        counts = ids[0, prompt_length:].bincount(minlength=len(logits))
        scores = scores - job.frequency_penalty * counts - job.presence_penalty * (counts > 0)
    if job.temperature < 1e-5:
        return int(scores.numpy().argmax())
    scores = scores / job.temperature
    if job.top_k > 0:
        scores = hf.TopKLogitsWarper(job.top_k)(ids, scores)
    if job.top_p < 1:
        scores = hf.TopPLogitsWarper(job.top_p)(ids, scores)
    return int(torch.multinomial(scores.softmax(-1), 1))


def answer(
    engine: Engine, tokenizer: Tokenizer, cached: list[int], job: Job, wanted: Callable[[], bool]
) -> None:
    """`cached` is the tokens in the KV cache. Those that also start this prompt are kept."""
    tokens, text, reason = tokenizer.encode(job.prompt), "", "length"
    start, reused = len(tokens), sum(takewhile(bool, map(eq, cached, tokens[:-1])))
    del cached[reused:]
    torch.manual_seed(secrets.randbits(64) if job.seed is None else job.seed % 2**64)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a token may be half a character
    while reason == "length" and len(tokens) < start + job.max_tokens and wanted():
        chunk = tokens[len(cached) : len(cached) + engine.chunk]
        logits = engine.feed(chunk, len(cached))[: tokenizer.size]
        cached += chunk
        if len(cached) < len(tokens):
            continue
        tokens.append(token := choose(job, tokens, start, logits))
        if token not in tokenizer.eos_ids and (piece := decoder.decode(tokenizer.piece(token))):
            text += piece
            send(token=piece)
        if token in tokenizer.eos_ids or any(stop in text for stop in job.stop):
            reason = "stop"
    usage = {"prompt_tokens": start, "completion_tokens": len(tokens) - start}
    send(done=True, finish_reason=reason, reused_prompt_tokens=reused, **usage)


def send(**message: object) -> None:
    print(json.dumps(message), flush=True)


def main(workspace: str, folder: str, threads: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is the server's to report
    use_threads(int(threads))
    program, cached = Program.open(Workspace(workspace), folder), list[int]()
    engine = Engine(str(program.path))
    program.tokenizer.encode("Load the tokenizer now, not during the first request.")
    cancellations = FileIO(int(os.environ["EXECUTORCH_LLM_WORKER_CONTROL_FD"]))
    os.set_blocking(cancellations.fileno(), False)

    def wanted() -> bool:
        newest = int.from_bytes((cancellations.read(4096) or b"")[-8:], "little")
        return newest != request["cancel_request_id"]

    send(ready=True, supports_cancel=True)
    for line in sys.stdin:
        request = json.loads(line)
        job = Job.model_validate_json(request["prompt"])
        answer(engine, program.tokenizer, cached, job, wanted)


if __name__ == "__main__":
    main(*sys.argv[1:])
