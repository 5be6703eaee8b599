"""Kernels read only the experts that a router chose, though all lie in one tensor."""

import json

import pytest

import offsim
from offsim.catalog import record_config
from tiny_decoders import EXPERTS, TOP_K, config_file, generate, real_model

PROMPT, STEPS, LAYERS = 3, 4, 2
QWEN = {"head_dim": 128, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "vocab_size": 1024}
ATTENTION, EXPERT, HEAD = 2048 * (2 * 4096 + 2 * 512), 3 * 2048 * 768, 2048 * 1024  # elements


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Two layers of Qwen3-30B-A3B."""
    folder = tmp_path_factory.mktemp("qwen")
    workload = record_config(config_file(folder, "qwen3_moe", **QWEN), tokens=16)
    (folder / "recorded.json").write_text(json.dumps(workload))
    return folder / "recorded.json"


def step_s(workload, **options):
    return offsim.simulate(workload, "resident", gpu="ideal", **options).step_s


def recorded_with_choices(implementation, batch=1):
    """Also gives, for each call of a router in running order, its row of experts for each token."""
    model, choices = real_model("granitemoe", experts_implementation=implementation), []
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(lambda _, __, output: choices.append(output[2]))
    with offsim.record(model) as recording:
        generate(model, PROMPT, STEPS, batch)
    return recording, [each.tolist() for each in choices]


def experts_read(workload, pass_id, tensor):
    [model] = workload["components"]
    steps = model["passes"][pass_id]["steps"]
    return [model["kernels"][step[1]] for step in steps if step[0] == "kernel" and tensor in step[2]]


def test_a_token_reads_its_top_k_experts(qwen):
    weights = 2 * (LAYERS * (ATTENTION + 8 * EXPERT + 2048 * 128) + HEAD)
    assert step_s(qwen) == pytest.approx(weights / 1e12, rel=0.015)
    shown = offsim.load(qwen)
    assert (shown.expert_layers, shown.experts, shown.top_k) == (LAYERS, 128, 8)
    assert shown.parameters - shown.active_parameters == LAYERS * 120 * EXPERT


@pytest.mark.parametrize(
    ("weights", "moved"),  # bytes for each element
    [
        ("awq", (4 + 20 / 128) / 8),
        ("4bit", None),
        ("int8", 1 + 2 + 2),  # unpacked into a temporary, which the product reads
        ("w8a8", 1),
    ],
)
def test_quantised_experts_are_unpacked_only_where_they_are_chosen(qwen, weights, moved):
    packed = 4.5 / 8  # bitsandbytes multiplies a few rows by the packed matrix, and unpacks for more
    per_layer = moved * (ATTENTION + 8 * EXPERT) if moved else packed * ATTENTION + (packed + 4) * 8 * EXPERT
    expected = LAYERS * (per_layer + 2 * 2048 * 128) + 2 * HEAD
    assert step_s(qwen, weights=weights) == pytest.approx(expected / 1e12, rel=0.05)


def test_gpt_oss_keeps_its_experts_in_mxfp4():
    experts = 24 * 32 * 3 * 2880 * 2880
    shown = offsim.load("gpt-oss-20b")
    assert shown.weight_bytes == pytest.approx(
        experts * 4.25 / 8 + 2 * (shown.parameters - experts), rel=1e-6
    )
    assert offsim.load("gpt-oss-20b", weights="mxfp4").weight_bytes == pytest.approx(12.1e9, rel=0.005)
    assert offsim.load("gpt-oss-20b", weights="q8_0").weight_bytes == pytest.approx(12.1e9, rel=0.005)


@pytest.mark.parametrize(("name", "billions"), [("qwen3-30b-a3b", 3.3), ("mixtral-8x7b", 12.9)])
def test_the_active_parameters_are_the_published_ones(name, billions):
    assert offsim.load(name).active_parameters / 1e9 == pytest.approx(billions, abs=0.06)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_a_recording_reads_the_experts_that_the_router_chose(implementation):
    recording, choices = recorded_with_choices(implementation)
    workload = recording.to_dict()
    for index, layer in enumerate(workload["mixture"]["layers"]):
        assert (layer["experts"], layer["top_k"]) == (EXPERTS, TOP_K)
        chosen = {expert for token in choices[index] for expert in token}
        for tensor in layer["fused"]:
            assert sum(each["experts"] for each in experts_read(workload, 0, tensor)) == len(chosen) < EXPERTS
            decoding = experts_read(workload, 1, tensor)
            assert sum(each["experts"] for each in decoding) == TOP_K
            wanted = workload["components"][0]["tensors"][tensor]["bytes"] / EXPERTS * TOP_K
            copies = 2 if implementation == "batched_mm" else 1  # it gathers them first
            assert sum(each["bytes"] for each in decoding) == pytest.approx(copies * wanted, rel=0.05)
    fused = LAYERS * EXPERTS * 3 * 64 * 96
    assert offsim.load(recording).weight_bytes - offsim.load(recording, weights="fp8").weight_bytes > fused


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_a_recording_keeps_every_choice_of_every_sequence(implementation):
    recording, choices = recorded_with_choices(implementation, batch=2)
    workload = recording.to_dict()
    routes = workload["mixture"]["routes"]
    assert (routes["prompt"], routes["sequences"]) == (PROMPT, 2)
    for layer, stored in enumerate(routes["layers"]):
        prompt, *steps = choices[layer::LAYERS]
        expected = [prompt[at] + prompt[PROMPT + at] for at in range(PROMPT)]
        assert stored == expected + [first + second for first, second in steps]
    assert offsim.load(recording, steps=9).kv_bytes == 2 * (PROMPT + 9) * LAYERS * 2 * 2 * 16 * 2
