"""A config's quantization_config, against the sizes that the real libraries save."""

import json

import pytest

from command_line import result
from offsim.catalog import record_config
from offsim.errors import RecordingError

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 128,
}
# The elements, rows and columns of the matrices in its blocks, and the bytes of its other weights.
ELEMENTS, ROWS, COLUMNS = 2 * 10 * 256 * 256, 2 * (5 * 256 + 2 * 512), 2 * (6 * 256 + 512)
OTHERS = 2 * (2 * 128 + 5) * 256
ROTARY_TABLES = 512  # bytes that no checkpoint holds
FOUR_BITS_IN_GROUPS = ELEMENTS // 2 + ELEMENTS // 128 * 5 // 2  # with a 16-bit scale and a 4-bit zero point


def compressed(inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def torchao(name):
    return {"quant_method": "torchao", "quant_type": {"default": {"_type": name, "_data": {}}}}


def shown(folder, config, *options, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "recorded.json").write_text(json.dumps(record_config(folder, **settings)))
    return result("show", folder / "recorded.json", *options)


# A plain number is the size of the tensors that bitsandbytes 0.51, torchao 0.18 or compressed-tensors 0.21
# saved for this model.
@pytest.mark.parametrize(
    ("quantization", "saved_bytes"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 872_928 - 14 * 144),  # less its metadata
        ({"load_in_8bit": True}, 1_462_798),
        (torchao("Int8WeightOnlyConfig"), 1_467_392),
        (torchao("Float8WeightOnlyConfig"), 1_462_784),
        (compressed(num_bits=4, group_size=128), 809_696),
        (compressed(num_bits=4, group_size=128, symmetric=False), 814_816),
        (compressed({"num_bits": 8}, num_bits=8, type="float", strategy="channel"), 1_453_568),
        (compressed(num_bits=8, type="float", strategy="block", block_structure=[128, 128]), 1_444_512),
        (compressed(num_bits=4, type="float", group_size=16), 871_024),
        (compressed(num_bits=4, type="float", group_size=32), 829_952),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, OTHERS + FOUR_BITS_IN_GROUPS),
        ({"quant_method": "gptq", "bits": 4}, OTHERS + FOUR_BITS_IN_GROUPS + 4 * COLUMNS),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            OTHERS + ELEMENTS + 4 * ELEMENTS // 128**2,
        ),
        ({"quant_method": "fbgemm_fp8"}, OTHERS + ELEMENTS + 4 * ROWS),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, OTHERS + ELEMENTS // 2 + ELEMENTS // 16),
        (
            {"quant_method": "awq", "modules_to_not_convert": ["model.layers.0"]},
            OTHERS + ELEMENTS + FOUR_BITS_IN_GROUPS // 2,
        ),
    ],
)
def test_a_quantised_model_has_the_size_of_its_checkpoint(tmp_path, quantization, saved_bytes):
    got = shown(tmp_path, LLAMA | {"quantization_config": quantization}, tokens=4)
    assert got["weight_bytes"] - ROTARY_TABLES == pytest.approx(saved_bytes, abs=256)


def test_gpt_oss_20b_has_its_published_size(tmp_path):
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": spared},
    }
    assert round(shown(tmp_path, config, tokens=4)["weight_bytes"] / 2**30, 1) == 12.8


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "aqlm"}, "quant_method is 'aqlm', and offsim knows awq"),
        ({"bits": 4}, "quant_method is ''"),
        ("fp8", "missing or malformed"),
        ({"quant_method": "gptq"}, "missing or malformed"),
        ({"quant_method": "awq", "bits": 0}, "not a whole number from 1 to 8"),
        ({"quant_method": "fp8", "ignored_layers": ["re:("]}, "missing or malformed"),
        ({"quant_method": "modelopt", "quant_algo": "INT3"}, "its algorithm is 'INT3'"),
        (compressed(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        ({"quant_method": "mxfp4"}, "takes no weight"),  # it is for experts
    ],
)
def test_a_quantisation_that_is_not_understood_is_refused(tmp_path, quantization, message):
    with pytest.raises(RecordingError, match=f"{message}.*--weights"):
        shown(tmp_path, LLAMA | {"quantization_config": quantization}, tokens=4)
