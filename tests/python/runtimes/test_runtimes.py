"""Other runtimes on full-size models. test_runtime_logs.py compares them with their real code."""

import json

import pytest

import offsim
from command_line import ROOT, result

ON_PYPI = {"sglang", "vllm", "vllm-omni", "cache-dit", "mmgp", "zero-inference"}
LIBRARIES = {"cache-dit", "mmgp", "zero-inference"}  # which take any PyTorch module
BUDGET = ("flux-dev/transformer", "--steps", "28", "--gpu", "rtx-4090", "--memory", "12GiB")
FLUX_BYTES = 23_802_816_640


def rows_of(workload, schedules, **options):
    return {
        row["policy"]: row
        for row in offsim.sweep(workload, sorted(schedules), gpu="ideal", **options)["rows"]
    }


def test_the_sweep_has_each_runtime_at_its_best():
    swept = result("sweep", *BUDGET)
    tuned = {row["policy"]: row for row in swept["rows"] if row["tuned"] and row["policy"] in ON_PYPI}
    assert set(tuned) == ON_PYPI
    everything = FLUX_BYTES / swept["machine"]["link_bytes_per_s"]
    for name, row in tuned.items():
        assert row["fits"], name
        assert not row["hazards"], name
        # vllm-omni cannot keep any block, and mmgp only at the price of uploading the others twice.
        assert (row["step_s"] > 0.99 * everything) == (name in {"vllm-omni", "mmgp"}), name
    plan = next(row for row in swept["rows"] if row["schedule"] == "plan")
    assert plan["total_s"] <= min(row["total_s"] for row in tuned.values())
    again = result("simulate", *BUDGET, "--schedule", tuned["sglang"]["schedule"])
    assert again["total_s"] == tuned["sglang"]["total_s"]


# From the registries and quantisers of SGLang 1.0.1, vllm-omni 0.30.0 and vLLM 0.36.0.
@pytest.mark.parametrize(
    ("model", "weights", "expected"),
    [
        ("flux2-dev", None, {"sglang", "vllm-omni", *LIBRARIES}),
        ("flux-kontext", None, {"vllm-omni", *LIBRARIES}),
        ("wan22-a14b", None, {"sglang", "vllm-omni", *LIBRARIES}),
        ("ltx-2", None, {"sglang", "vllm-omni", *LIBRARIES}),
        ("hunyuan-video/transformer", None, {"sglang", *LIBRARIES}),
        ("hidream-i1/transformer", None, LIBRARIES),
        ("sdxl", None, {"vllm-omni", *LIBRARIES}),
        ("sd15/unet", None, LIBRARIES),
        ("flux-dev/text_encoder_2", None, LIBRARIES),
        ("llama-3-8b", None, {"vllm", *LIBRARIES}),
        ("llama-3-8b", "awq", {"vllm"}),
        ("llama-3-8b", "q4_k_m", set()),
        ("llama-3-8b", "int8", {"mmgp"}),
        ("flux-dev/transformer", "q8_0", {"sglang"}),
        ("flux-dev", "transformer=w8a8", {"sglang", "vllm-omni"}),
        ("flux-dev", "4bit", set()),
    ],
)
def test_only_a_runtime_that_loads_the_model_has_flags(model, weights, expected):
    rows = rows_of(offsim.load(model, steps=2, weights=weights), ON_PYPI)
    assert {name for name, row in rows.items() if row["runnable"]} == expected
    for name, row in rows.items():
        assert bool(row["flags"]) == (name in expected) == (row["why_not_runnable"] is None)
        assert bool(row["python"]) == (name in expected & LIBRARIES)
        assert ("--quantization fp8" in (row["flags"] or "")) == (
            name in expected and "w8a8" in (weights or "")
        )


def test_sglang_pins_large_blocks_at_their_size():
    weights = sum(each["weight_bytes"] for each in result("show", "flux-dev")["components"])
    pinned = result("simulate", "flux-dev", "--steps", 2, "--gpu", "rtx-4090", "-s", "sglang")["pinned_bytes"]
    assert 0.95 * weights < pinned < 1.01 * weights


