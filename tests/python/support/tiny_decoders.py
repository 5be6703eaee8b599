"""Configs of real transformers classes, small enough to run, with each kind of cache and of experts."""

import json

import torch
import transformers

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW, EXPERTS, TOP_K = 8, 8, 2
SLIDING = {"head_dim": 32, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts_per_tok": TOP_K, "moe_intermediate_size": 32}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": EXPERTS,
    "shared_expert_intermediate_size": 32,
}
GROUPS = {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
CONFIGS = {
    "llama": SIZES,
    "gemma3_text": SIZES | SLIDING,
    "gpt_oss": SIZES | SLIDING | {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K},
    "deepseek_v3": SIZES | ROUTED | GROUPS | LATENT | {"num_key_value_heads": 4},
    "glm4_moe": SIZES | ROUTED | GROUPS,
    "qwen3_moe": SIZES | ROUTED | {"num_experts": EXPERTS},
    "qwen3_5_moe_text": SIZES | ROUTED | HYBRID,
    "granitemoe": SIZES | {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 128, "state_size": 8},
}


def config_file(folder, model_type, **changes):
    path = folder / f"{model_type}.json"
    path.write_text(json.dumps(CONFIGS.get(model_type, {}) | {"model_type": model_type} | changes))
    return path


def real_model(model_type, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options).eval()


def generate(model, tokens, steps, batch=1, **options):
    """`steps` passes after the prompt's, which gives the first token."""
    prompt = torch.randint(3, 128, (batch, tokens), generator=torch.Generator().manual_seed(1))
    count = {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1}
    return model.generate(prompt, do_sample=False, return_dict_in_generate=True, **count, **options)
