"""`nbhelpers serve`: the wheel's OpenAI server, with our worker behind it and our gate in front."""

import socket

import uvicorn
from executorch.examples.llm_server.python.server import build_app
from executorch.examples.llm_server.python.session_runtime import SessionRuntime
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from nbhelpers._core.errors import CookbookError
from nbhelpers.run.generate import Deployment
from nbhelpers.serve.access import KEY_VARIABLE, api_key, is_loopback
from nbhelpers.serve.chat import Chat, Template, bad_request
from nbhelpers.serve.gate import Gate
from nbhelpers.serve.workers import worker_for


def listen(host: str, port: int) -> socket.socket:
    """Bind first, so that a wrong address or a taken port fails before the model loads."""
    if not is_loopback(host) and not api_key():
        raise CookbookError(
            f"Serving on {host} opens the model to the network. Set {KEY_VARIABLE} to a secret "
            "first, or leave --host at 127.0.0.1."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise CookbookError(
            f"Cannot listen on {host}:{port} ({error}). Try another port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # tokens are small writes
    return listener


def serve(deployment: Deployment, listener: socket.socket, queue_limit: int) -> None:
    program, model = deployment.program, deployment.origin["model"]
    program.tokenizer.chat_prompt("Load the template now, not during the first request.")
    # A prefill cannot be interrupted, and the runtime disables itself if a stop takes too long.
    runtime = SessionRuntime(
        worker_for(deployment), cancel_grace_seconds=deployment.timeout_seconds
    )
    app = build_app(Chat(runtime, Template(program), model, program.context_length), model)
    app.add_exception_handler(RequestValidationError, _in_openai_shape)
    app.add_exception_handler(HTTPException, _in_openai_shape)
    gate = Gate(app, api_key(), queue_limit)
    host, port = listener.getsockname()[:2]
    print(f"Serving {deployment.label} at http://{host}:{port}/v1", flush=True)
    try:
        config = uvicorn.Config(gate, log_level="warning", timeout_graceful_shutdown=2)
        uvicorn.Server(config).run([listener])
    finally:
        runtime.stop()
        runtime.close_worker()


def _in_openai_shape(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        problem = bad_request(f"{'.'.join(map(str, first['loc'][1:]))}: {first['msg']}.")
    else:
        assert isinstance(error, HTTPException)
        problem = bad_request(f"{error.detail}.", "invalid_request", error.status_code)
    return JSONResponse(problem.body(), problem.status)
