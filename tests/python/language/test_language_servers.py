"""`ktransformers` and `vllm:cpu_offload_gb`, worked out by hand.

On `ideal` the GPU reads 1 TB/s, the CPU 100 GB/s and the link 10 GB/s.
"""

import importlib

import pytest

from command_line import result, run

MS = 1e-3
EXPERT_BYTES = 3 * 1000 * 5000 * 2


@pytest.fixture
def mixture(tmp_path, monkeypatch):
    """Two layers of four experts of 30 MB. Every token chooses the first and the last."""
    files = importlib.import_module("published_gguf")
    model = files.Model("llama", 2, 1000, 100, 4, 4, 64, experts=4, top_k=2, expert_width=5000)
    files.write_sparse(tmp_path / "model.gguf", model, files.mix("f16"))
    rows = (f"{step},{layer},{expert}\n" for step in range(4) for layer in (0, 1) for expert in (0, 3))
    (tmp_path / "routing.csv").write_text("step,layer,expert\n" + "".join(rows))

    def simulate(schedule, tokens=1):
        arguments = [
            "--routing",
            tmp_path / "routing.csv",
            "--steps",
            4,
            "--tokens",
            tokens,
            "--gpu",
            "ideal",
        ]
        answer = result("simulate", tmp_path / "model.gguf", *arguments, "-s", schedule)
        assert answer["hazards"] == []
        return answer

    return simulate


@pytest.fixture
def table(tmp_path):
    rows = (f"layers.{layer}.{part},500MB,1\n" for layer in range(4) for part in ("attn", "mlp"))
    (tmp_path / "layers.csv").write_text("name,bytes,compute_ms\n" + "".join(rows))
    return tmp_path / "layers.csv"


# With all on the GPU a layer's two experts take 0.06 ms. The CPU takes 0.3 for one, and hides the GPU's 0.03.
@pytest.mark.parametrize(("on_gpu", "layer_ms", "hit_rate"), [(0, 0.6, 0), (1, 0.3, 0.5), (3, 0.3, 0.5)])
def test_ktransformers_takes_the_longer_of_the_two_sides(mixture, on_gpu, layer_ms, hit_rate):
    whole, divided = (mixture(f"ktransformers:num_gpu_experts={count}") for count in (4, on_gpu))
    added = 1 / divided["tokens_per_s"] - 1 / whole["tokens_per_s"]
    assert added == pytest.approx(2 * (layer_ms - 0.06) * MS, rel=0.01)
    assert whole["peak_device_bytes"] - divided["peak_device_bytes"] == pytest.approx(
        2 * (4 - on_gpu) * EXPERT_BYTES, rel=1e-3
    )
    assert divided["expert_hit_rate"] == hit_rate


@pytest.mark.parametrize("on_gpu", [0, 1])
def test_ktransformers_uploads_whole_layers_from_the_threshold_on(mixture, on_gpu):
    schedule = f"ktransformers:num_gpu_experts={on_gpu}"
    streamed = mixture(f"{schedule},gpu_prefill_token_threshold=16", 16)
    whole = mixture("ktransformers:num_gpu_experts=4", 16)
    assert streamed["first_token_s"] - whole["first_token_s"] == pytest.approx(
        2 * (4 - on_gpu) * 3 * MS, rel=1e-3
    )
    below, never = mixture(f"{schedule},gpu_prefill_token_threshold=17", 16), mixture(schedule, 16)
    assert below["first_token_s"] == pytest.approx(never["first_token_s"], rel=1e-3)
    assert streamed["tokens_per_s"] == pytest.approx(never["tokens_per_s"], rel=1e-3)
    assert streamed["peak_device_bytes"] - never["peak_device_bytes"] == pytest.approx(
        4 * EXPERT_BYTES, rel=1e-3
    )


def test_ktransformers_is_only_for_experts(table):
    done = run("simulate", table, "-s", "ktransformers")
    assert done.returncode != 0
    assert "experts" in done.stderr
    assert all(row["policy"] != "ktransformers" for row in result("sweep", table, "--gpu", "ideal")["rows"])


def test_ktransformers_has_flags_only_for_weights_that_it_loads_as_they_are():
    def simulate(*options):
        return result(
            "simulate", "qwen3-30b-a3b", "--steps", 1, "-s", "ktransformers:num_gpu_experts=16", *options
        )

    flags = simulate()["flags"]
    assert "--kt-method BF16 " in flags
    assert "--kt-num-gpu-experts 16 " in flags
    assert "GGUF" in simulate("--weights", "q4_k_m")["why_not_runnable"]
    assert "q8_0" in simulate("--kv-type", "q8_0")["why_not_runnable"]


# A weight of 500 MB takes 50 ms over the link, which hides its kernel's 1 ms. The third passes 1 GiB.
@pytest.mark.parametrize(
    ("options", "moved"), [("0", 0), ("0.1", 1), ("1", 3), ("9", 8), ("9,cpu_offload_params=mlp", 4)]
)
def test_vllm_reads_the_first_weights_over_the_link(table, options, moved):
    answer = result("simulate", table, "--gpu", "ideal", "-s", f"vllm:cpu_offload_gb={options}")
    assert answer["step_s"] == pytest.approx((50 * moved + 8 - moved) * MS)
    assert answer["peak_device_bytes"] == (8 - moved) * 500_000_000
    assert answer["hazards"] == []


def test_vllm_pays_nothing_for_idle_experts(mixture):
    resident, in_place = (
        mixture(f"vllm:cpu_offload_gb={size},cpu_offload_params=experts") for size in (0, 1)
    )
    added = 1 / in_place["tokens_per_s"] - 1 / resident["tokens_per_s"]
    assert added == pytest.approx(2 * 2 * (3 - 0.03) * MS, rel=1e-3)


@pytest.mark.parametrize("options", ["cpu_offload_params=mlp", "cpu_offload_gb=1,offload_group_size=2"])
def test_vllm_refuses_options_of_the_offloader_that_is_not_in_use(table, options):
    done = run("simulate", table, "-s", f"vllm:{options}")
    assert done.returncode != 0
    assert "cpu_offload_gb" in done.stderr


def test_vllms_flags_ask_for_the_cache_that_was_simulated():
    answer = result("simulate", "llama-3-8b", "--steps", 100, "-s", "vllm:cpu_offload_gb=2.5")
    words = answer["flags"].split()
    flags = dict(zip(words[::2], words[1::2], strict=True))
    a_token = 32 * 8 * 128 * 2 * 2
    assert flags["--cpu-offload-gb"] == "2.5"
    assert answer["kv_bytes"] == (int(flags["--max-model-len"]) - 1) * a_token
    assert 0 < int(flags["--kv-cache-memory-bytes"]) - answer["kv_bytes"] <= 32 * a_token


def test_device_map_streams_what_a_12_gb_card_leaves_of_llama_3_8b():
    """Some 6 GB of 16 cross PCIe 4 from pageable memory at about 14 GB/s."""
    answer = result(
        "simulate",
        "llama-3-8b",
        "--gpu",
        "rtx-3060",
        "--steps",
        8,
        "-s",
        "accelerate-auto:max_memory=10.75GiB",
    )
    assert answer["fits"]
    assert 1 / answer["tokens_per_s"] == pytest.approx(0.43, rel=0.2)
