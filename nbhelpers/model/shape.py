"""A model's dimensions, read from Meta's `params.json` or a Hugging Face `config.json`."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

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
LLAMA_3_CONTEXT = 8192  # what Llama 3 was trained on, before its RoPE was scaled
NO_HIGH_FREQUENCY = 10**12


@dataclass(frozen=True)
class Shape:
    """A model's dimensions under Meta's names, and the ways in which it differs from Llama."""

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
        """The distinct counts of inputs among the linear layers."""
        return {inputs for _, inputs in self.block_linears.values()}

    @property
    def widest_output(self) -> int:
        """The most outputs of a layer in a block, with queries, keys and values as one layer."""
        stacked = (self.n_heads + 2 * self.n_kv_heads) * self.head_dim
        return max(stacked, self.hidden_dim, self.dim)

    @property
    def queries_per_key(self) -> int:
        """How many query heads share one head of keys and values."""
        return self.n_heads // self.n_kv_heads

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the checkpoint, under Meta's names."""
        table = (self.vocab_size, self.dim)
        tensors: dict[str, tuple[int, ...]] = {"tok_embeddings.weight": table}
        for layer in range(self.n_layers):
            for name, size in self.block_linears.items():
                tensors[f"layers.{layer}.{name}.weight"] = size
            tensors[f"layers.{layer}.attention_norm.weight"] = (self.dim,)
            tensors[f"layers.{layer}.ffn_norm.weight"] = (self.dim,)
        tensors["norm.weight"] = (self.dim,)
        tensors["output.weight"] = table

        for layer in range(self.n_layers):
            attention = f"layers.{layer}.attention"
            if self.qkv_bias:
                for name in ("wq", "wk", "wv"):
                    outputs, _ = self.block_linears[f"attention.{name}"]
                    tensors[f"{attention}.{name}.bias"] = (outputs,)
            if self.qk_norm:
                tensors[f"{attention}.q_norm_fn.weight"] = (self.head_dim,)
                tensors[f"{attention}.k_norm_fn.weight"] = (self.head_dim,)
        return tensors

    @property
    def embedding_weights(self) -> int:
        """The weights of the embedding table."""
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
        """Calibration's peak: both sets of weights, the sensitivities, and activations."""
        return round(2e9 + 5.6 * self.linear_weights + 4e5 * self.hidden_dim)

    def has_rope(self, layer: int) -> bool:
        """Whether that block turns its queries and keys by their position."""
        return not self.no_rope_interval or (layer + 1) % self.no_rope_interval != 0

    def kv_cache_bytes(self, context_length: int) -> int:
        """The keys and values of a full context, in 32-bit floats."""
        return 2 * self.n_layers * context_length * self.n_kv_heads * self.head_dim * 4

    @property
    def fits_upstream(self) -> bool:
        """Whether `upstream_params` says all there is to say of this model.

        ExecuTorch's Llama has RoPE in every block, and fixes where Llama 3's scaling sets in.
        """
        scaling = self.rope_scaling
        if scaling and scaling["rope_type"] == "llama3":
            longest_turn = scaling["original_max_position_embeddings"] / scaling["low_freq_factor"]
            if longest_turn != LLAMA_3_CONTEXT:
                return False
        return not self.no_rope_interval

    def upstream_params(self) -> Json:
        """The `params.json` of ExecuTorch's Llama. See also `fits_upstream`."""
        params: Json = {
            "dim": self.dim,
            "n_layers": self.n_layers,
            "n_heads": self.n_heads,
            "n_kv_heads": self.n_kv_heads,
            "head_dim": self.head_dim,
            "hidden_dim": self.hidden_dim,
            "vocab_size": self.vocab_size,
            "norm_eps": self.norm_eps,
            "rope_theta": self.rope_theta,
        }
        if self.qkv_bias:
            params["attention_qkv_bias"] = True
        if self.qk_norm:
            params["use_qk_norm"] = True
            params["qk_norm_before_rope"] = True
        if scaling := self.rope_scaling:
            params["use_scaled_rope"] = True
            params["rope_scale_factor"] = scaling["factor"]
            if scaling["rope_type"] == "linear":
                # It has only Llama 3's rule, which is the linear one if no frequency is high.
                params["high_freq_factor"] = NO_HIGH_FREQUENCY
            else:
                high, low = scaling["high_freq_factor"], scaling["low_freq_factor"]
                params["high_freq_factor"] = high / low
        return params


def parts_of(name: str) -> list[str]:
    """The checkpoint's layers that one of ours stacks: `wqkv` is `wq`, `wk` and `wv`."""
    for letters in ("qkv", "qk"):
        if name.endswith(f".w{letters}"):
            return [name.removesuffix(letters) + letter for letter in letters]
    return [name]


