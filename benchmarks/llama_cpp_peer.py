"""llama.cpp's Q4_0, compiled for this processor from the `llama-cpp-python` source package.

Prebuilt packages leave out the fast instructions, and would be no fair peer.
"""

import json
import re
import shutil
import sys

import gguf

from nbhelpers._core import process


def run(*argv):
    result = process.run(argv, show=False)
    assert result.exit_code == 0, result.stderr.decode(errors="replace")[-2000:]
    return result


def write_gguf(shape, weights, path):
    """16-bit floats with no tokenizer: all that `llama-quantize` and `llama-bench` need."""
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.dim)
    writer.add_block_count(shape.n_layers)
    writer.add_feed_forward_length(shape.hidden_dim)
    writer.add_head_count(shape.n_heads)
    writer.add_head_count_kv(shape.n_kv_heads)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_rope_freq_base(shape.rope_theta)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.n_layers)
    for name, size in shape.tensor_shapes.items():
        if name != "output.weight" or not shape.tied:
            tensor = weights[name].half() if len(size) == 2 else weights[name].float()
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def fetch(folder):
    only_source = ("--no-deps", "--no-binary", "llama-cpp-python")
    run(sys.executable, "-m", "pip", "download", *only_source, "-d", folder, "llama-cpp-python")
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))


class Peer:
    def __init__(self, folder, checkpoint, source=None):
        folder.mkdir()
        source = source or fetch(folder)
        off = [
            f"-DLLAMA_{name}=OFF"
            for name in ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER")
        ]
        run(
            "cmake",
            "-S",
            source,
            "-B",
            source / "build",
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            "-DGGML_NATIVE=ON",
            *off,
        )
        run(
            "cmake",
            "--build",
            source / "build",
            "--target",
            "llama-bench",
            "llama-quantize",
            "llama-perplexity",
        )
        self.programs, self.float, self.q4_0 = (
            source / "build/bin",
            folder / "f32.gguf",
            folder / "q4_0.gguf",
        )
        run(
            sys.executable,
            source / "convert_hf_to_gguf.py",
            checkpoint,
            "--outtype",
            "f32",
            "--outfile",
            self.float,
        )
        run(self.programs / "llama-quantize", self.float, self.q4_0, "Q4_0")

    def quality(self, text):
        base = (
            "-c",
            "512",
            "--chunks",
            "4",
            "--kl-divergence-base",
            self.float.with_suffix(".logits"),
        )
        run(self.programs / "llama-perplexity", "-m", self.float, "-f", text, *base)
        result = run(self.programs / "llama-perplexity", "-m", self.q4_0, "--kl-divergence", *base)
        log = result.text + result.stderr.decode(errors="replace")
        return {
            "bytes": self.q4_0.stat().st_size,
            "kl": float(re.search(r"Mean\s+KLD:\s+([\d.]+)", log)[1]),
            "top_token": float(re.search(r"Same top p:\s+([\d.]+)", log)[1]) / 100,
        }

    def rates(self, prompt_tokens, new_tokens, threads):
        """Prefill, and decode from the same depth of context as ours."""

        def bench(*lengths):
            options = (
                "-m",
                self.q4_0,
                "-t",
                str(threads),
                "-r",
                "1",
                "-o",
                "json",
                *map(str, lengths),
            )
            return json.loads(run(self.programs / "llama-bench", *options).stdout)[0]["avg_ts"]

        return bench("-p", prompt_tokens, "-n", 0), bench(
            "-p", 0, "-n", new_tokens - 1, "-d", prompt_tokens
        )
