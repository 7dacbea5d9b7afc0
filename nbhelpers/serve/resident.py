"""Keeps a program loaded on the host. A process of its own, since inference holds the GIL.

It reads a request, then writes one token id for each `more`, until `end` or until it writes `end`.
"""

import json
import sys

from nbhelpers._core.upstream import use_threads
from nbhelpers.run.logits import Engine


def main(path: str, threads: str) -> None:
    use_threads(int(threads))
    engine = Engine(path)
    print("ready", flush=True)
    while request := sys.stdin.readline():
        for token in engine.generate(**json.loads(request)):
            print(token, flush=True)
            if sys.stdin.readline() != "more\n":
                break
        print("end", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
