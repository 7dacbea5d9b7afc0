"""What stands before the routes: the key, the limits, and noticing that a client left."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from executorch.examples.llm_server.python.errors import APIError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from nbhelpers.serve.access import api_key, is_loopback
from nbhelpers.serve.options import bad_request

MAX_BODY_BYTES, BODY_SECONDS = 1_000_000, 30


class Admission:
    def __init__(self, route: Callable[[Request, bytes], Awaitable[Response]], queue: int) -> None:
        self._route, self._queue, self._answers = route, queue, set[asyncio.Task]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            await (await self._route(request, body))(scope, asyncio.Queue().get, send)

        try:
            _authorize(request := Request(scope, receive))
            body = await _read_body(request)
            if request.method == "POST" and len(self._answers) > self._queue:
                message = f"{self._queue} requests are already waiting. Try again shortly."
                raise APIError(429, message, "rate_limit_error", "queue_full")
            self._answers.add(answer := asyncio.create_task(respond()))
            answer.add_done_callback(self._answers.remove)
            # After the body, all that can be received is the news that the client has left.
            asyncio.ensure_future(receive()).add_done_callback(lambda _: answer.cancel())
            await answer
        except APIError as error:
            await JSONResponse(error.body(), error.status)(scope, receive, send)
        except (ClientDisconnect, asyncio.CancelledError):
            return


def _authorize(request: Request) -> None:
    if key := api_key():
        given = request.headers.get("authorization", "").encode()
        if not secrets.compare_digest(given, f"Bearer {key}".encode()):
            raise bad_request("The API key is missing or wrong.", "invalid_api_key", 401)
    # With no key, a web page that the user visits must not be able to reach the model.
    elif "origin" in request.headers or not is_loopback(request.url.hostname or ""):
        raise bad_request("Browsers and other host names need an API key.", "forbidden", 403)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise bad_request("The body is over 1 MB.", "body_too_large", 413)
    except TimeoutError as error:
        raise bad_request("The body did not arrive in time.", "timeout", 408) from error
    return bytes(body)
