"""`nbhelpers serve`, met by the official client, by curl and by raw sockets."""

import json
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest
import tiny
from support import (
    TEST_PROGRAMS,
    descendant,
    is_gone,
    last_executed,
    nbhelpers,
    need_program,
    outputs_of,
    wait_until,
)

from nbhelpers import build
from nbhelpers._core import process
from nbhelpers._core.errors import CookbookError
from nbhelpers.compare import results
from nbhelpers.notes import Notes
from nbhelpers.serve import client, launch
from nbhelpers.target import connect
from nbhelpers.workspace import Workspace

KEY = "sk-test-0123456789"


@contextmanager
def serving(folder, *flags, env=None):
    port = launch.free_port()
    argv = process.python_module(
        "nbhelpers", "serve", f"--workspace={folder}", f"--port={port}", "--cpu-threads=1", *flags
    )
    server = launch.Server(argv, port, Workspace(folder).new_log("serve"), env=env)
    try:
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def server(finished, tmp_path_factory):
    with serving(
        shutil.copytree(finished, tmp_path_factory.mktemp("serve") / "w"), "--queue=8"
    ) as running:
        yield running
    assert "Traceback" not in running.log.read_text()


@pytest.fixture
def api(server):
    return client.Endpoint(server.base_url)


def ask(api, question, **options):
    return api.client.chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": question}], **options
    )


def curl(server):
    body = json.dumps(
        {
            "model": "tiny",
            "messages": [{"role": "user", "content": tiny.QUESTION}],
            "max_tokens": 200,
        }
    )
    argv = [
        need_program("curl"),
        "-s",
        f"{server.base_url}/chat/completions",
        "-H",
        "Content-Type: application/json",
        "-d",
        body,
    ]
    return json.loads(subprocess.check_output(argv))["choices"][0]["message"]["content"]


def check_the_contract(server, tokenizer):
    api = client.Endpoint(server.base_url)
    assert (api.model, curl(server)) == ("tiny", tiny.ANSWER)
    reply = ask(api, tiny.SPLIT_QUESTION)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        tiny.SPLIT_ANSWER,
        "stop",
    )
    assert reply.usage.prompt_tokens == len(
        tokenizer.encode(tokenizer.chat_prompt(tiny.SPLIT_QUESTION))
    )
    assert reply.usage.completion_tokens == len(tokenizer.encode(tiny.SPLIT_ANSWER)) + 1
    pieces = [
        chunk.choices[0].delta.content or "" for chunk in ask(api, tiny.SPLIT_QUESTION, stream=True)
    ]
    assert "".join(pieces) == tiny.SPLIT_ANSWER
    short = ask(api, tiny.QUESTION, max_tokens=2)
    assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 2)
    stopped = ask(api, tiny.QUESTION, stop=["nce is"]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("The capital of Fra", "stop")


def test_the_host_keeps_openais_contract(server, finished):
    check_the_contract(server, Notes(Workspace(finished)).model().tokenizer)


def test_a_phone_keeps_it_too_and_a_client_that_leaves_frees_the_phone(
    notes, phone, android_runners
):
    space, runners = notes.workspace, build.adopt(notes.workspace, str(android_runners))
    folders = {connect(phone.serial).platform: {"plain": space.relative(runners["plain"].folder)}}
    notes.put("build", notes.get("build") | {"facts": {"runners": folders}})
    with serving(space.root, f"--target={phone.serial}", "--backend=xnnpack") as server:
        check_the_contract(server, notes.model().tokenizer)
        phone.set("hang")
        api = client.Endpoint(server.base_url)
        with pytest.raises(openai.APITimeoutError):
            ask(api, tiny.QUESTION, timeout=3)
        (phone.state / "hang").unlink()
        wait_until(lambda: not list(phone.data.glob("nbhelpers/job-*")), 20)
        assert ask(api, tiny.QUESTION).choices[0].message.content == tiny.ANSWER


def test_several_turns(api):
    turns = [("user", tiny.QUESTION), ("assistant", tiny.ANSWER), ("user", tiny.FOLLOW_UP)]
    assert (
        api.stream([{"role": r, "content": c} for r, c in turns], 20).text == tiny.FOLLOW_UP_ANSWER
    )


def test_temperature_samples(api):
    def answers(temperature):
        untaught = "Spell hello 99 there."
        replies = (ask(api, untaught, temperature=temperature, max_tokens=150) for _ in range(40))
        return {reply.choices[0].message.content for reply in replies}

    assert len(answers(0)) == 1 < len(answers(1))


def test_twenty_clients_each_get_their_own_answer_or_a_refusal(api):
    def one(question):
        try:
            return ask(api, question).choices[0].message.content
        except openai.RateLimitError as error:
            return error.code

    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(one, tiny.NUMBERS))
    assert all(
        answer in (right, "queue_full")
        for answer, right in zip(answers, tiny.NUMBERS.values(), strict=True)
    )
    assert answers.count("queue_full") <= 11


