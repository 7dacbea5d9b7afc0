"""One answer, from a worker's pieces of text to OpenAI's response or stream of events.

Upstream's `ServingChat` has no penalties or `cached_tokens`, and stops streaming if given tools.
"""

import json
import time
import uuid
from collections.abc import AsyncIterator, Iterable

from executorch.examples.llm_server.python import session_runtime as upstream
from executorch.examples.llm_server.python.errors import GenerationError
from starlette.responses import JSONResponse, Response, StreamingResponse

from nbhelpers._core import Json
from nbhelpers.serve.options import Job
from nbhelpers.serve.tool_calls import Chat


def _before(text: str, marks: Iterable[str]) -> str:
    return text[: min((text.index(mark) for mark in marks if mark in text), default=None)]


class Answer:
    def __init__(self, runtime: upstream.SessionRuntime, job: Job, chat: Chat | None) -> None:
        self._runtime, self._job, self._chat = runtime, job, chat
        self._stats, self._calls = upstream.GenStats(), list[Json]()
        kind = "chat.completion" + ".chunk" * job.stream if chat else "text_completion"
        self._head = {"id": uuid.uuid4().hex, "object": kind, "created": int(time.time())}

    async def response(self) -> Response:
        if self._job.stream:
            return StreamingResponse(self._events(), media_type="text/event-stream")
        text = "".join([piece async for piece in self._pieces()])
        choice = self._choice(text or (None if self._calls else ""), role="assistant", ended=True)
        return JSONResponse(self._reply(choice, usage=self._usage()))

    async def _events(self) -> AsyncIterator[str]:
        def event(message: Json) -> str:
            return f"data: {json.dumps(message)}\n\n"

        try:
            yield event(self._reply(self._choice("", role="assistant")))
            async for piece in self._pieces():
                yield event(self._reply(self._choice(piece)))
            yield event(self._reply(self._choice("", ended=True)))
            if self._job.stream_options.include_usage:
                yield event(self._reply(usage=self._usage()))
        except GenerationError as error:
            yield event(error.body())
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[str]:
        """The text as it comes, holding back what may yet be a stop string or a tool call."""
        job, chat, sent = self._job, self._chat, 0
        text, marks = (chat.opening, [*job.stop, *chat.marks]) if chat else ("", job.stop)
        held = max(map(len, marks), default=1) - 1
        asked = upstream.PromptInput(job.model_dump_json()), upstream.GenerationOptions(-1)
        try:
            async for piece in self._runtime.generate_stream(None, *asked, self._stats):
                text += piece
                if new := _before(text, marks)[sent : max(len(text) - held, 0)]:
                    sent += len(new)
                    yield new
        except Exception as error:
            raise GenerationError(str(error)) from error
        text = _before(text, job.stop)
        self._calls = chat.calls_in(text) if chat else []
        if chat and chat.opening and not self._calls and self._stats.finish_reason == "stop":
            raise GenerationError("the model wrote no valid call to the tool that was required.")
        if rest := (_before(text, marks) if self._calls else text)[sent:]:
            yield rest

    def _choice(self, text: str | None, ended: bool = False, **role: str) -> Json:
        reason = "tool_calls" if self._calls else self._stats.finish_reason
        choice = {"index": 0, "finish_reason": reason if ended else None, "logprobs": None}
        if not self._chat:
            return choice | {"text": text}
        calls = {"tool_calls": self._calls} if ended and self._calls else {}
        message = {**role, "content": text, **calls}
        return choice | {"delta" if self._job.stream else "message": message}

    def _reply(self, *choices: Json, **usage: Json) -> Json:
        return {**self._head, "model": self._job.model, "choices": choices, **usage}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._stats.prompt_tokens,
            "completion_tokens": self._stats.completion_tokens,
            "total_tokens": self._stats.prompt_tokens + self._stats.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._stats.reused_prompt_tokens},
        }
