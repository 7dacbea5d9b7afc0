"""`nbhelpers serve`: OpenAI's routes, over the queue and the pipe of upstream's `llm_server`."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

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
from nbhelpers.model.answer_mask import answer_opening
from nbhelpers.model.json_schema import compile_schema
from nbhelpers.run.generate import Deployment
from nbhelpers.serve.access import KEY_VARIABLE, api_key, is_loopback
from nbhelpers.serve.admission import Admission
from nbhelpers.serve.answer import Answer
from nbhelpers.serve.job import Job, Sampling
from nbhelpers.serve.llama_main_worker import LlamaMainWorker, refuse_what_it_lacks
from nbhelpers.serve.options import (
    ChatOptions,
    CompletionOptions,
    Options,
    bad_request,
    cannot_honour,
)
from nbhelpers.serve.prompts import END_THINK, Prompt, chat_prompt, completion_prompt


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
    """Load the model, and answer on `listener` until this process is told to stop."""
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
    """The API's routes, over one worker that runs the deployment's program."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._model = deployment.origin["model"]
        self._tokenizer = deployment.program.tokenizer
        self._uses_llama_main = deployment.runner.artifact is not None
        self._compiling = asyncio.Lock()  # one schema at a time, for the sake of memory
        with ThreadPoolExecutor() as meanwhile:
            template = meanwhile.submit(self._tokenizer.chat_prompt, "Load the template now.")
            self.runtime = self._start_worker()
        template.result()  # a broken one fails here, and not at the first request

    def _start_worker(self) -> SessionRuntime:
        deployment = self._deployment
        deployment.send()  # which also refuses a damaged file
        if self._uses_llama_main:
            worker = LlamaMainWorker(deployment)
        else:
            command = process.python_module(
                "nbhelpers.serve.host_worker",
                deployment.workspace.root,
                deployment.program.artifact.folder,
                str(deployment.cpu_threads),
            )
            worker = spawn_worker(command)
        # The runtime disables itself if a stop outlasts this, and a prefill takes its time.
        return SessionRuntime(worker, cancel_grace_seconds=deployment.timeout_seconds)

    async def respond(self, request: Request, body: bytes) -> Response:
        """The response to a request that was admitted. Raises `APIError` to refuse it."""
        card = ModelCard(id=self._model).model_dump()
        try:
            match request.method, request.scope["path"].split("/")[1:]:
                case "GET", ["v1", "models"]:
                    return JSONResponse({"object": "list", "data": [card]})
                case "GET", ["v1", "models", *name]:
                    self._require_model("/".join(name))
                    return JSONResponse(card)
                case "POST", ["v1", "completions"]:
                    raw = CompletionOptions.parse(body)
                    return await self._answer(raw, completion_prompt(raw, self._tokenizer))
                case "POST", ["v1", "chat", "completions"]:
                    chat = ChatOptions.parse(body)
                    return await self._answer(chat, chat_prompt(chat, self._tokenizer))
        except CookbookError as error:
            code = "context_length_exceeded" if "context_length" in str(error) else "invalid_value"
            raise bad_request(str(error), code) from error
        except WorkerError as error:
            raise GenerationError(str(error)) from error
        raise bad_request("There is no such route.", "not_found", 404)

    def _require_model(self, name: str | None) -> None:
        if name not in (None, self._model):
            raise ModelNotFound(name, self._model)

    async def _answer(self, options: Options, prompt: Prompt) -> Response:
        self._require_model(options.model)
        options.model = self._model
        job = self._job_for(options, prompt)
        if self._deployment.program.has_json_mask:
            job = self._within_the_files_schema(job)
        if self._uses_llama_main:
            refuse_what_it_lacks(job)
        if job.json_schema is not None:
            await self._require_enforceable(job)
        if not self.runtime.healthy:  # the worker's process has died
            self.runtime.close_worker()
            self.runtime = self._start_worker()
        return await Answer(self.runtime, options, prompt, job).response()

    def _job_for(self, options: Options, prompt: Prompt) -> Job:
        program = self._deployment.program
        room = program.context_length - program.count_prompt(prompt.text)
        return Job(
            **options.model_dump(include=set(Sampling.model_fields)),
            prompt=prompt.text,
            max_tokens=min(options.max_tokens, room),
            stop=options.stop,
            history=prompt.history,
            cache_key=options.prompt_cache_key,
            json_schema=options.response_format.to_follow(),
            json_starts_after=END_THINK if prompt.is_thinking else "",
            top_logprobs=prompt.top_logprobs,
        )

    def _within_the_files_schema(self, job: Job) -> Job:
        """A file with a mask of its own can give only whole answers, and only in its schema."""
        if not job.prompt.endswith(answer_opening(self._tokenizer)):
            raise bad_request(
                "This file writes JSON from the start of each answer. So it cannot think first, "
                "call a tool, go on with a begun answer, or take a prompt outside its chat format."
            )
        if job.stop:
            raise cannot_honour("stop", "it could end this file's JSON early")
        own = self._deployment.program.json_schema or {}
        is_any_object = job.json_schema == {"type": "object"} and own.get("type") == "object"
        if job.json_schema not in (None, own) and not is_any_object:
            raise cannot_honour("response_format", "this file was exported with another schema")
        return job.model_copy(update={"json_schema": None})

    async def _require_enforceable(self, job: Job) -> None:
        """Refuse a schema now, while the refusal can still be a 400 and holds up nobody."""
        if job.stop:
            raise cannot_honour("response_format", "a stop string could end the JSON early")
        try:
            async with self._compiling:
                await asyncio.to_thread(compile_schema, job.json_schema)
        except CookbookError as error:
            raise cannot_honour("response_format", str(error).removesuffix(".")) from error
