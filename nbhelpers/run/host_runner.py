"""`llama_main` for this computer: the same flags and output, over ExecuTorch's Python runtime.

It runs ExecuTorch's own `TextLLMRunner`. The Python binding of that class cannot ignore EOS or
trace, so those two flags take the same steps in Python instead.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from nbhelpers._core import collect_garbage_rarely, upstream
from nbhelpers._core.worker import peak_rss_mib


def parse_flags(argv: list[str]) -> argparse.Namespace:
    """Those of `llama_main`'s flags that apply here, with its defaults."""

    def boolean(text: str) -> bool:
        return text.lower() in ("1", "true", "yes")

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("model_path", "tokenizer_path"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("prompt", "prompt_file", "etdump_path"):
        parser.add_argument(f"--{name}", default="")
    parser.add_argument("--temperature", type=float, default=0.8)
    numbers = {"seq_len": 128, "max_new_tokens": -1, "cpu_threads": -1, "num_bos": 0}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("warmup", "ignore_eos"):
        parser.add_argument(f"--{name}", type=boolean, nargs="?", const=True, default=False)
    return parser.parse_args(argv)


def log(message: str) -> None:
    """Write to stderr, in the form of the Python runtime's own lines."""
    print(f"[host_runner.py:0] {message}", file=sys.stderr, flush=True)


def run_text_llm_runner(flags: argparse.Namespace, prompt: str) -> None:
    """Generate with upstream's runner, which prints the text and the summary itself."""
    llm = upstream.llm_runner()
    runner = llm.TextLLMRunner(flags.model_path, flags.tokenizer_path)
    name = "max_new_tokens" if flags.max_new_tokens > 0 else "seq_len"
    settings = {name: getattr(flags, name), "temperature": flags.temperature}
    if flags.warmup:
        runner.generate(prompt, llm.GenerationConfig(echo=False, warming=True, **settings))
        runner.reset()
    runner.generate(prompt, llm.GenerationConfig(num_bos=flags.num_bos, **settings))


def run_step_by_step(flags: argparse.Namespace, prompt: str) -> None:
    """Generate with a loop of our own, and print what upstream's runner would."""
    import tokenizers

    from nbhelpers.run.logits import Engine  # only here: it takes seconds to import torch

    def now() -> int:
        return time.time_ns() // 1_000_000

    tokenizer = tokenizers.Tokenizer.from_file(flags.tokenizer_path)
    tokens = tokenizer.encode(prompt, add_special_tokens=flags.num_bos > 0).ids
    stats = {"model_load_start_ms": now()}
    engine = Engine(flags.model_path, trace=bool(flags.etdump_path), warm_up=False)
    if not flags.etdump_path:
        # The first call loads the method. A file with a prompt cache must find nothing to skip.
        engine.feed([1 if tokens[:1] == [0] else 0], 0)
    stats["model_load_end_ms"] = now()
    (context,) = engine.metadata("get_max_context_len") or engine.metadata("get_max_seq_len")
    if len(tokens) >= context:
        raise RuntimeError(f"num_prompt_tokens {len(tokens)} >= max_context_len {context}")
    wanted = flags.max_new_tokens if flags.max_new_tokens > 0 else flags.seq_len - len(tokens)
    limit = max(1, min(wanted, context - len(tokens)))
    stop_ids = [] if flags.ignore_eos else engine.metadata("get_eos_ids")
    if flags.warmup:
        without_bos = tokenizer.encode(prompt, add_special_tokens=False).ids  # as in llama_main
        list(engine.generate(without_bos, limit, 0, stop_ids))
        log("Warmup run finished!")

    print(prompt, end="", flush=True)
    stream, produced = tokenizers.decoders.DecodeStream(skip_special_tokens=False), []
    stats["inference_start_ms"] = now()
    for token in engine.generate(tokens, limit, flags.temperature, stop_ids):
        stats.setdefault("first_token_ms", now())
        produced.append(token)
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    stats |= {"inference_end_ms": now(), "prompt_eval_end_ms": stats["first_token_ms"]}
    stats |= {"prompt_tokens": len(tokens), "generated_tokens": len(produced) - 1}
    if produced[-1] in stop_ids:
        print()
    print(f"\nPyTorchObserver {json.dumps(stats)}")
    if flags.etdump_path:
        engine.module.write_etdump_result_to_file(flags.etdump_path)


def main(argv: list[str]) -> int:
    """Run once, and return the exit code."""
    flags = parse_flags(argv)
    try:
        if not 0 <= flags.temperature <= 1:
            raise RuntimeError(f"Temperature must be in [0, 1], got {flags.temperature}")
        prompt = Path(flags.prompt_file).read_bytes().decode() if flags.prompt_file else None
        upstream.use_threads(flags.cpu_threads)
        run = run_step_by_step if flags.ignore_eos or flags.etdump_path else run_text_llm_runner
        run(flags, prompt or flags.prompt)
    except (RuntimeError, OSError) as error:
        log(str(error))
        log("Failed to run llama runner")
        return 1
    log(f"RSS after all, of this process alone: {peak_rss_mib():f} MiB")
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    collect_garbage_rarely()
    code = main(sys.argv[1:])
    sys.stdout.flush()
    os._exit(code)  # unloading torch takes longer than a short answer
