"""A model's dimensions, read from Meta's `params.json` or a Hugging Face `config.json`."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nbhelpers._core import CookbookError, Json, read_json_object

# Meta's params.json says that RoPE is scaled but not by how much. The width tells the release.
META_ROPE_FACTOR_BY_WIDTH = {2048: 32, 3072: 32, 4096: 8, 8192: 8}
HF_KEYS = {  # what config.json calls the fields of a Shape
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
}
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")  # as config.json's model_type
SHORTEST_CONTEXT = 64  # less would not hold a chat prompt and its answer


@dataclass(frozen=True)
class Shape:
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    hidden_dim: int
    vocab_size: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Json | None = None  # in Hugging Face's terms
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3: RMSNorm on each head's queries and keys, before RoPE
    no_rope_interval: int = 0  # SmolLM3: every nth block has no RoPE
    tied: bool = False  # the output layer is the embedding table
    max_context: int = 0  # the most tokens for which it is right; 0 if unknown

    @property
    def block_linears(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each linear layer in a transformer block."""
        queries, keys = self.n_heads * self.head_dim, self.n_kv_heads * self.head_dim
        return {
            "attention.wq": (queries, self.dim),
            "attention.wk": (keys, self.dim),
            "attention.wv": (keys, self.dim),
            "attention.wo": (self.dim, queries),
            "feed_forward.w1": (self.hidden_dim, self.dim),
            "feed_forward.w3": (self.hidden_dim, self.dim),
            "feed_forward.w2": (self.dim, self.hidden_dim),
        }

    @property
    def input_widths(self) -> set[int]:
        return {inputs for _, inputs in self.block_linears.values()}

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the checkpoint, under Meta's names."""
        table, norm = (self.vocab_size, self.dim), (self.dim,)
        block = {**self.block_linears, "attention_norm": norm, "ffn_norm": norm}
        layers = {f"layers.{i}.{k}": v for i in range(self.n_layers) for k, v in block.items()}
        named = {"tok_embeddings": table, **layers, "norm": norm, "output": table}
        tensors = {f"{name}.weight": sizes for name, sizes in named.items()}
        for prefix in (f"layers.{i}.attention." for i in range(self.n_layers)):
            for name in ("wq", "wk", "wv") if self.qkv_bias else ():
                tensors[f"{prefix}{name}.bias"] = tensors[f"{prefix}{name}.weight"][:1]
            for name in ("q_norm_fn", "k_norm_fn") if self.qk_norm else ():
                tensors[f"{prefix}{name}.weight"] = (self.head_dim,)
        return tensors

    @property
    def embedding_weights(self) -> int:
        return self.vocab_size * self.dim

    @property
    def linear_weights(self) -> int:
        """The weights that each generated token reads: every block and the output layer."""
        block = sum(math.prod(sizes) for sizes in self.block_linears.values())
        return self.n_layers * block + self.embedding_weights

    @property
    def frequent_tokens(self) -> int:
        """The first sixth of the vocabulary, which calibration gives more bits, in whole tiles."""
        return max(self.vocab_size // 48, 1) * 8

    @property
    def calibration_bytes(self) -> int:
        """The checkpoint, the integers, the layers' sensitivities, and activations."""
        return round(1.5e9 + 5 * self.linear_weights + 4e5 * self.hidden_dim)

    def has_rope(self, layer: int) -> bool:
        return not self.no_rope_interval or (layer + 1) % self.no_rope_interval != 0

    def kv_cache_bytes(self, context_length: int) -> int:
        return 2 * self.n_layers * context_length * self.n_kv_heads * self.head_dim * 4

    def upstream_params(self) -> Json:
        """The `params.json` of ExecuTorch's Llama, which has no blocks without RoPE."""
        params = dict(list(vars(self).items())[:9])  # the fields up to rope_theta
        params |= {"attention_qkv_bias": True} if self.qkv_bias else {}
        params |= {"use_qk_norm": True, "qk_norm_before_rope": True} if self.qk_norm else {}
        if self.rope_scaling and self.rope_scaling["rope_type"] == "llama3":
            params |= {"use_scaled_rope": True, "rope_scale_factor": self.rope_scaling["factor"]}
        return params


def from_meta_params(params: Json) -> Shape:
    if foreign := {"quantization_args", "lora_args", "moe_args", "vision_chunk_size"} & {*params}:
        raise CookbookError(
            f"params.json has {', '.join(sorted(foreign))}, so this is not a plain text Llama. "
            "Use the unquantized checkpoint of a text model."
        )
    if params.get("vocab_size") == -1:
        raise CookbookError("This is Llama 2's original folder. Use its Hugging Face form.")
    for name in (names := ("dim", "n_heads", "n_layers", "vocab_size")):
        if not isinstance(value := params.get(name), int) or value <= 0:
            raise CookbookError(f"params.json needs {name} as a positive integer, not {value!r}.")
    dim, n_heads, n_layers, vocab_size = (params[name] for name in names)
    hidden_dim = int((params.get("ffn_dim_multiplier") or 1) * (8 * dim // 3))
    multiple = params.get("multiple_of", 256)
    scaling = None
    if params.get("use_scaled_rope"):
        factor = params.get("rope_scale_factor") or META_ROPE_FACTOR_BY_WIDTH.get(dim)
        if not factor:
            raise CookbookError(
                "params.json turns scaled RoPE on without saying by how much. Add "
                '"rope_scale_factor": 32 for a Llama 3.2 model, or 8 for Llama 3.1.'
            )
        scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1}
        scaling["high_freq_factor"] = params.get("high_freq_factor", 4)
        scaling["original_max_position_embeddings"] = 8192
    return Shape(
        dim=dim,
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=params.get("n_kv_heads") or n_heads,
        head_dim=params.get("head_dim") or dim // n_heads,
        hidden_dim=params.get("hidden_dim") or math.ceil(hidden_dim / multiple) * multiple,
        vocab_size=vocab_size,
        norm_eps=params.get("norm_eps", 1e-5),
        rope_theta=float(params.get("rope_theta", 10000)),
        rope_scaling=scaling,
        max_context=131072 if scaling else 0,  # Llama 3.1 and 3.2
    )


def from_hf_config(folder: Path) -> Shape:
    declared = read_json_object(folder / "config.json")
    if (kind := declared.get("model_type")) not in ARCHITECTURES:
        raise _unsupported(f"architecture is {(declared.get('architectures') or [kind])[0]}")
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    rope = dict(config.rope_parameters)
    theta, rule = rope.pop("rope_theta"), rope["rope_type"]
    if rule not in ("default", "llama3", "linear"):
        raise _unsupported(f"RoPE is scaled by the {rule!r} rule, not by 'llama3' or 'linear'")
    for name, plain in {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu"}.items():
        if getattr(config, name, plain) != plain:
            raise _unsupported(f"config.json sets {name} to {getattr(config, name)}")
    limits = {"max_position_embeddings": config.max_position_embeddings}
    # Until the text outgrows a sliding window, attending to all of it is the same thing.
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and (window := getattr(config, "sliding_window", None)):
        limits["sliding_window"] = window
    for name in (name for name in limits if limits[name] < SHORTEST_CONTEXT):
        raise _unsupported(f"{name} is only {limits[name]} tokens")
    sizes = {name: getattr(config, key) for name, key in HF_KEYS.items()}
    return Shape(
        **sizes,
        head_dim=getattr(config, "head_dim", None) or sizes["dim"] // sizes["n_heads"],
        rope_theta=float(theta),
        rope_scaling=None if rule == "default" else rope,
        qkv_bias=kind == "qwen2",
        qk_norm=kind == "qwen3",
        no_rope_interval=config.no_rope_layer_interval if kind == "smollm3" else 0,
        tied=config.tie_word_embeddings,
        max_context=min(limits.values()),
    )


def _unsupported(what: str) -> CookbookError:
    return CookbookError(
        f"This model's {what}. The cookbook exports plain Llama, Mistral, Qwen2, Qwen2.5, Qwen3 "
        "and SmolLM3. For another model, use ExecuTorch's own exporter, and give its file as `pte`."
    )


# For estimates only, so that a model can be sized before its licence is accepted.
_SMOLLM2 = partial(Shape, vocab_size=49152, norm_eps=1e-5, rope_theta=1e5, max_context=8192)
_LLAMA_3_2 = partial(Shape, vocab_size=128256, norm_eps=1e-5, rope_theta=5e5, max_context=131072)
KNOWN_SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _SMOLLM2(576, 30, 9, 3, 64, 1536, tied=True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": _SMOLLM2(960, 32, 15, 5, 64, 2560, tied=True),
    "meta-llama/Llama-3.2-1B-Instruct": _LLAMA_3_2(2048, 16, 32, 8, 64, 8192, tied=True),
    "meta-llama/Llama-3.2-3B-Instruct": _LLAMA_3_2(3072, 28, 24, 8, 128, 8192, tied=True),
}
