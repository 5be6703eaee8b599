"""GGUF headers of small models, written with the real `gguf` package."""

import math

import gguf
import numpy as np

HIDDEN, VOCABULARY, HEADS, KEY_HEADS, HEAD, WIDE, EXPERTS, TOP_K = 256, 1024, 8, 2, 64, 512, 8, 2

ATTENTION = {
    "attn_norm": (HIDDEN,),
    "attn_q": (HEADS * HEAD, HIDDEN),
    "attn_k": (KEY_HEADS * HEAD, HIDDEN),
    "attn_v": (KEY_HEADS * HEAD, HIDDEN),
    "attn_output": (HIDDEN, HEADS * HEAD),
}
HEAD_NORMS = {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
DENSE = {
    "ffn_norm": (HIDDEN,),
    "ffn_gate": (WIDE, HIDDEN),
    "ffn_up": (WIDE, HIDDEN),
    "ffn_down": (HIDDEN, WIDE),
}
MIXTURE = {
    "ffn_norm": (HIDDEN,),
    "ffn_gate_inp": (EXPERTS, HIDDEN),
    "ffn_gate_exps": (EXPERTS, WIDE, HIDDEN),
    "ffn_up_exps": (EXPERTS, WIDE, HIDDEN),
    "ffn_down_exps": (EXPERTS, HIDDEN, WIDE),
}
ENDS = {"token_embd": (VOCABULARY, HIDDEN), "output_norm": (HIDDEN,), "output": (VOCABULARY, HIDDEN)}
SETTINGS = {
    "context_length": 8192,
    "embedding_length": HIDDEN,
    "feed_forward_length": WIDE,
    "vocab_size": VOCABULARY,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KEY_HEADS,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "attention.layer_norm_rms_epsilon": 1e-6,
}
ROUTED = {"expert_count": EXPERTS, "expert_used_count": TOP_K, "expert_feed_forward_length": WIDE}


def tensors_of(layers, ends=ENDS):
    """Shapes by name. A name gets `.weight` unless it has an ending of its own."""
    shapes = ends | {
        f"blk.{at}.{name}": shape for at, layer in enumerate(layers) for name, shape in layer.items()
    }
    is_whole = (".bias", ".ssm_a", ".ssm_d")
    return {name if name.endswith(is_whole) else f"{name}.weight": shape for name, shape in shapes.items()}


def stored_type(name, shape, kind):
    is_wide = (
        len(shape) == 1
        or not name.endswith(".weight")
        or any(word in name for word in ("gate_inp", "conv", "norm"))
    )
    return gguf.GGMLQuantizationType["F32" if is_wide else kind]


def stored_bytes(name, shape, kind="F16"):
    block, size = gguf.GGML_QUANT_SIZES[stored_type(name, shape, kind)]
    return math.prod(shape) // block * size


def write_gguf(
    path, architecture, layers, settings=(), *, ends=ENDS, kind="F16", change=None, **writer_options
):
    """Writes the header alone, and returns the paths of its parts. A setting of None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in ({"block_count": len(layers)} | SETTINGS | dict(settings)).items():
        add = {
            int: writer.add_uint32,
            float: writer.add_float32,
            bool: writer.add_bool,
            list: writer.add_array,
        }
        if value is not None:
            add[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    if change:
        change(writer)
    for name, shape in tensors_of(layers, ends).items():
        stored = stored_type(name, shape, kind)
        writer.add_tensor_info(
            name, shape, np.dtype(np.float32), stored_bytes(name, shape, kind), raw_dtype=stored
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    paths = writer.format_shard_names(path)
    writer.close()
    return paths


def dense_file(path, layers=4, **options):
    return write_gguf(path, "llama", [ATTENTION | DENSE] * layers, **options)[0]


def mixture_file(path, layers=4, **options):
    return write_gguf(path, "qwen3moe", [ATTENTION | HEAD_NORMS | MIXTURE] * layers, ROUTED, **options)[0]
