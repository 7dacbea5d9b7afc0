"""What a request may hold. Each option is honoured, or has no effect, or is refused by name."""

import json
from typing import Annotated, Any, Literal, Self

from executorch.examples.llm_server.python.errors import APIError
from executorch.examples.llm_server.python.protocol import ChatMessage, StreamOptions
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

NO_EFFECT = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
# Clients send these values to mean "off".
OFF = {
    **{"n": 1, "best_of": 1, "echo": False, "suffix": "", "logprobs": False, "top_logprobs": 0},
    **{"logit_bias": {}, "response_format": {"type": "text"}, "modalities": ["text"]},
}
MAX_TOKENS = AliasChoices("max_completion_tokens", "max_tokens")
OneOrMore = Annotated[list[str], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


def bad_request(message: str, code: str = "invalid_value", status: int = 400) -> APIError:
    return APIError(status, message[:500], "invalid_request_error", code)


def refuse(names: list[str], reason: str) -> None:
    if names:
        raise bad_request(f"Cannot honour {', '.join(names)}: {reason}.", "unsupported_parameter")


class Options(BaseModel):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int = Field(2**31, gt=0, validation_alias=MAX_TOKENS)
    stop: OneOrMore = Field([], max_length=16)
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # 0 and -1 both mean "off"
    seed: int | None = None
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, ge=0.1, le=10)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = {name: value for name, value in json.loads(body).items() if value is not None}
            json.dumps(given, ensure_ascii=False).encode()  # half of a surrogate pair is not text
            options = cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise bad_request(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
        except (ValueError, RecursionError, AttributeError) as error:
            raise bad_request("The body is not a valid JSON object.", "invalid_json") from error
        others = sorted(given.keys() - {*cls.model_fields, *MAX_TOKENS.choices, *NO_EFFECT})
        refuse([n for n in others if given[n] != OFF.get(n)], "this server has no such option")
        options.stop = [text for text in options.stop if text]
        return options


class CompletionOptions(Options):
    prompt: OneOrMore = Field(min_length=1, max_length=1)


class Function(BaseModel, extra="allow"):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")  # a forced call puts it in the prompt


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class ChatOptions(Options):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True


class Job(Options):
    """What a worker is asked. It travels as JSON, since upstream's fields have no penalties."""

    prompt: str


def for_template(message: ChatMessage, with_tools: bool) -> dict[str, Any]:
    role, content = "system" if message.role == "developer" else message.role, message.content or ""
    if isinstance(content, list) and all(isinstance(part.get("text"), str) for part in content):
        content = "".join(part["text"] for part in content)
    if role not in ("system", "user", "assistant", "tool") or not isinstance(content, str):
        raise bad_request("Each message must be text from system, user, assistant or tool.")
    if (role == "tool" or message.tool_calls) and not with_tools:
        raise bad_request("This model's template cannot show tool calls or their results.")
    try:
        calls = [
            {"function": {"name": c.function.name, "arguments": json.loads(c.function.arguments)}}
            for c in message.tool_calls or []
        ]
    except (ValueError, TypeError, RecursionError) as error:
        raise bad_request("A tool call's arguments must be JSON text.") from error
    return {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})
