"""What stands before the wheel's server: the key, the limits, and noticing that a client left."""

import asyncio
import secrets
from contextlib import suppress

from executorch.examples.llm_server.python.errors import APIError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nbhelpers.serve.access import is_loopback
from nbhelpers.serve.chat import bad_request, check_body

MAX_BODY_BYTES = 1_000_000
BODY_SECONDS = 30


class Gate:
    def __init__(self, app: ASGIApp, api_key: str, queue_limit: int) -> None:
        self._app, self._api_key, self._queue_limit = app, api_key, queue_limit
        self._admitted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._authorize(request)
            if request.method != "POST":
                return await self._app(scope, receive, send)
            body = await _read_body(request)
            check_body(body)
            if self._admitted > self._queue_limit:
                message = f"{self._queue_limit} requests are already waiting. Try again shortly."
                raise APIError(429, message, "rate_limit_error", "queue_full")
        except APIError as error:
            return await JSONResponse(error.body(), error.status)(scope, receive, send)
        except ClientDisconnect:
            return
        self._admitted += 1
        try:
            await self._answer_unless_gone(scope, body, receive, send)
        finally:
            self._admitted -= 1

    def _authorize(self, request: Request) -> None:
        if self._api_key:
            given = request.headers.get("authorization", "").encode()
            if not secrets.compare_digest(given, f"Bearer {self._api_key}".encode()):
                raise bad_request("The API key is missing or wrong.", "invalid_api_key", 401)
        # With no key, a web page that the user visits must not be able to reach the model.
        elif "origin" in request.headers or not is_loopback(request.url.hostname or ""):
            raise bad_request("Browsers and other host names need an API key.", "forbidden", 403)

    async def _answer_unless_gone(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        # `curl -d` calls its body a form unless told otherwise. This one has parsed as JSON.
        headers = [header for header in scope["headers"] if header[0] != b"content-type"]
        scope = {**scope, "headers": [*headers, (b"content-type", b"application/json")]}
        answer = asyncio.ensure_future(self._app(scope, replay.get, send))
        gone = asyncio.ensure_future(receive())
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        gone.cancel()
        answer.cancel()
        with suppress(asyncio.CancelledError):
            await answer


async def _read_body(request: Request) -> bytes:
    too_large = bad_request(f"The body is over {MAX_BODY_BYTES:,} bytes.", "body_too_large", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError as error:
        raise bad_request("The body did not arrive in time.", "timeout", 408) from error
    return bytes(body)
