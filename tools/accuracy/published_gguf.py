"""Writes GGUF files with the tensors of the models that the language studies ran.

The shapes are those of the models' configs, and the names are llama.cpp's. A file is sparse: it has a header,
and a hole where its weights would be.
"""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np

Shapes = dict[str, tuple[int, ...]]  # rows first, as NumPy has them
Mix = Callable[[str, int, int], str]  # a matrix's type from its name, its layer and the number of layers


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    hidden: int
    vocabulary: int
    heads: int
    key_heads: int
    head: int = 128
    feed_forward: int = 0
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    shared_width: int = 0
    dense_layers: int = 0  # the first ones, of a mixture
    linear_heads: int = 0  # three layers in four then have linear attention
    context: int = 262144
    keys: dict[str, int] = field(default_factory=dict)


def gated(suffix: str, width: int, hidden: int, *experts: int) -> Shapes:
    up = (*experts, width, hidden)
    return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": (*experts, hidden, width)}


def plain_attention(model: Model) -> Shapes:
    queries, keys = model.heads * model.head, model.key_heads * model.head
    gates = queries if model.linear_heads else 0
    shapes: Shapes = {"attn_q": (queries + gates, model.hidden), "attn_output": (model.hidden, queries)}
    shapes |= dict.fromkeys(("attn_k", "attn_v"), (keys, model.hidden))
    if model.architecture.startswith("qwen3"):
        shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (model.head,))
    if model.architecture in ("qwen2", "gpt-oss"):
        shapes |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
    if model.architecture == "gpt-oss":
        shapes |= {"attn_output.bias": (model.hidden,), "attn_sinks": (model.heads,)}
    return shapes


def latent_attention(model: Model) -> Shapes:
    rank, query_rank = model.keys["attention.kv_lora_rank"], model.keys["attention.q_lora_rank"]
    rotated, value = model.keys["rope.dimension_count"], model.keys["attention.value_length_mla"]
    key = model.keys["attention.key_length_mla"]
    return {
        "attn_q_a": (query_rank, model.hidden),
        "attn_q_a_norm": (query_rank,),
        "attn_q_b": (model.heads * key, query_rank),
        "attn_kv_a_mqa": (rank + rotated, model.hidden),
        "attn_kv_a_norm": (rank,),
        "attn_k_b": (model.heads, rank, key - rotated),
        "attn_v_b": (model.heads, value, rank),
        "attn_output": (model.hidden, model.heads * value),
    }


LINEAR_HEAD, LINEAR_KEY_HEADS, CONVOLUTION = 128, 16, 4


def linear_attention(model: Model) -> Shapes:
    heads, hidden = model.linear_heads, model.hidden
    values = heads * LINEAR_HEAD
    shapes: Shapes = {"ssm_a.": (heads,), "ssm_norm": (LINEAR_HEAD,), "ssm_beta": (heads, hidden)}
    if model.architecture == "glm5-next":
        shapes |= {f"attn_{part}": (values, hidden) for part in "qkv"}
        shapes |= {f"ssm_conv1d_{part}": (values, 1, CONVOLUTION) for part in "qkv"}
        shapes |= {f"ssm_{part}_a": (LINEAR_HEAD, hidden) for part in "fg"}
        shapes |= {f"ssm_{part}_b": (values, LINEAR_HEAD) for part in "fg"}
        return shapes | {"ssm_dt.bias": (values,), "attn_output": (hidden, values)}
    mixed = values + 2 * LINEAR_KEY_HEADS * LINEAR_HEAD
    return shapes | {
        "attn_qkv": (mixed, hidden),
        "attn_gate": (values, hidden),
        "ssm_conv1d": (mixed, CONVOLUTION),
        "ssm_alpha": (heads, hidden),
        "ssm_dt.bias": (heads,),
        "ssm_out": (hidden, values),
    }


def feed_forward(model: Model, layer: int) -> Shapes:
    if not model.experts or layer < model.dense_layers:
        return gated("", model.feed_forward, model.hidden)
    shapes = gated("_exps", model.expert_width, model.hidden, model.experts)
    shapes["ffn_gate_inp"] = (model.experts, model.hidden)
    if model.architecture == "gpt-oss":
        shapes |= {f"{name}.bias": shape[:-1] for name, shape in shapes.items()}
    if model.shared_width:
        shapes |= gated("_shexp", model.shared_width, model.hidden)
    if model.shared_width and model.architecture.startswith("qwen"):
        shapes["ffn_gate_inp_shexp"] = (model.hidden,)
    return shapes


