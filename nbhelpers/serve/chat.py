"""The wheel's chat logic, with our template, refusing what `llama_main` cannot honour."""

import json
from typing import Any

from executorch.examples.llm_server.python.errors import APIError
from executorch.examples.llm_server.python.protocol import ChatCompletionRequest
from executorch.examples.llm_server.python.serving_chat import ServingChat

from nbhelpers._core.errors import CookbookError
from nbhelpers.export import Program

HONOURED = {
    *("model", "messages", "stream", "stream_options", "temperature", "stop"),
    *("max_tokens", "max_completion_tokens", "user", "metadata"),
}
# Clients send these values to mean "off".
NEUTRAL = {
    **{"top_p": 1, "n": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False},
    **{"logit_bias": {}, "tools": [], "tool_choice": "none", "response_format": {"type": "text"}},
    "store": False,
}
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
MAX_STOPS = 16


def bad_request(message: str, code: str = "invalid_value", status: int = 400) -> APIError:
    return APIError(status, message, "invalid_request_error", code)


def check_body(body: bytes) -> None:
    """Look at the raw request, since the wheel's schema drops fields that it does not know."""
    try:
        fields = json.loads(body)
        json.dumps(fields, ensure_ascii=False).encode()  # half of a surrogate pair is not text
    except (ValueError, RecursionError) as error:
        raise bad_request("The body is not valid JSON text.", "invalid_json") from error
    if not isinstance(fields, dict):
        raise bad_request("The body must be a JSON object.", "invalid_json")
    refused = [
        n for n, v in fields.items() if n not in HONOURED and v not in (None, NEUTRAL.get(n))
    ]
    if refused:
        raise bad_request(
            f"This runner cannot honour {', '.join(refused)[:200]}. "
            "It takes max_tokens, temperature and stop.",
            "unsupported_parameter",
        )


class Template:
    """The part of the wheel's `ChatTemplate` that its server uses, over our tokenizer."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def render(self, messages: list[Any], **_: Any) -> str:
        if not messages:
            raise bad_request("messages is empty.")
        try:
            prompt = self._program.tokenizer.chat_prompt([_plain(message) for message in messages])
            self._program.count_prompt(prompt)
        except CookbookError as error:
            too_long = "context_length" in str(error)
            raise bad_request(
                str(error), "context_length_exceeded" if too_long else "invalid_value"
            ) from error
        return prompt

    def count_tokens(self, prompt: str) -> int:
        return self._program.count_prompt(prompt)

    def generation_preamble(self, *_: Any, **__: Any) -> str:
        return ""

    def assistant_header(self) -> str:
        return ""

    def turn_stop_sequences(self) -> list[str]:
        # The workers stop on token ids. Stop strings would make the server hold text back.
        return []

    special_tokens = turn_stop_sequences


def _plain(message: Any) -> dict[str, str]:
    content = message.content
    if isinstance(content, list) and all(isinstance(part.get("text"), str) for part in content):
        content = "".join(part["text"] for part in content)
    if message.role not in ROLES or not isinstance(content, str) or message.tool_calls:
        raise bad_request("Each message must be text from system, user or assistant.")
    return {"role": ROLES[message.role], "content": content}


class Chat(ServingChat):
    async def create(self, req: ChatCompletionRequest) -> Any:
        if req.temperature is not None and not 0 <= req.temperature <= 1:
            raise bad_request("temperature must be from 0 to 1, which is the runner's range.")
        if isinstance(req.stop, list) and len(req.stop) > MAX_STOPS:
            raise bad_request(f"stop takes at most {MAX_STOPS} strings.")
        req.session_id = None  # routing headers set it, and there are no sessions here
        reply = await super().create(req)
        if not req.stream:
            reply.choices[0].message.content = reply.choices[0].message.content or ""
        return reply