def from_meta_params(params: Json) -> Shape:
    """The shape that Meta's `params.json` describes."""
    foreign = {"quantization_args", "lora_args", "moe_args", "vision_chunk_size"} & set(params)
    if foreign:
        raise CookbookError(
            f"params.json has {', '.join(sorted(foreign))}, so this is not a plain text Llama. "
            "Use the unquantized checkpoint of a text model."
        )
    if params.get("vocab_size") == -1:
        raise CookbookError("This is Llama 2's original folder. Use its Hugging Face form.")
    for name in ("dim", "n_heads", "n_layers", "vocab_size"):
        value = params.get(name)
        if not isinstance(value, int) or value <= 0:
            raise CookbookError(f"params.json needs {name} as a positive integer, not {value!r}.")
    scaling = _meta_rope_scaling(params)
    return Shape(
        dim=params["dim"],
        n_layers=params["n_layers"],
        n_heads=params["n_heads"],
        n_kv_heads=params.get("n_kv_heads") or params["n_heads"],
        head_dim=params.get("head_dim") or params["dim"] // params["n_heads"],
        hidden_dim=params.get("hidden_dim") or _meta_hidden_dim(params),
        vocab_size=params["vocab_size"],
        norm_eps=params.get("norm_eps", 1e-5),
        rope_theta=float(params.get("rope_theta", 10000)),
        rope_scaling=scaling,
        max_context=131072 if scaling else 0,  # Llama 3.1 and 3.2
    )


def _meta_hidden_dim(params: Json) -> int:
    multiplier = params.get("ffn_dim_multiplier") or 1
    width = int(multiplier * (8 * params["dim"] // 3))
    multiple = params.get("multiple_of", 256)
    return math.ceil(width / multiple) * multiple


def _meta_rope_scaling(params: Json) -> Json | None:
    if not params.get("use_scaled_rope"):
        return None
    factor = params.get("rope_scale_factor") or META_ROPE_FACTOR_BY_WIDTH.get(params["dim"])
    if not factor:
        raise CookbookError(
            "params.json turns scaled RoPE on without saying by how much. Add "
            '"rope_scale_factor": 32 for a Llama 3.2 model, or 8 for Llama 3.1.'
        )
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1,
        "high_freq_factor": params.get("high_freq_factor", 4),
        "original_max_position_embeddings": LLAMA_3_CONTEXT,
    }


def from_hf_config(folder: Path) -> Shape:
    """The shape that a folder's `config.json` describes."""
    declared = read_json_object(folder / "config.json")
    # Before `transformers` sees it, which would fail in its own words on a type that it lacks.
    _require_architecture(declared.get("model_type"), declared.get("architectures"))
    from transformers import AutoConfig

    return from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))


def from_config(config: Any) -> Shape:
    """The shape of a `transformers` model's configuration."""
    _require_architecture(config.model_type, config.architectures)
    rope = dict(config.rope_parameters)
    theta = rope.pop("rope_theta")
    rule = rope["rope_type"]
    if rule not in ("default", "llama3", "linear"):
        raise _unsupported(f"RoPE is scaled by the {rule!r} rule, not by 'llama3' or 'linear'")
    for name, plain in {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu"}.items():
        if getattr(config, name, plain) != plain:
            raise _unsupported(f"config.json sets {name} to {getattr(config, name)}")
    sizes = {name: getattr(config, key) for name, key in HF_KEYS.items()}
    return Shape(
        **sizes,
        head_dim=getattr(config, "head_dim", None) or sizes["dim"] // sizes["n_heads"],
        rope_theta=float(theta),
        rope_scaling=None if rule == "default" else rope,
        qkv_bias=config.model_type == "qwen2",
        qk_norm=config.model_type == "qwen3",
        no_rope_interval=config.no_rope_layer_interval if config.model_type == "smollm3" else 0,
        tied=config.tie_word_embeddings,
        max_context=_longest_context(config),
    )


def _require_architecture(model_type: str | None, classes: list[str] | None) -> None:
    if model_type not in ARCHITECTURES:
        raise _unsupported(f"architecture is {classes[0] if classes else model_type}")


def _longest_context(config: Any) -> int:
    limits = {"max_position_embeddings": config.max_position_embeddings}
    # Until the text outgrows a sliding window, attending to all of it is the same thing.
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    if window and (not layer_types or "sliding_attention" in layer_types):
        limits["sliding_window"] = window
    for name, limit in limits.items():
        if limit < SHORTEST_CONTEXT:
            raise _unsupported(f"{name} is only {limit} tokens")
    return min(limits.values())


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
