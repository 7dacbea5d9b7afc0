"""Run float or quantized weights in `transformers`, with none of the package's own arithmetic."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

BLOCK_NAMES = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.q_norm_fn": "self_attn.q_norm",
    "attention.k_norm_fn": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
INTERLEAVED = ("attention.wq", "attention.wk", "attention.q_norm_fn", "attention.k_norm_fn")


@torch.no_grad()
def reference_logits(shape, stored, tokens):
    """The logits after each token. With no table, the embedding comes from the output layer."""
    config = AutoConfig.for_model(
        "qwen3" if shape.qk_norm else "llama",
        hidden_size=shape.dim,
        intermediate_size=shape.hidden_dim,
        num_hidden_layers=shape.n_layers,
        num_attention_heads=shape.n_heads,
        num_key_value_heads=shape.n_kv_heads,
        head_dim=shape.head_dim,
        vocab_size=shape.vocab_size,
        rms_norm_eps=shape.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
        attention_bias=shape.qkv_bias,  # the output layer's, which we lack, starts at zero
        tie_word_embeddings=False,
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    output = floats(stored, "output").clone()
    if "frequent_output.weight" in stored:
        finer = floats(stored, "frequent_output")
        output[: len(finer)] += finer
    if "tok_embeddings.weight" in stored:
        table = floats(stored, "tok_embeddings")
    else:
        table = output @ floats(stored, "output_to_embedding").T
        table += stored["output_to_embedding.bias"]
    model.model.embed_tokens.weight.copy_(table)
    model.lm_head.weight.copy_(output)
    model.model.norm.weight.copy_(stored["norm.weight"])
    for index, block in enumerate(model.model.layers):
        fill_block(block, stored, f"layers.{index}", shape.head_dim)
        if shape.no_rope_interval and (index + 1) % shape.no_rope_interval == 0:
            block.self_attn.register_forward_pre_hook(without_rope, with_kwargs=True)
    return model(tokens[None]).logits[0]


def floats(stored, name):
    weight = stored[f"{name}.weight"]
    if f"{name}.scales" not in stored:
        return weight
    scales = stored[f"{name}.scales"]
    if weight.dtype == torch.int8:
        return weight * scales
    integers = torch.stack([weight // 16, weight % 16], -1).flatten(1).float() - 8
    matrix = integers * scales.repeat_interleave(integers.shape[1] // scales.shape[1], 1)
    return matrix + floats(stored, f"{name}.fine") if f"{name}.fine.weight" in stored else matrix


def fill_block(block, stored, prefix, head_dim):
    for ours, theirs in BLOCK_NAMES.items():
        name = f"{prefix}.{ours}"
        if f"{name}.weight" not in stored:
            continue
        tensors = {"weight": floats(stored, name), "bias": stored.get(f"{name}.bias")}
        for kind, tensor in tensors.items():
            if tensor is None:
                continue
            if ours in INTERLEAVED:  # it turns channel i with i + half; we turn 2i with 2i + 1
                tensor = tensor.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            block.get_parameter(f"{theirs}.{kind}").copy_(tensor)


def without_rope(_module, arguments, keywords):
    cos, sin = keywords["position_embeddings"]
    return arguments, keywords | {"position_embeddings": (torch.ones_like(cos), sin * 0)}