def request(**fields):
    return json.dumps({"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]} | fields)


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ("{not json", 400, "invalid_json"),
        ("[]", 400, "invalid_json"),
        ("[" * 100_000, 400, "invalid_json"),
        (request(user="\ud800"), 400, "invalid_json"),
        (request(model="gpt-4"), 404, "model_not_found"),
        (
            request(messages=[{"role": "user", "content": "word " * 500}]),
            400,
            "context_length_exceeded",
        ),
        (request(max_tokens=500), 400, "context_length_exceeded"),
        (request(user="x" * 1_000_000), 413, "body_too_large"),
        (request(top_p=0.5), 400, "unsupported_parameter"),
        (request(seed=1), 400, "unsupported_parameter"),
        (request(min_p=0.1), 400, "unsupported_parameter"),
        (request(temperature=1.5), 400, "invalid_value"),
        (request(messages=[]), 400, "invalid_value"),
        (request(messages="Hi"), 400, "invalid_value"),
        (
            request(messages=[{"role": "user", "content": [{"type": "image_url"}]}]),
            400,
            "invalid_value",
        ),
    ],
    ids=range(15),
)
def test_a_bad_request_gets_openais_error_and_the_server_lives_on(server, api, body, status, code):
    reply = httpx.post(f"{server.base_url}/chat/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
    assert ask(api, tiny.QUESTION, top_p=1, stop="").choices[0].message.content == tiny.ANSWER


def test_the_model_stays_loaded_survives_leaving_clients_and_comes_back_if_killed(server, api):
    resident, body = descendant(server.process.pid, "serve.resident"), request(stream=True).encode()
    for _ in range(12):
        with socket.create_connection(("127.0.0.1", httpx.URL(server.base_url).port)) as leaving:
            leaving.sendall(
                b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
                b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            leaving.recv(1)
    assert curl(server) == tiny.ANSWER and not is_gone(resident)
    resident.kill()
    wait_until(lambda: is_gone(resident))
    assert curl(server) == tiny.ANSWER


def test_it_stays_on_loopback_unless_it_has_a_key(server, workspace):
    assert (
        httpx.get(f"{server.base_url}/models", headers={"Host": "rebound.example"}).status_code
        == 403
    )
    refusal = nbhelpers("serve", "--workspace", workspace.root, "--host", "0.0.0.0", expect=1)
    assert "NBHELPERS_API_KEY" in refusal.stderr


def test_the_notebook_serves_measures_and_stops(workspace):
    small = ("-p", "repeats", "1", "-p", "concurrency", "1,3", "-p", "cpu_threads", "1")
    nbhelpers("run", "--workspace", workspace.root, "--only", "serve", *small)
    shown = outputs_of(last_executed(workspace.root, "08_serve"))
    assert all(
        words in shown
        for words in (tiny.ANSWER, tiny.FOLLOW_UP_ANSWER, "vllm.entrypoints", "This QPC needs 2")
    )
    samples = results.read(workspace.root)
    assert [(s["concurrency"], s["generated_tokens"], s["check"]) for s in samples] == [
        (n, 63, "passed") for n in (1, 3, 3, 3)
    ]
    port = int(shown.partition("http://127.0.0.1:")[2].partition("/")[0])
    assert launch.free_port(port) == port


def write_gguf(model, path):
    import gguf
    import torch

    shape, tokenizer = model.shape, json.loads(model.tokenizer.path.read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(shape.dim)
    writer.add_block_count(shape.n_layers)
    writer.add_feed_forward_length(shape.hidden_dim)
    writer.add_head_count(shape.n_heads)
    writer.add_head_count_kv(shape.n_kv_heads)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    tokens = [model.tokenizer.backend.id_to_token(index) for index in range(shape.vocab_size)]
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token.startswith("<|") else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_chat_template(tiny.TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.n_layers)
    for name, tensor in torch.load(model.weights_path).items():
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_the_notebook_measures_llama_server_and_never_shows_its_key(notes, tmp_path, monkeypatch):
    program = need_program("llama-server", TEST_PROGRAMS / "llama.cpp/bin")
    write_gguf(notes.model(), tmp_path / "tiny.gguf")
    port, space = launch.free_port(), tmp_path / "empty"
    argv = [
        program,
        "-m",
        tmp_path / "tiny.gguf",
        "--alias",
        "theirs",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-t",
        "1",
        "-c",
        "1024",
        "-np",
        "2",
    ]
    server = launch.Server(argv, port, tmp_path / "log", env={"LLAMA_API_KEY": KEY})
    try:
        monkeypatch.setenv(
            "OPENAI_API_KEY", KEY
        )  # must not be sent to a server that was not named for it
        with pytest.raises(CookbookError, match="refused the key"):
            client.Endpoint(server.base_url, "theirs").stream(
                [{"role": "user", "content": "Hi"}], 1
            )
        monkeypatch.setenv("NBHELPERS_API_KEY", KEY)
        url = ("-p", "endpoint", "url", "-p", "base_url", server.base_url)
        nbhelpers(
            "run",
            "--workspace",
            space,
            "--only",
            "serve",
            *url,
            "-p",
            "repeats",
            "1",
            "-p",
            "concurrency",
            "2",
        )
    finally:
        server.stop()
    assert tiny.ANSWER in outputs_of(last_executed(space, "08_serve"))
    samples = results.read(space)
    assert [(s["model"], s["generated_tokens"], s["check"]) for s in samples] == [
        ("theirs", 63, "unchecked")
    ] * 2
    assert all(
        s["decode_tokens_per_second"] > 0 < s["time_to_first_token_seconds"] for s in samples
    )
    assert not [
        path for path in space.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]


def test_a_key_is_required_once_it_is_set(workspace, monkeypatch):
    with serving(workspace.root, env={"NBHELPERS_API_KEY": KEY}) as server:
        with pytest.raises(CookbookError, match="refused the key"):
            client.Endpoint(server.base_url)
        monkeypatch.setenv("NBHELPERS_API_KEY", KEY)
        assert (
            ask(client.Endpoint(server.base_url), tiny.QUESTION).choices[0].message.content
            == tiny.ANSWER
        )
    assert KEY not in server.log.read_text()


def test_a_web_page_is_no_api_and_gets_nothing_that_is_meant_for_openai(monkeypatch):
    received = []

    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(str(self.headers))
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<html>Welcome</html>")

    for name in ("API_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private\nX-Key: private")
    monkeypatch.setenv("NBHELPERS_API_KEY", KEY + "\r")
    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(CookbookError, match="usually ends in /v1"):
            client.Endpoint(f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert f"Bearer {KEY}\n" in received[0] and "private" not in received[0]
