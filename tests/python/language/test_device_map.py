"""Compares accelerate-auto with the maps that from_pretrained makes for full-size models."""

import diffusers
import pytest
import torch
import transformers
from diffusers.models.model_loading_utils import _determine_device_map
from transformers.integrations.accelerate import _get_device_map

import offsim

GIB = 1 << 30


def llama():
    config = transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    return transformers.LlamaForCausalLM(config)


def t5():
    config = transformers.T5Config(
        d_model=4096, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu"
    )
    return transformers.T5EncoderModel(config)


MODELS = {
    "llama-3-8b": llama,
    "flux-dev/text_encoder_2": t5,
    "flux-dev/transformer": lambda: diffusers.FluxTransformer2DModel(guidance_embeds=True),
}


def bytes_at(model, device_map, places):
    def place_of(name):
        return next(place for key, place in device_map.items() if not key or f"{name}.".startswith(f"{key}."))

    return sum(it.nbytes for name, it in model.named_parameters() if place_of(name) in places)


@pytest.mark.parametrize("name", MODELS)
def test_weights_go_where_from_pretrained_puts_them(name):
    with torch.device("meta"):
        model = torch.nn.Module.to(MODELS[name](), torch.bfloat16)
    workload = offsim.load(name, steps=1)
    for gpu, cpu in [(2.5, 64), (3, 3), (5, 1.5), (7.25, 5), (10, 64), (14, 2), (22, 64), (23, 1)]:
        limits = {0: int(gpu * GIB), "cpu": int(cpu * GIB)}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            if isinstance(model, diffusers.ModelMixin):
                device_map = _determine_device_map(model, "auto", limits, torch.bfloat16)
            else:
                device_map = _get_device_map(model, "auto", limits, None)
        schedule = f"accelerate-auto:max_memory={gpu}GiB,max_cpu_memory={cpu}GiB"
        ours = offsim.simulate(workload, schedule, gpu="ideal")["passes"][-1]
        assert ours["h2d_bytes"] == bytes_at(model, device_map, {"cpu", "disk"}), schedule
        assert ours["disk_read_bytes"] == bytes_at(model, device_map, {"disk"}), schedule


def test_without_max_memory_it_takes_nine_tenths_of_the_free_memory():
    predicted = offsim.simulate("llama-3-8b", "accelerate-auto", gpu="ideal", memory="10GiB")
    assert predicted["schedule"] == "accelerate-auto:max_memory=9GiB"


def test_a_map_with_nothing_on_the_gpu_is_refused():
    with pytest.raises(offsim.InputError, match="compute on the CPU"):
        offsim.simulate("llama-3-8b", "accelerate-auto:max_memory=1GiB", gpu="ideal")
