"""Whole diffusers models and pipelines, at a tiny size."""

import pytest
import torch
from diffusers import AutoencoderKL, FirstBlockCacheConfig, FlowMatchEulerDiscreteScheduler, FluxPipeline

import offsim
from record_helpers import recorded, steps, tiny_flux, tiny_flux_inputs


def test_flux_records_the_same_on_cpu_and_on_meta():
    on_cpu = recorded(tiny_flux(), *tiny_flux_inputs("cpu"))
    assert recorded(tiny_flux().to("meta"), *tiny_flux_inputs("meta")) == on_cpu


@pytest.mark.parametrize("offload", [None, "enable_model_cpu_offload"])
def test_a_pipeline_makes_the_same_image_and_one_pass_for_each_step(offload):
    vae = AutoencoderKL(block_out_channels=[4], norm_num_groups=2, latent_channels=1, shift_factor=0.1).eval()
    pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(), vae, None, None, None, None, tiny_flux())
    if offload:
        getattr(pipeline, offload)(device="cpu")
    prompt = {"prompt_embeds": torch.randn(1, 3, 8), "pooled_prompt_embeds": torch.randn(1, 8)}

    def generate():
        options = {"height": 8, "width": 8, "num_inference_steps": 3, "output_type": "pt"}
        return pipeline(**prompt, **options, generator=torch.Generator().manual_seed(0)).images

    expected = generate()
    with offsim.record(pipeline) as recording:
        assert torch.equal(generate(), expected)
        assert torch.equal(generate(), expected)
    assert [(stage["name"], stage["passes"]) for stage in recording.to_dict()["stages"]] == [
        ("transformer", [[0, 3]]),
        ("vae", [[0, 1]]),
        ("transformer#2", [[0, 3]]),
        ("vae#2", [[0, 1]]),
    ]


def test_a_cache_hit_enters_the_skipped_blocks_but_reads_none_of_their_weights():
    model = tiny_flux()
    model.enable_cache(FirstBlockCacheConfig(threshold=1.0))
    with model.cache_context("cond"):
        component = recorded(model, *tiny_flux_inputs("cpu"), calls=2)
    block = [module["name"] for module in component["modules"]].index("transformer_blocks.1")

    def reads_block(pass_id):
        read = {tensor for step in steps(component, "kernel", pass_id) for tensor in step[2]}
        return any(
            component["tensors"][tensor]["name"].startswith("transformer_blocks.1.") for tensor in read
        )

    assert (reads_block(0), reads_block(1)) == (True, False)
    assert ["enter", block] in steps(component, "enter", 1)
    assert len(steps(component, "sync", 1)) == 1  # the comparison with the threshold