def test_sglang_leaves_in_the_checkpoint_what_the_ram_cannot_hold():
    flux = offsim.load("flux-dev", steps=2)
    # The denoiser's 22 GiB of blocks are pinned first, and T5's 9 GiB find no room.
    short = offsim.simulate(flux, "sglang", gpu="rtx-4090", ram="32GiB")
    assert (short.fits, short.safe) == (True, True)
    assert 0.95 * FLUX_BYTES < short["pinned_bytes"] < 27 * 2**30
    assert short["step_s"] == pytest.approx(
        offsim.simulate(flux, "sglang", gpu="rtx-4090")["step_s"], rel=0.02
    )
    # Weights that loading converts have no file to stay in.
    assert not offsim.simulate("wan-14b", "sglang", steps=1, gpu="rtx-4090", ram="32GiB").fits


def test_sglang_leaves_a_large_embedding_table_on_the_host():
    table = 256_384 * 4096 * 2
    prediction = offsim.simulate("wan-14b/text_encoder", "sglang", gpu="ideal")
    assert not prediction["hazards"]
    assert prediction["passes"][0]["peak_weight_bytes"] < table / 2


def test_mmgp_moves_twice_the_bytes_unless_it_does_not_prefetch():
    def uploaded(more):
        return offsim.simulate(flux, f"mmgp:budgets=1{more}", gpu="ideal")["passes"][-1]["h2d_bytes"]

    flux = offsim.load("flux-dev/transformer", steps=2)
    assert uploaded(",asyncTransfers=false") == pytest.approx(FLUX_BYTES, rel=0.01)
    # The first block of each list is not prefetched.
    assert uploaded("") == pytest.approx(2 * FLUX_BYTES - 680e6 - 283e6, rel=0.01)


def test_cache_dit_never_moves_the_own_weights_of_wans_blocks():
    hazards = offsim.simulate("wan-14b/transformer", "cache-dit", steps=1, gpu="ideal")["hazards"]
    assert {hazard["kind"] for hazard in hazards} == {"absent"}
    assert all("scale_shift_table" in hazard["message"] for hazard in hazards)


def test_cache_dit_moves_clips_positions_as_an_argument():
    assert not offsim.simulate("flux-dev/text_encoder", "cache-dit", gpu="ideal")["hazards"]


def test_vllm_omni_swaps_whole_models_and_keeps_the_denoiser_for_the_vae():
    sizes = [each["weight_bytes"] for each in result("show", "flux-dev")["components"]]
    *_, first, _, decode = offsim.simulate("flux-dev", "vllm-omni:mode=model", steps=2, gpu="ideal")["passes"]
    assert (first["d2h_bytes"], first["h2d_bytes"]) == (sizes[0] + sizes[1], FLUX_BYTES)
    assert decode["peak_weight_bytes"] == FLUX_BYTES + sizes[3]


def test_deepspeeds_config_has_a_batch_size_and_room_on_the_drive_for_the_embedding():
    row = rows_of(offsim.load("llama-3-8b", steps=1), {"zero-inference:device=nvme"})["zero-inference"]
    config = json.loads(row["flags"])
    assert config["train_micro_batch_size_per_gpu"] == 1
    assert config["zero_optimization"]["offload_param"] == {
        "device": "nvme", "pin_memory": True, "nvme_path": "offload", "buffer_size": 128_256 * 4096,
    }  # fmt: skip
    assert "zero.Init" in row["python"]


def test_deepspeed_reads_its_files_past_the_page_cache():
    run = offsim.simulate(
        "flux-dev/transformer", "zero-inference:device=nvme", steps=3, gpu="rtx-4090", ram="128GiB"
    )
    assert run["step_s"] > 0.99 * FLUX_BYTES / 3e9  # the preset's disk


def test_gpt_oss_is_listed_and_served_as_its_mxfp4_checkpoint():
    (listed,) = (each for each in result("list")["workloads"] if each["name"] == "gpt-oss-20b")
    assert listed["weight_bytes"] == pytest.approx(12.8 * 2**30, rel=0.01)  # OpenAI's model card
    assert rows_of(offsim.load("gpt-oss-20b", steps=1), {"vllm"})["vllm"]["runnable"]


def test_a_runtime_that_looks_at_the_card_is_told_its_size():
    assert result("simulate", *BUDGET, "--schedule", "mmgp")["schedule"] == "mmgp:vram=12GiB"
    assert result("sweep", *BUDGET, "--schedule", "mmgp")["rows"][0]["schedule"] == "mmgp:vram=12GiB"


def test_the_docs_name_the_version_that_was_run():
    page = (ROOT / "docs/runtimes.md").read_text()
    for policy in (each for each in result("list")["schedules"] if each["name"] in ON_PYPI):
        assert f"| `{policy['name']}` | {policy['runtime']['name']} {policy['runtime']['version']} |" in page
