"""ComfyUI and musubi-tuner on full-size models. test_runtime_logs.py compares them with their real code."""

import pytest

import offsim
from observe_offload.runtimes.logs import read_log


@pytest.mark.parametrize(("model", "most"), read_log("musubi")["facts"]["most"].items())
def test_musubi_swaps_as_many_blocks_as_its_own_rule_took(model, most):
    predicted = offsim.simulate(f"{model}/transformer", "musubi", steps=1, gpu="ideal")
    assert predicted["flags"] == f"--blocks_to_swap {most}"


@pytest.mark.parametrize(
    "model", ["flux-dev", "qwen-image", "hidream-i1", "wan-14b", "hunyuan-video", "sdxl"]
)
def test_comfyui_completes_on_small_and_large_cards(model):
    workload = offsim.load(model, steps=2)
    for gpu in ("rtx-4060", "rtx-3060", "rtx-4090"):
        predicted = offsim.simulate(workload, "comfyui", gpu=gpu, ram="32GiB")
        assert predicted["fits"], (gpu, predicted["shortfalls"])
        assert predicted["safe"]
        assert predicted["flags"]