def is_linear(model: Model, layer: int) -> bool:
    return model.linear_heads > 0 and layer % 4 != 3


def shapes_of(model: Model) -> Shapes:
    table = (model.vocabulary, model.hidden)
    shapes: Shapes = {"token_embd": table, "output_norm": (model.hidden,), "output": table}
    attention = latent_attention if "attention.kv_lora_rank" in model.keys else plain_attention
    has_post_norm = model.architecture in ("qwen35", "qwen35moe", "qwen3next", "gpt-oss")
    norms = ("attn_norm", "post_attention_norm" if has_post_norm else "ffn_norm")
    for layer in range(model.layers):
        block = linear_attention(model) if is_linear(model, layer) else attention(model)
        block |= feed_forward(model, layer) | dict.fromkeys(norms, (model.hidden,))
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    return {
        name.rstrip(".") if name.endswith((".", ".bias")) else f"{name}.weight": shape
        for name, shape in shapes.items()
    }


def keys_of(model: Model) -> dict[str, int]:
    keys = {
        "block_count": model.layers,
        "context_length": model.context,
        "embedding_length": model.hidden,
        "vocab_size": model.vocabulary,
        "feed_forward_length": model.feed_forward or model.expert_width,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.key_heads,
        "attention.key_length": model.head,
        "attention.value_length": model.head,
        "expert_count": model.experts,
        "expert_used_count": model.top_k,
        "expert_feed_forward_length": model.expert_width,
        "expert_shared_feed_forward_length": model.shared_width,
        "leading_dense_block_count": model.dense_layers,
    }
    if model.linear_heads:
        keys |= {
            "full_attention_interval": 4,
            "ssm.conv_kernel": CONVOLUTION,
            "ssm.state_size": LINEAR_HEAD,
            "ssm.group_count": LINEAR_KEY_HEADS,
            "ssm.time_step_rank": model.linear_heads,
            "ssm.inner_size": model.linear_heads * LINEAR_HEAD,
        }
    return {key: value for key, value in keys.items() if value} | model.keys


def mix(rest: str, **by_pattern: str) -> Mix:
    """The first pattern that a name holds decides its type."""
    return lambda name, *_: next((kind for part, kind in by_pattern.items() if part in name), rest)


def q4_k_m(name: str, layer: int, layers: int) -> str:
    """The main rule of llama.cpp's src/llama-quant.cpp."""
    has_more_bits = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    is_sensitive = re.search(r"attn_v\.|attn_qkv|ffn_down", name)
    return "q6_k" if name == "output.weight" or (is_sensitive and has_more_bits) else "q4_k"


def types_of(model: Model, weights: Mix) -> dict[str, gguf.GGMLQuantizationType]:
    types = {}
    for name, shape in shapes_of(model).items():
        layer = int(name.split(".")[1]) if name.startswith("blk.") else 0
        is_plain = len(shape) == 1 or re.search(r"\.bias$|gate_inp|conv1d", name)
        kind = gguf.GGMLQuantizationType["F32" if is_plain else weights(name, layer, model.layers).upper()]
        fits_blocks = shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
        types[name] = kind if fits_blocks else gguf.GGMLQuantizationType.Q8_0
    return types


