"""Chat with any OpenAI-compatible endpoint, and measure it with the cookbook's metrics."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from json import JSONDecodeError
from statistics import median_low
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import openai

from nbhelpers._core import CookbookError, Progress
from nbhelpers.compare import results
from nbhelpers.run.check import check_answers
from nbhelpers.run.generate import Deployment
from nbhelpers.run.runlog import Metrics, with_rates
from nbhelpers.serve.access import KEY_VARIABLE, api_key, is_loopback
from nbhelpers.target import HOST
from nbhelpers.workspace import Json, unique_name

# Each request opens differently, so that a server cannot reuse an earlier prefill.
QUESTION = "{number}. Write a long story about a lighthouse keeper and a storm."
NO_KEY = "no-key"  # given none, the client would send OPENAI_API_KEY to a stranger's server
HEADERS = {"host", "accept", "accept-encoding", "content-length", "content-type", "user-agent"}


class Reply(NamedTuple):
    question: str
    text: str
    metrics: Metrics
    usage: Any  # the server's own counts, if it gave them


class Endpoint:
    """With no `model`, it takes the first that the server lists."""

    def __init__(self, base_url: str, model: str = "", key_variable: str = KEY_VARIABLE) -> None:
        self.base_url, self.key_variable = base_url, key_variable
        remote = not is_loopback(urlsplit(base_url).hostname or "")
        hooks = {"request": [self._only_our_key]}
        self.client = openai.OpenAI(
            base_url=base_url,
            api_key=api_key(key_variable) or NO_KEY,
            max_retries=0,  # a retry would be timed as a slow answer
            http_client=openai.DefaultHttpxClient(trust_env=remote, event_hooks=hooks),
        )
        self.model = model or self._first_model()

    def _only_our_key(self, request: Any) -> None:
        """The client adds headers from `OPENAI_*` variables, which are meant for OpenAI alone."""
        had_key = "authorization" in request.headers  # a redirect to another host drops it
        for name in {*request.headers} - HEADERS:
            del request.headers[name]
        if had_key:
            request.headers["authorization"] = f"Bearer {self.client.api_key}"

    def _first_model(self) -> str:
        try:
            with self.explained():
                return self.client.models.list().data[0].id
        except (AttributeError, IndexError, TypeError, ValueError):
            raise CookbookError(
                f"{self.base_url} lists no models. An OpenAI API's address usually ends in /v1; "
                "if this one is right, set served_model."
            ) from None

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Make the client's errors readable. Servers echo keys in them, whole or in part."""
        try:
            yield
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise CookbookError(
                f"{self.base_url} refused the key. Put the right one in {self.key_variable}."
            ) from None
        except openai.APIConnectionError:
            raise CookbookError(f"Nothing answers at {self.base_url}. Has it stopped?") from None
        except (openai.APIError, JSONDecodeError) as error:
            message = str(error).replace(self.client.api_key, "[key]")[:500]
            raise CookbookError(f"{self.base_url} answered: {message}") from None

    def stream(
        self, messages: Sequence[Any], max_tokens: int, on_text: Callable[[str], None] | None = None
    ) -> Reply:
        """One greedy answer. Times come from the stream, and counts from the server."""
        text, usage, reason = "", None, None
        arrivals: list[float] = []
        asked: Json = {"model": self.model, "messages": messages, "max_tokens": max_tokens}
        asked |= {"temperature": 0, "stream_options": {"include_usage": True}}
        with self.explained():
            start = time.perf_counter()
            for chunk in self.client.chat.completions.create(**asked, stream=True):
                usage = chunk.usage or usage
                for choice in chunk.choices or []:
                    reason = choice.finish_reason or reason
                    if piece := choice.delta.content:
                        arrivals.append(time.perf_counter() - start)
                        text += piece
                        if on_text:
                            on_text(piece)
        if reason in (None, "abort", "error"):
            raise CookbookError(f"{self.base_url} broke off its answer. Its log may say why.")
        metrics: Metrics = {}
        if arrivals:
            metrics |= {"time_to_first_token_seconds": arrivals[0], "total_seconds": arrivals[-1]}
        if len(arrivals) > 2:  # text that came in one piece says nothing of the decode rate
            metrics["decode_seconds"] = arrivals[-1] - arrivals[0]
        if usage:
            # The steps between the first text and the last. An end-of-text token has none.
            generated = max(usage.completion_tokens - 1 - (reason == "stop"), 0)
            metrics |= {"prompt_tokens": usage.prompt_tokens, "generated_tokens": generated}
        return Reply(messages[-1]["content"], text, with_rates(metrics), usage)


def _verdicts(replies: list[Reply], deployment: Deployment | None) -> list[str]:
    if deployment is None:
        return ["unchecked"] * len(replies)
    program = deployment.program
    if deployment.runner.artifact and not program.tokenizer.is_byte_level:
        # SentencePiece's decoder has dropped the space that tells which the first token was.
        return ["unchecked"] * len(replies)
    # JSON cannot carry bytes that are not text, so an answer is checked up to the first of those.
    prompts = [program.tokenizer.chat_prompt(reply.question) for reply in replies]
    texts = [reply.text.partition("\ufffd")[0].encode() for reply in replies]
    answers = list(zip(prompts, texts, strict=True))
    verdicts = check_answers(deployment.workspace, program, answers, deployment.cpu_threads)
    return [v.check if text else "unchecked" for v, text in zip(verdicts, texts, strict=True)]


def measure(
    endpoint: Endpoint,
    origin: Json,
    concurrency: Sequence[int],
    repeats: int,
    max_tokens: int,
    deployment: Deployment | None = None,
) -> list[Json]:
    """Samples for the results: `repeats` rounds at each count of simultaneous clients."""

    def ask(number: int) -> Reply | CookbookError:
        try:
            message = {"role": "user", "content": QUESTION.format(number=100 + number)}
            return endpoint.stream([message], max_tokens)
        except CookbookError as error:
            return error

    if isinstance(warm_up := ask(0), CookbookError):
        raise warm_up
    outcomes: list[tuple[int, Reply | CookbookError]] = []
    # A phone's lock is taken by the server, for each request.
    target = deployment.target if deployment else None
    with target.exclusive() if target and target.name == HOST else nullcontext():
        for clients in Progress([*concurrency] * repeats, desc="Measuring", unit=" rounds"):
            numbers = range(len(outcomes) + 1, len(outcomes) + 1 + clients)
            with ThreadPoolExecutor(clients) as pool:
                outcomes += [(clients, outcome) for outcome in pool.map(ask, numbers)]
    replies = [outcome for _, outcome in outcomes if isinstance(outcome, Reply)]
    verdicts = iter(_verdicts(replies, deployment))
    counts = [count for reply in (warm_up, *replies) if (count := reply.metrics["prompt_tokens"])]
    shared = {**origin, "prompt_length": median_low(counts) if counts else None}
    shared["measurement_id"] = unique_name()
    return [
        results.new_sample(**shared, generation_length=max_tokens, concurrency=clients)
        | (
            {**outcome.metrics, "check": next(verdicts), "text": outcome.text[:200]}
            if isinstance(outcome, Reply)
            else {"error": str(outcome)}
        )
        for clients, outcome in outcomes
    ]
