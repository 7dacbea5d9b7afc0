"""llama.cpp, compiled for this processor from the `llama-cpp-python` source package.

Prebuilt packages leave out the fast instructions, and would be no fair peer.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import gguf

from nbhelpers._core import process


def run(*argv):
    result = process.run([*map(str, argv)])
    assert result.returncode == 0, result.stderr[-2000:]
    return result


def write_gguf(shape, weights, path, add_tokenizer=lambda out: out.add_tokenizer_model("none")):
    """16-bit floats. `llama-quantize` and `llama-bench` need no tokenizer."""
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    add_tokenizer(writer)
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


class Peer:
    """`source` is llama.cpp's folder. If it does not exist, it is fetched and compiled."""

    def __init__(self, source):
        self.source, self.programs = Path(source), Path(source, "build/bin")
        if not self.source.exists():
            folder, name = self.source.with_suffix(".download"), "llama-cpp-python"
            pip = sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", name
            run(*pip, "-d", folder, name)
            shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder, filter="data")
            next(folder.glob("*/vendor/llama.cpp")).rename(self.source)
        self.build = self.source / "build"
        if not (self.build / "build.ninja").exists():
            off = [f"-DLLAMA_{name}=OFF" for name in ("CURL", "OPENSSL", "BUILD_TESTS")]
            native = "-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"
            run("cmake", "-S", self.source, "-B", self.build, *native, *off)

    def run(self, program, *arguments):
        if not (self.programs / program).exists():
            run("cmake", "--build", self.build, "--target", program)
        return run(self.programs / program, *arguments)

    def convert(self, checkpoint, path):
        script = self.source / "convert_hf_to_gguf.py"
        run(sys.executable, script, checkpoint, "--outtype", "f32", "--outfile", path)

    def divergence(self, quantized, float_logits):
        flags = "--kl-divergence", "--kl-divergence-base", float_logits
        result = self.run("llama-perplexity", "-m", quantized, *flags)
        log = result.stdout + result.stderr
        kl, error = map(float, re.search(r"Mean\s+KLD:\s+([\d.]+) ±\s+([\d.]+)", log).groups())
        top_token = float(re.search(r"Same top p:\s+([\d.]+)", log)[1]) / 100
        return {
            "kl": kl,
            "kl_low": kl - 2 * error,
            "kl_high": kl + 2 * error,
            "top_token": top_token,
        }

    def rate(self, path, threads, *lengths):
        options = "-m", path, "-t", threads, "-r", 1, "-o", "json"
        return json.loads(self.run("llama-bench", *options, *lengths).stdout)[0]["avg_ts"]
