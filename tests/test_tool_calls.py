"""Tools, from the request through the template to the calls that the official client reads.

The tiny model knows no tools, so here a worker that recites a given text stands in for it.
"""

import json
from dataclasses import replace

import openai
import pytest
from executorch.examples.llm_server.python.session_runtime import SessionRuntime
from executorch.examples.llm_server.python.worker_client import WorkerStats
from starlette.testclient import TestClient

from nbhelpers.notes import Notes
from nbhelpers.serve.admission import Admission
from nbhelpers.serve.server import Routes
from nbhelpers.workspace import Workspace

TURNS = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments.city }}{% endfor %}"
    "{% endfor %}<|assistant|>"
)
# Each family's template is known by how it tells the model to write a call.
INSTRUCTIONS = {"qwen": "<tool_call>", "llama": '{"name": function name, "parameters": ...}'}
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
LLAMA_CALL = '{"name": "weather", "parameters": {"city": "Oslo"}}'
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]
OSLO = ("weather", {"city": "Oslo"})


class Reciter:
    def __init__(self, text):
        self.text, self.prompt = text, None

    def generate(self, job, _, on_text, on_stats):
        self.prompt = json.loads(job)["prompt"]
        for character in self.text:
            on_text(character)
        on_stats(WorkerStats(1, len(self.text), "stop"))


@pytest.fixture(scope="module")
def deployment(finished):
    return Notes(Workspace(finished)).deployments()[0]


@pytest.fixture
def chat(deployment, monkeypatch):
    """Ask a model of `family` that answers with `text`. Returns the reply, and the prompt."""

    def ask(family, text, messages=({"role": "user", "content": "Hi"},), stream=False, **options):
        tokenizer, worker = replace(deployment.program.tokenizer), Reciter(text)
        listing = "{% for tool in tools %}[{{ tool.function.name }}]{% endfor %}"
        template = f"{{% if tools %}}{INSTRUCTIONS[family]}{listing}{{% endif %}}{TURNS}"
        vars(tokenizer)["template"] = template
        monkeypatch.setattr(Routes, "_start_worker", lambda _: SessionRuntime(worker))
        routes = Routes(
            replace(deployment, program=replace(deployment.program, tokenizer=tokenizer))
        )
        http = TestClient(Admission(routes.respond, 0))
        api = openai.OpenAI(
            base_url="http://localhost/v1", api_key="-", http_client=http, max_retries=0
        )
        options = {"model": "tiny", "messages": messages, "tools": TOOLS} | options
        if stream:
            return list(api.chat.completions.create(**options, stream=True)), worker.prompt
        return api.chat.completions.create(**options).choices[0], worker.prompt

    return ask


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("qwen", QWEN_CALL, None, [OSLO]),
        ("qwen", f"I will look.{QWEN_CALL}\n{QWEN_CALL}", "I will look.", [OSLO, OSLO]),
        ("llama", LLAMA_CALL, None, [OSLO]),
        ("llama", f"<|python_tag|>{LLAMA_CALL}", None, [OSLO]),
        # What is no valid call to an offered tool is text, and none of it is lost.
        ("qwen", "It is sunny.", "It is sunny.", []),
        ("qwen", QWEN_CALL[:30], QWEN_CALL[:30], []),
        ("llama", 'As JSON: {"sky": "blue"}', 'As JSON: {"sky": "blue"}', []),
        ("llama", '{"name": "other"}', '{"name": "other"}', []),
    ],
    ids=range(8),
)
def test_calls_are_read_from_whole_and_streamed_answers(chat, family, text, content, calls):
    choice, prompt = chat(family, text)
    assert "[weather][clock]" in prompt
    reason = "tool_calls" if calls else "stop"
    assert (choice.message.content, calls_of(choice.message)) == (content, calls)
    chunks = [chunk.choices[0] for chunk in chat(family, text, stream=True)[0]]
    assert "".join(chunk.delta.content for chunk in chunks) == (content or "")
    assert [call for chunk in chunks for call in calls_of(chunk.delta)] == calls
    assert choice.finish_reason == chunks[-1].finish_reason == reason


def test_text_still_streams_while_tools_are_offered(chat):
    assert len(chat("qwen", "word " * 20, stream=True)[0]) > 80


def test_a_forced_call_is_begun_for_the_model(chat):
    choice, prompt = chat("llama", LLAMA_CALL.removeprefix('{"name": "'), tool_choice="required")
    assert prompt.endswith('<|assistant|>{"name": "') and calls_of(choice.message) == [OSLO]
    choice, prompt = chat("qwen", QWEN_CALL.partition(",")[2], tool_choice=TOOLS[0])
    assert prompt.endswith('<tool_call>\n{"name": "weather",') and "[clock]" not in prompt
    assert calls_of(choice.message) == [OSLO]
    with pytest.raises(openai.InternalServerError, match="no valid call"):
        chat("qwen", "No.", tool_choice="required")
    with pytest.raises(openai.BadRequestError, match="no such tool"):
        chat("qwen", "", tool_choice=TOOLS[0], tools=TOOLS[1:])


def test_calls_can_be_turned_off_or_limited_to_one(chat):
    choice, prompt = chat("qwen", QWEN_CALL, tool_choice="none")
    assert "weather" not in prompt and (choice.message.content, calls_of(choice.message)) == (
        QWEN_CALL,
        [],
    )
    assert calls_of(chat("qwen", QWEN_CALL * 2, parallel_tool_calls=False)[0].message) == [OSLO]


def test_a_call_and_its_result_go_back_through_the_template(chat):
    called = chat("qwen", QWEN_CALL)[0].message
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Rain"}
    assert chat("qwen", "It rains.", [called, result])[1].endswith("Oslo<|tool|>Rain<|assistant|>")