def size_of(shape: tuple[int, ...], kind: gguf.GGMLQuantizationType) -> int:
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    return int(math.prod(shape) // elements * size)


def write_header(path: Path, model: Model, weights: Mix) -> gguf.GGUFWriter:
    """The writer is left open, for the tensors' data."""
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in keys_of(model).items():
        if key == "attention.head_count_kv" and model.architecture == "glm5-next":
            heads = [0 if is_linear(model, layer) else value for layer in range(model.layers)]
            writer.add_head_count_kv(heads)
        else:
            writer.add_uint32(f"{model.architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    types = types_of(model, weights)
    for name, shape in shapes_of(model).items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size_of(shape, types[name]), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def write_sparse(path: Path, model: Model, weights: Mix) -> None:
    write_header(path, model, weights).close()
    types = types_of(model, weights)
    sizes = [path.stat().st_size, *(size_of(shape, types[name]) for name, shape in shapes_of(model).items())]
    os.truncate(path, sum(gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT) for size in sizes))


def latent_keys(key: int, value: int, rotated: int) -> dict[str, int]:
    return {
        "attention.q_lora_rank": 1536,
        "attention.kv_lora_rank": 512,
        "attention.key_length": 512 + rotated,
        "attention.value_length": 512,
        "attention.key_length_mla": key,
        "attention.value_length_mla": value,
        "rope.dimension_count": rotated,
        "expert_shared_count": 1,
    }


# fmt: off
QWEN36 = Model("qwen35moe", 40, 2048, 248320, 16, 2, 256, experts=256, top_k=8, expert_width=512,
               shared_width=512, linear_heads=32)
QWEN38 = Model("qwen35", 64, 5120, 248320, 24, 4, 256, 17408, linear_heads=48)
MIXTRAL = Model("llama", 32, 4096, 32000, 32, 8, experts=8, top_k=2, expert_width=14336, context=32768)
Q4_0 = mix("q4_0", attn_="q4_0", output="q6_k")


def gpt_oss(layers: int, experts: int) -> Model:
    return Model("gpt-oss", layers, 2880, 201088, 64, 8, 64, experts=experts, top_k=4, expert_width=2880,
                 context=131072, keys={"attention.sliding_window": 128})


def deepseek_v3(top_k: int) -> Model:
    return Model("deepseek2", 61, 7168, 129280, 128, 1, 192, 18432, 256, top_k, 2048, 2048, 3, context=163840,
                 keys=latent_keys(192, 128, 64))


# Unsloth's mixes (UD) follow no rule, so theirs here are plain ones of the same size.
FILES: dict[str, tuple[Model, Mix]] = {
    "llama-7b q4_0": (Model("llama", 32, 4096, 32000, 32, 32, 128, 11008, context=4096), Q4_0),
    "llama-13b q4_0": (Model("llama", 40, 5120, 32000, 40, 40, 128, 13824, context=4096), Q4_0),
    "llama-13b f16": (Model("llama", 40, 5120, 32000, 40, 40, 128, 13824, context=4096), mix("f16")),
    "llama-33b q4_0": (Model("llama", 60, 6656, 32000, 52, 52, 128, 17920, context=2048), Q4_0),
    "llama-3-8b q4_0": (Model("llama", 32, 4096, 128256, 32, 8, 128, 14336, context=131072), Q4_0),
    "qwen2.5-32b q4_k_m": (Model("qwen2", 64, 5120, 152064, 40, 8, 128, 27648, context=32768), q4_k_m),
    "qwen3-8b q4_k_m": (Model("qwen3", 36, 4096, 151936, 32, 8, 128, 12288, context=40960), q4_k_m),
    "qwen3-14b q4_k_m": (Model("qwen3", 40, 5120, 151936, 40, 8, 128, 17408, context=40960), q4_k_m),
    "qwen3-30b-a3b q4_k_m": (Model("qwen3moe", 48, 2048, 151936, 32, 4, 128, 6144, 128, 8, 768,
                                   context=40960), q4_k_m),
    "qwen3.6-35b-a3b ud-q4_k_m": (QWEN36, mix("q8_0", down_exps="q5_k", _exps="q4_k", attn_="q8_0",
                                              output="q6_k")),
    "qwen3.8-27b ud-q4_k_m": (QWEN38, mix("q4_k", attn_="q5_k", ssm_out="q5_k", output="q6_k")),
    "qwen3.8-27b iq3_xxs": (QWEN38, mix("iq3_xxs", attn_="iq3_s", token_embd="iq3_s", output="q5_k")),
    "qwen3-coder-next q4_k_m": (Model("qwen3next", 48, 2048, 151936, 16, 2, 256, 5120, 512, 10, 512, 512,
                                      linear_heads=32), q4_k_m),
    "gpt-oss-20b mxfp4": (gpt_oss(24, 32), mix("q8_0", _exps="mxfp4")),
    "gpt-oss-120b f16": (gpt_oss(36, 128), mix("f16", _exps="mxfp4")),
    "deepseek-v3 q4_k_m": (deepseek_v3(8), q4_k_m),
    "deepseek-v3 q4_k_m, top 6": (deepseek_v3(6), q4_k_m),
    # Without its small tensors for hyper-connections and for sparse attention's index.
    "glm-5.3-flash ud-iq2_xxs": (Model("glm5-next", 45, 4096, 154880, 64, 1, 256, 12288, 288, 8, 2048, 2048,
                                       3, 64, keys=latent_keys(256, 256, 0) | {"kda.head_dim": LINEAR_HEAD}),
                                 mix("q5_k", down_exps="iq3_s", _exps="iq2_xxs")),
    # K-quants of the same size stand in for HQQ.
    "mixtral-8x7b hqq": (MIXTRAL, mix("f16", down_exps="q3_k", _exps="q2_k", attn_="q4_k")),
}
# fmt: on
