"""The wait for the first token as a chat grows, beside llama.cpp's `llama-server`.

    python benchmarks/chat_turns.py --workspace WORKSPACE --llama-server PROGRAM --gguf FILE

The workspace needs notebooks 01 to 03, and the GGUF must be of the same model. Run it on an idle
machine. Each server goes on from its own greedy answers. Ours is then asked every turn again
with nothing in its cache, to show what reuse saves and whether it changes an answer.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import psutil

from nbhelpers._core import process
from nbhelpers.serve import client, launch
from nbhelpers.workspace import Workspace

PLACES = ["Paris", "Rome", "Cairo", "Tokyo", "London", "Berlin", "Madrid", "Delhi", "Lima", "Oslo"]
OURS, UNCACHED, THEIRS = "nbhelpers", "nbhelpers, no reuse", "llama-server"


def forget(api):
    """Put other text in the server's one cache."""
    api.client.post("/completions", body={"prompt": "Other text", "max_tokens": 1}, cast_to=object)


def ask(api, messages, tokens):
    reply = api.stream(messages, tokens)
    return {
        "ms": 1000 * reply.metrics["time_to_first_token_seconds"],
        "prompt": reply.usage.prompt_tokens,
        "cached": getattr(reply.usage.prompt_tokens_details, "cached_tokens", None),
        "text": reply.text,
    }


def chat(api, turns, tokens):
    """Each turn's messages and figures. The first turn finds nothing in the cache."""
    forget(api)
    messages = []
    for place in PLACES[:turns]:
        messages = [*messages, {"role": "user", "content": f"Tell me about {place}."}]
        yield messages, (row := ask(api, messages, tokens))
        messages = [*messages, {"role": "assistant", "content": row["text"]}]


def start(arguments, stack):
    workspace, threads, endpoints = Workspace(arguments.workspace), str(arguments.threads), {}
    ours = ["--workspace", workspace.root, "--target", "host", "--backend", "xnnpack"]
    theirs = ["-m", arguments.gguf, "--host", launch.LOOPBACK, "-c", "2048", "-np", "1"]
    commands = {
        OURS: process.python_module("nbhelpers", "serve", *ours, "--cpu-threads", threads),
        # Without --cache-ram 0 it would also keep earlier chats, and turn 1 would not be cold.
        THEIRS: [arguments.llama_server, *theirs, "--cache-ram", "0", "-t", threads],
    }
    for name, command in commands.items():
        port = launch.free_port()
        server = launch.Server([*command, "--port", str(port)], port, workspace.new_log(name))
        stack.callback(server.stop)
        endpoints[name] = client.Endpoint(server.base_url)
        ask(endpoints[name], [{"role": "user", "content": "Tell me a story."}], 8)  # a warm-up
    return endpoints


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workspace", type=Path, required=True)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--turns", type=int, default=10, choices=range(2, len(PLACES) + 1))
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    arguments = parser.parse_args()
    rows, same = [], []
    with ExitStack() as stack:
        endpoints = start(arguments, stack)
        for _ in range(arguments.rounds):
            chats = {
                name: list(chat(api, arguments.turns, arguments.tokens))
                for name, api in endpoints.items()
            }
            for name, turns in chats.items():
                rows += [{"server": name, "turn": n, **row} for n, (_, row) in enumerate(turns, 1)]
        for turn, (messages, reusing) in enumerate(chats[OURS], 1):
            forget(endpoints[OURS])
            row = ask(endpoints[OURS], messages, arguments.tokens)
            rows.append({"server": UNCACHED, "turn": turn, **row})
            same.append(row["text"] == reusing["text"])
    table = pd.DataFrame(rows).pivot_table(["ms", "prompt", "cached"], "turn", "server", "median")
    print(table.swaplevel(axis=1).sort_index(axis=1).round().to_string())
    for name, waits in table["ms"].items():
        ratio = waits.iloc[-1] / waits.iloc[0]
        print(f"RESULT {name}: first token at turn {arguments.turns} / at turn 1 = {ratio:.2f}")
    print(f"RESULT same greedy answer with and without reuse: {sum(same)} of {len(same)} turns")


if __name__ == "__main__":
    main()
