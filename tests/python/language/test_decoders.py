"""A text generator's cache and weights, against the real transformers classes and the gguf package."""

import copy
import functools
import json
import tempfile
from pathlib import Path

import gguf
import pytest
import torch

import offsim
from offsim.catalog import record_config
from tiny_decoders import CONFIGS, HYBRID, SIZES, WINDOW, config_file, generate, real_model

PROMPT, BATCH = 5, 2


@functools.cache
def _from_config(model_type, changes, **shape):
    with tempfile.TemporaryDirectory() as folder:
        return record_config(config_file(Path(folder), model_type, **json.loads(changes)), **shape)


def from_config(model_type, changes=None, **shape):
    return copy.deepcopy(_from_config(model_type, json.dumps(changes or {}), **shape))


@pytest.fixture
def saved(tmp_path):
    def save(workload):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(workload))
        return path

    return save


def resident(workload, **options):
    return offsim.simulate(workload, "resident", gpu="ideal", **options)


def held_bytes(cache):
    """The memory behind its keys, values and states."""
    tensors = []
    for layer in cache.layers:
        tensors += [getattr(layer, name, None) for name in ("keys", "values")]
        for name in "conv_states", "recurrent_states":
            tensors += getattr(layer, name, {}).values()
    return sum(each.untyped_storage().nbytes() for each in tensors if each is not None)


def every_step_recorded(model_type, steps):
    """The real class on the CPU. The second prompt keeps the run from being taken for one generation."""
    model = real_model(model_type)
    with offsim.record(model) as recording:
        generate(model, PROMPT, steps, BATCH)
        generate(model, 1, 0, BATCH)
    workload = recording.to_dict()
    assert "decoder" not in workload
    workload["stages"][0]["passes"].pop()
    return workload


@pytest.mark.parametrize(
    "model_type", ["llama", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "mamba"]
)
def test_the_cache_ends_as_large_as_that_of_the_real_class(model_type, saved):
    path, model = saved(from_config(model_type, tokens=PROMPT, batch=BATCH)), real_model(model_type)
    for steps in 2, 2 * WINDOW:
        real = generate(model, PROMPT, steps, BATCH)
        assert offsim.load(path, steps=steps).kv_bytes == held_bytes(real.past_key_values)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_grown_steps_take_the_time_and_memory_of_steps_that_were_all_recorded(model_type, saved):
    model = real_model(model_type)
    with offsim.record(model) as short:
        generate(model, PROMPT, 2, BATCH)
    slow = {"compute_scale": 1000}  # or such small kernels are rounded to whole nanoseconds
    grown = resident(short, steps=16, **slow)
    whole = resident(saved(every_step_recorded(model_type, 16)), **slow)
    # Once its window is full, Gemma also makes a mask.
    slack = 0 if model_type == "llama" else 0.01
    assert grown.total_s == pytest.approx(whole.total_s, rel=1e-4 + slack)
    assert grown.peak_device_bytes == pytest.approx(whole.peak_device_bytes, rel=slack)


def test_llama_grows_by_its_keys_and_values():
    per_token = 32 * 2 * 8 * 128 * 2  # layers, keys and values, heads, width, bytes
    llama = offsim.load("llama-3-8b", steps=4096)
    assert llama.kv_bytes_per_token == per_token
    short, long = (resident(llama, steps=steps) for steps in (8192, 8192 + 32768))
    # One layer's keys or values exist twice while they are extended.
    grown = long.peak_device_bytes - short.peak_device_bytes
    assert grown == pytest.approx(32768 * per_token * (1 + 1 / 64), rel=1e-6)
    assert offsim.load(llama, steps=100, calls=2).kv_bytes == 612 * per_token


@pytest.mark.parametrize(("kv_type", "bits"), [("q8_0", 8.5), ("FP8", 8), ("q4_0", 4.5), ("f32", 32)])
def test_kv_type_sizes_the_cache_in_memory(kv_type, bits):
    elements = (512 + 20_000) * 32 * 2 * 1024
    llama = offsim.load("llama-3-8b", steps=20_000, kv_type=kv_type)
    assert llama.kv_bytes == elements * bits / 8
    working = resident(llama).peak_device_bytes - llama.weight_bytes
    assert working == pytest.approx(llama.kv_bytes * (1 + 1 / 64), rel=0.002)


def test_quantised_weights_leave_the_cache_growing():
    llama = offsim.load("llama-3-8b", weights="4bit")
    working = resident(llama, steps=30_000, kv_type="q8_0").peak_device_bytes - llama.weight_bytes
    assert working == pytest.approx(30_512 * 32 * 2 * 1024 * 8.5 / 8, rel=0.02)


