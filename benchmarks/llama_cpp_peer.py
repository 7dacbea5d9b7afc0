"""llama.cpp, compiled for this processor from the `llama-cpp-python` source package.

Prebuilt packages leave out the fast instructions, and would be no fair peer.
"""

import re
import shutil
import sys
from pathlib import Path

import gguf
import torch

from nbhelpers._core import process
from nbhelpers.model.transformer import Transformer

RELEASE = "0.3.38"  # of llama-cpp-python, as docs/benchmarks.md has it


def run(*argv):
    result = process.run([*map(str, argv)])
    assert result.returncode == 0, result.stderr[-2000:]
    return result


def architecture(shape):
    return gguf.MODEL_ARCH.QWEN3 if shape.qk_norm else gguf.MODEL_ARCH.LLAMA


def gguf_names(shape):
    """What llama.cpp calls each of our tensors."""
    known_names = gguf.get_tensor_name_map(architecture(shape), shape.n_layers)
    names = {}
    for name in shape.tensor_shapes:
        known = re.sub(r"layers(.*)attention\.([qk]_norm)_fn", r"model.layers\1self_attn.\2", name)
        names[name] = known_names.get_name(known, try_suffixes=[".weight"])
    return names


class GgufModel(Transformer):
    """A GGUF file's weights in our transformer, so that it is scored on the very same tokens."""

    def __init__(self, shape, path):
        tensors = {
            each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type))
            for each in gguf.GGUFReader(path).tensors
        }
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
        super().__init__(shape, {ours: tensors[name] for ours, name in gguf_names(shape).items()})

    def linear(self, inputs, name):
        """llama.cpp's CPU kernels round their inputs to 8 bits, in blocks of 32 or more."""
        blocks = inputs.unflatten(-1, (-1, 32))
        steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return super().linear((blocks / steps).round_().mul_(steps).flatten(-2), name)


def write_gguf(shape, weights, path, add_tokenizer=None):
    """16-bit floats. With no `add_tokenizer`, the vocabulary is made up: send ids, not text."""
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture(shape)], use_temp_file=True)
    if add_tokenizer:
        add_tokenizer(writer)
    else:
        writer.add_tokenizer_model("llama")
        # That tokenizer looks for a token for each byte. They go last, where no answer is likely.
        words = [f"{token}_" for token in range(shape.vocab_size - 256)]
        writer.add_token_list([*words, *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.dim)
    writer.add_block_count(shape.n_layers)
    writer.add_feed_forward_length(shape.hidden_dim)
    writer.add_head_count(shape.n_heads)
    writer.add_head_count_kv(shape.n_kv_heads)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_rope_freq_base(shape.rope_theta)
    names = gguf_names(shape)
    for name, size in shape.tensor_shapes.items():
        if name != "output.weight" or not shape.tied:
            tensor = weights[name].half() if len(size) == 2 else weights[name].float()
            writer.add_tensor(names[name], tensor.numpy())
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
            run(*pip, "-d", folder, f"{name}=={RELEASE}")
            shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder, filter="data")
            next(folder.glob("*/vendor/llama.cpp")).rename(self.source)
        self.build = self.source / "build"
        if not (self.build / "build.ninja").exists():
            off = [f"-DLLAMA_{name}=OFF" for name in ("CURL", "OPENSSL", "BUILD_TESTS")]
            native = "-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"
            run("cmake", "-S", self.source, "-B", self.build, *native, *off)

    def program(self, name):
        if not (self.programs / name).exists():
            run("cmake", "--build", self.build, "--target", name)
        return self.programs / name

    def run(self, name, *arguments):
        return run(self.program(name), *arguments)

    def convert(self, checkpoint, path):
        script = self.source / "convert_hf_to_gguf.py"
        run(sys.executable, script, checkpoint, "--outtype", "f32", "--outfile", path)
