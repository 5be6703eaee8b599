"""Arguments of `write_gguf` for models that llama.cpp loads. tools/llama_cpp_sizes.py measures them."""

from gguf_files import ATTENTION, DENSE, ENDS, EXPERTS, HEAD, HEAD_NORMS, HEADS, HIDDEN, MIXTURE, ROUTED, WIDE

NORM = (HIDDEN,)
TIED = {name: shape for name, shape in ENDS.items() if name != "output"}
GEMMA = ATTENTION | DENSE | {"post_attention_norm": NORM, "post_ffw_norm": NORM}
SHARED = {"ffn_gate_shexp": (WIDE, HIDDEN), "ffn_up_shexp": (WIDE, HIDDEN), "ffn_down_shexp": (HIDDEN, WIDE)}
AFTER_NORM = {name.replace("ffn_norm", "post_attention_norm"): shape for name, shape in MIXTURE.items()}
OSS_BIASES = {
    **{f"{name}.bias": shape[:-1] for name, shape in (ATTENTION | MIXTURE).items() if len(shape) > 1},
    "attn_sinks": (HEADS,),
}
LATENT = {
    "attn_norm": NORM,
    "attn_q_a": (256, HIDDEN),
    "attn_q_a_norm": (256,),
    "attn_q_b": (HEADS * 192, 256),
    "attn_kv_a_mqa": (576, HIDDEN),
    "attn_kv_a_norm": (512,),
    "attn_k_b": (HEADS, 512, 128),
    "attn_v_b": (HEADS, 128, 512),
    "attn_output": (HIDDEN, HEADS * 128),
}
LATENT_SETTINGS = {
    "leading_dense_block_count": 1,
    "expert_shared_count": 1,
    "rope.dimension_count": 64,
    "attention.head_count_kv": 1,
    "attention.q_lora_rank": 256,
    "attention.kv_lora_rank": 512,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
}
STATE = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 512,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 4,
    "ssm.group_count": 2,
}
DELTA_NET = {
    "attn_norm": NORM,
    "attn_qkv": (1024, HIDDEN),
    "attn_gate": (512, HIDDEN),
    "ssm_conv1d": (1024, 4),
    "ssm_dt.bias": (4,),
    "ssm_a": (4,),
    "ssm_ba": (8, HIDDEN),
    "ssm_norm": (128,),
    "ssm_out": (HIDDEN, 512),
}
GATED_ATTENTION = ATTENTION | HEAD_NORMS | {"attn_q": (2 * HEADS * HEAD, HIDDEN)}
NEXT_EXPERTS = AFTER_NORM | SHARED | {"ffn_gate_inp_shexp": NORM}
MAMBA = {
    "attn_norm": NORM,
    "ssm_in": (1540, HIDDEN),
    "ssm_conv1d": (1024, 4),
    "ssm_conv1d.bias": (1024,),
    "ssm_dt.bias": (4,),
    "ssm_a": (4, 1),
    "ssm_d": (4, 1),
    "ssm_norm": (2, 256),
    "ssm_out": (HIDDEN, 512),
}


def model(architecture, layers, settings=(), ends=ENDS):
    return {"architecture": architecture, "layers": layers, "settings": dict(settings), "ends": ends}


def with_key_heads(heads):
    return ATTENTION | DENSE | dict.fromkeys(["attn_k", "attn_v"], (heads * HEAD, HIDDEN))


def full_size(architecture, layers, hidden, wide, heads, key_heads, vocabulary, experts=0, top_k=0):
    stack, end = ((experts,), "_exps") if experts else ((), "")
    layer = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (hidden,)),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"] if "qwen3" in architecture else [], (128,)),
        **dict.fromkeys(["attn_k", "attn_v"], (key_heads * 128, hidden)),
        **dict.fromkeys([f"ffn_gate{end}", f"ffn_up{end}"], (*stack, wide, hidden)),
        **dict.fromkeys(["ffn_gate_inp"] if experts else [], (experts, hidden)),
        "attn_q": (heads * 128, hidden),
        "attn_output": (hidden, heads * 128),
        f"ffn_down{end}": (*stack, hidden, wide),
    }
    settings = {
        **dict.fromkeys(["feed_forward_length", "expert_feed_forward_length"], wide),
        **dict.fromkeys(["attention.key_length", "attention.value_length"], 128),
        "embedding_length": hidden,
        "vocab_size": vocabulary,
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "expert_count": experts,
        "expert_used_count": top_k,
    }
    ends = {"token_embd": (vocabulary, hidden), "output_norm": (hidden,), "output": (vocabulary, hidden)}
    return model(architecture, [layer] * layers, settings, ends)


WINDOW = {"attention.sliding_window": 1024}
SMALL = {
    "grouped queries": model("llama", [ATTENTION | DENSE] * 16),
    "a window that llama.cpp ignores": model("llama", [ATTENTION | DENSE] * 4, WINDOW),
    "heads by layer": model(
        "deci", [with_key_heads(n) for n in (2, 4, 8)], {"attention.head_count_kv": [2, 4, 8]}
    ),
    "every second layer slides": model("gemma2", [GEMMA] * 5, ends=TIED),
    "five of six layers slide": model("gemma3", [GEMMA | HEAD_NORMS] * 13, WINDOW, TIED),
    "experts": model("qwen3moe", [ATTENTION | HEAD_NORMS | MIXTURE] * 16, ROUTED),
    "experts with biases": model(
        "gpt-oss", [ATTENTION | AFTER_NORM | OSS_BIASES] * 4, ROUTED | {"attention.sliding_window": 128}
    ),
    "latent attention": model(
        "deepseek2", [LATENT | DENSE] + [LATENT | MIXTURE | SHARED] * 8, ROUTED | LATENT_SETTINGS
    ),
    "linear attention": model(
        "qwen3next",
        ([DELTA_NET | NEXT_EXPERTS] * 3 + [GATED_ATTENTION | NEXT_EXPERTS]) * 4,
        ROUTED | STATE | {"expert_shared_feed_forward_length": WIDE},
    ),
    "state spaces": model(
        "mamba2", [MAMBA] * 8, STATE | {"attention.head_count": 4, "attention.head_count_kv": 0}
    ),
}
CATALOG = {
    "qwen3-30b-a3b": full_size("qwen3moe", 48, 2048, 768, 32, 4, 151936, 128, 8),
    "mixtral-8x7b": full_size("llama", 32, 4096, 14336, 32, 8, 32000, EXPERTS, 2),
    "llama-3.1-70b": full_size("llama", 80, 8192, 28672, 64, 8, 128256),
}