@pytest.mark.parametrize("tokens", [11, 42])  # every chunk is run, and most are skipped
def test_a_prompt_in_chunks_costs_what_it_does_in_generate(tokens, saved):
    model = real_model("llama")
    with offsim.record(model) as recording:
        generate(model, tokens, 2, prefill_chunk_size=4)
    real, made = recording.to_dict(), from_config("llama", tokens=tokens, prefill_chunk=4)

    def flops(workload):
        [component] = workload["components"]
        return sum(
            times * component["kernels"][step[1]]["flops"]
            for number, times in workload["stages"][0]["passes"]
            for step in component["passes"][number]["steps"]
            if step[0] == "kernel"
        )

    assert flops(made) == flops(real)
    for workload in real, made:
        assert (workload["decoder"]["prompt_tokens"], workload["decoder"]["prefill_chunk"]) == (tokens, 4)
        stages = offsim.load(saved(workload), steps=2).stages
        assert [stage["passes"] for stage in stages] == [-(-tokens // 4), 2]


def test_an_encoder_decoder_keeps_the_keys_of_its_input_beside_those_that_grow(saved):
    t5 = {"architectures": ["T5ForConditionalGeneration"], "num_layers": 2, "d_model": 32, "vocab_size": 64}
    path = saved(from_config("t5", t5, tokens=20))
    per_token = 2 * 2 * 8 * 64 * 2  # layers, keys and values, heads, width, bytes
    assert offsim.load(path, steps=9).kv_bytes == (20 + 1 + 9) * per_token
    # ggml's passes would leave the encoder out.
    assert offsim.load(path, weights="q8_0").parameters == offsim.load(path).parameters


def test_a_long_recording_is_no_larger_than_a_short_one():
    model, sizes = real_model("llama"), []
    for steps in 3, 60:
        with offsim.record(model) as recording:
            output = generate(model, PROMPT, steps)
        sizes.append(len(json.dumps(recording.to_dict())))
    assert sizes[1] - sizes[0] == 1  # one more digit
    assert offsim.load(recording).kv_bytes == held_bytes(output.past_key_values)


def test_more_steps_than_a_static_cache_was_made_for_get_a_note():
    model = real_model("llama")
    with offsim.record(model) as recording:
        generate(model, PROMPT, 3, cache_implementation="static")
    assert any("does not grow" in note for note in resident(recording, steps=50).notes)


def test_the_steps_that_hold_a_cache_are_marked_with_its_layer():
    [model] = from_config("llama", tokens=PROMPT, batch=BATCH)["components"]
    marked = [step for step in model["passes"][1]["steps"] if len(step) == 4 and step[3] == 1]
    keys = BATCH * 2 * 16 * 2  # sequences, heads, width, bytes
    assert [step[2] for step in marked if step[0] == "alloc"] == [5 * keys] * 2 + [6 * keys] * 2
    operators = [model["kernels"][step[1]]["op"] for step in marked if step[0] == "kernel"]
    assert operators == ["cat", "cat", "scaled_dot_product_attention"]


@pytest.mark.parametrize("model_type", CONFIGS)
def test_weights_have_the_names_that_gguf_gives_them(model_type):
    workload = from_config(model_type, tokens=PROMPT, batch=BATCH)
    decoder, tensors = workload["decoder"], workload["components"][0]["tensors"]
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[decoder["architecture"]]
    valid = {gguf.TENSOR_NAMES[each].format(bid=0) for each in gguf.MODEL_TENSORS[architecture]}
    theirs = gguf.TensorNameMap(architecture, 2)
    weights = [*decoder["input"], *(each for layer in decoder["layers"] for each in layer["weights"])]
    compared = 0
    for weight in weights + decoder["output"][:-1]:
        stem = weight["name"].removesuffix(".weight").removesuffix(".bias")
        if expected := theirs.get_name(tensors[weight["tensor"]]["name"], (".weight", ".bias")):
            assert stem == expected.removesuffix(".weight").removesuffix(".bias")
            compared += 1
        else:  # llama.cpp's converter renames these first
            assert stem.replace(".1.", ".0.") in valid or stem.endswith("ffn_gate_up_exps")
    assert compared > 0.6 * len(weights)
    listed = {each["tensor"] for each in weights + decoder["output"]}
    assert listed >= {index for index, tensor in enumerate(tensors) if tensor["kind"] == "parameter"}


def test_gguf_weights_leave_out_the_vision_tower(saved):
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": SIZES | HYBRID,
        "vision_config": {"depth": 1},
    }
    whole = saved(from_config("qwen3_5", config, tokens=PROMPT))
    text = saved(from_config("qwen3_5", config | {"architectures": ["Qwen3_5ForCausalLM"]}, tokens=PROMPT))
    assert offsim.load(whole).parameters > offsim.load(text).parameters
    assert offsim.load(whole, weights="q8_0").parameters == offsim.load(text).parameters


def test_gguf_weights_take_any_prompt_without_a_recording(monkeypatch, tmp_path):
    monkeypatch.setenv("OFFSIM_PYTHON", str(tmp_path / "absent"))
    shape = {"tokens": 8192, "batch": 2, "prefill_chunk": 2048, "steps": 512, "kv_type": "q8_0"}
    qwen = offsim.load("qwen3-30b-a3b", weights="q4_k_m", **shape)
    assert qwen.kv_bytes == 2 * (8192 + 512) * 48 * 2 * 4 * 128 * 8.5 / 8
    assert [stage["passes"] for stage in qwen.stages] == [4, 512]
    assert qwen.weight_bytes == pytest.approx(18.6e9, rel=0.005)  # Qwen's own Q4_K_M file
    assert offsim.load(qwen, tokens=100, batch=1).kv_bytes == (100 + 512) * 48 * 2 * 4 * 128 * 8.5 / 8


@pytest.mark.parametrize("options", [{}, {"weights": "q8_0"}, {"weights": "awq", "kv_type": "q4_0"}])
def test_a_run_file_keeps_the_cache_and_the_experts(options, saved, tmp_path):
    path = saved(from_config("qwen3_moe", tokens=PROMPT, batch=BATCH))
    resident(path, steps=3, output=tmp_path / "run.sqlite", **options)
    again, direct = resident(tmp_path / "run.sqlite", steps=50), resident(path, steps=50, **options)
    assert (again.total_s, again.peak_device_bytes) == (direct.total_s, direct.peak_device_bytes)


@pytest.mark.parametrize(
    ("place", "value", "said"),
    [
        ("decoder.layers.0.cache.key_heads", 0, "key_heads"),
        ("decoder.layers.0.cache.kind", "sliding", "window"),
        ("decoder.layers.0.module", 10**6, "module"),
        ("decoder.layers.0.weights.0.rows", 10**6, "more rows"),
        ("decoder.layers", [], "no decoder"),
        ("decoder.output", [], "last projection"),
        ("decoder.prefill_chunk", 2, "3 pass"),
        ("decoder.kv_type", "q9", "kv_type"),
        ("decoder.growth.passes", [0, 1], "differ"),
        ("decoder.growth.context", 1, "context"),
        ("mixture.layers.0.top_k", 9, "top_k"),
        ("mixture.layers.0.experts", 7, "equal slices"),
        ("mixture.layers.0.fused", [], "one child"),
    ],
)
def test_a_damaged_description_is_refused(place, value, said, saved):
    inner = workload = from_config("qwen3_moe", tokens=PROMPT, batch=BATCH)
    *path, last = (int(key) if key.isdecimal() else key for key in place.split("."))
    for key in path:
        inner = inner[key]
    inner[last] = value
    with pytest.raises(offsim.InputError, match=said):
        offsim.load(saved(workload))


def test_options_that_do_not_apply_are_refused():
    with pytest.raises(offsim.InputError, match="has no cache"):
        offsim.load("two-block", kv_type="q8_0")
    with pytest.raises(offsim.InputError, match="leave out --compile"):
        offsim.load("llama-3-8b", weights="q8_0", compile="full")


def test_a_config_may_hold_infinity_as_transformers_writes_it(saved):
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 1, "num_hidden_layers": 1}
    limit = {"time_step_limit": [0.0, {"__float__": "Infinity"}], "state_size": 8, "chunk_size": 4}
    mamba = offsim.load(saved(from_config("mamba2", sizes | limit, tokens=4)))
    assert mamba.kv_bytes_per_token == 0 < mamba.kv_bytes


def test_recording_leaves_the_output_alone():
    model = real_model("gpt_oss", torch.float32)
    expected = generate(model, PROMPT, 3).sequences
    with offsim.record(model):
        assert torch.equal(generate(model, PROMPT, 3).sequences, expected)


def test_llama_cpp_ignores_mistrals_window(saved, tmp_path):
    config = SIZES | {"model_type": "mistral", "sliding_window": WINDOW}
    (tmp_path / "config.json").write_text(json.dumps(config))
    path = saved(record_config(tmp_path, tokens=PROMPT))
    token = 2 * 2 * 2 * 16 * 2  # layers, keys and values, heads, width, bytes
    assert offsim.load(path, steps=100).kv_bytes <= WINDOW * token
    assert offsim.load(path, steps=100, weights="q8_0").kv_bytes == (PROMPT + 100) * token
