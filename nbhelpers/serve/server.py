"""`nbhelpers serve`: OpenAI's routes, over the queue and the pipe of upstream's `llm_server`."""

import socket

import uvicorn
from executorch.examples.llm_server.python.errors import GenerationError, ModelNotFound
from executorch.examples.llm_server.python.protocol import ModelCard
from executorch.examples.llm_server.python.session_runtime import SessionRuntime
from executorch.examples.llm_server.python.worker_client import WorkerError, spawn_worker
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from nbhelpers._core import CookbookError, process
from nbhelpers.run.generate import Deployment
from nbhelpers.serve.access import KEY_VARIABLE, api_key, is_loopback
from nbhelpers.serve.admission import Admission
from nbhelpers.serve.answer import Answer
from nbhelpers.serve.llama_main_worker import LlamaMainWorker, refuse_what_it_lacks
from nbhelpers.serve.options import ChatOptions, CompletionOptions, Job, Options, bad_request
from nbhelpers.serve.tool_calls import Chat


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
        raise CookbookError(f"Cannot listen on {host}:{port} ({error}). Try another.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # tokens are small writes
    return listener


def serve(deployment: Deployment, listener: socket.socket, queue_limit: int) -> None:
    try:
        routes = Routes(deployment)
    except WorkerError as error:
        raise CookbookError("The model did not load. The lines above say why.") from error
    app: ASGIApp = Admission(routes.respond, queue_limit)
    if api_key():  # then any page may try
        app = CORSMiddleware(app, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=2
    )
    host, port = listener.getsockname()[:2]
    print(f"Serving {deployment.label} at http://{host}:{port}/v1", flush=True)
    try:
        uvicorn.Server(config).run([listener])
    finally:
        routes.runtime.stop()
        routes.runtime.close_worker()


class Routes:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._model = deployment, deployment.origin["model"]
        deployment.program.tokenizer.chat_prompt("Load the template now, not at the first request.")
        self.runtime = self._start_worker()

    def _start_worker(self) -> SessionRuntime:
        deployment = self._deployment
        deployment.send()  # which also refuses a damaged file
        if deployment.runner.artifact:
            worker = LlamaMainWorker(deployment)
        else:
            where = deployment.workspace.root, deployment.program.artifact.folder
            argv = process.python_module("nbhelpers.serve.host_worker", *where)
            worker = spawn_worker([*argv, str(deployment.cpu_threads)])
        # The runtime disables itself if a stop outlasts this, and a prefill takes its time.
        return SessionRuntime(worker, cancel_grace_seconds=deployment.timeout_seconds)

    async def respond(self, request: Request, body: bytes) -> Response:
        tokenizer, card = self._deployment.program.tokenizer, ModelCard(id=self._model).model_dump()
        try:
            match request.method, request.scope["path"].split("/")[1:]:
                case "GET", ["v1", "models"]:
                    return JSONResponse({"object": "list", "data": [card]})
                case "GET", ["v1", "models", *name]:
                    self._require_model("/".join(name))
                    return JSONResponse(card)
                case "POST", ["v1", "completions"]:
                    raw = CompletionOptions.parse(body)
                    return await self._answer(raw, tokenizer.plain_prompt(raw.prompt[0]), None)
                case "POST", ["v1", "chat", "completions"]:
                    chat = Chat(options := ChatOptions.parse(body), tokenizer.template)
                    prompt = tokenizer.chat_prompt(chat.messages, chat.tools)
                    return await self._answer(options, prompt + chat.opening, chat)
        except CookbookError as error:
            code = "context_length_exceeded" if "context_length" in str(error) else "invalid_value"
            raise bad_request(str(error), code) from error
        except WorkerError as error:
            raise GenerationError(str(error)) from error
        raise bad_request("There is no such route.", "not_found", 404)

    def _require_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise ModelNotFound(name, self._model)

    async def _answer(self, options: Options, prompt: str, chat: Chat | None) -> Response:
        self._require_model(options.model)
        program = self._deployment.program
        if self._deployment.runner.artifact:
            refuse_what_it_lacks(options)
        limit = min(options.max_tokens, program.context_length - program.count_prompt(prompt))
        job = Job.model_validate(dict(options, model=self._model, prompt=prompt, max_tokens=limit))
        if not self.runtime.healthy:  # the worker's process has died
            self.runtime.close_worker()
            self.runtime = self._start_worker()
        return await Answer(self.runtime, job, chat).response()
