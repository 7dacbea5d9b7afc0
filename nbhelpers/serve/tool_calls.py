"""How a model writes a call to a tool, and reading such calls out of its answer."""

import uuid
from typing import NamedTuple

from executorch.examples.llm_server.python.tool_parsers import HermesDetector

from nbhelpers._core import Json
from nbhelpers.serve.options import ChatOptions, Tool, bad_request, for_template

TAG = "<tool_call>"


class CallFormat(NamedTuple):
    instruction: str  # how a template that has this format tells the model of it
    opening: str  # a call, up to the tool's name
    marks: tuple[str, ...]  # text from any of these on may be a call


QWEN = CallFormat(TAG, TAG + '\n{"name": "', (TAG,))
LLAMA = CallFormat('{"name": function name, "parameters"', '{"name": "', ("<|python_tag|>", '{"'))


class Chat:
    """What the template gets of a chat: its messages, and its tools if the model can call them."""

    def __init__(self, options: ChatOptions, template: str) -> None:
        form = next((each for each in (QWEN, LLAMA) if each.instruction in template), None)
        self.messages = [for_template(message, bool(form)) for message in options.messages]
        choice = options.tool_choice
        named = choice.function.name if isinstance(choice, Tool) else ""
        usable = options.tools if form and choice != "none" else []
        self.tools = [tool.model_dump() for tool in usable if named in ("", tool.function.name)]
        self.marks = form.marks if form and self.tools else ()
        self.opening = ""  # a call is forced by writing its start for the model
        self._most = None if options.parallel_tool_calls else 1
        if named or choice == "required":
            if not form or not self.tools:
                lacking = "tools has no such tool" if form else "this model's template has no tools"
                raise bad_request(f"Cannot honour tool_choice: {lacking}.", "unsupported_parameter")
            self.opening = form.opening + (named and f'{named}",')

    def calls_in(self, text: str) -> list[Json]:
        if self.marks == LLAMA.marks:  # upstream's parser needs the tags that Llama omits
            text = f"{TAG}{text.removeprefix('<|python_tag|>')}</tool_call>"
        names: Json = {tool["function"]["name"]: {} for tool in self.tools}
        return [
            {"index": call.tool_index, "id": f"call_{uuid.uuid4().hex}", "type": "function"}
            | {"function": {"name": call.name, "arguments": call.arguments}}
            for call in HermesDetector().detect_and_parse(text, names).calls[: self._most]
        ]
