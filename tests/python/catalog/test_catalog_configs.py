"""Small models recorded from their configs alone, against the same classes running on the CPU."""

import json

import diffusers
import huggingface_hub
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from offsim.catalog import record_config
from offsim.errors import RecordingError
from offsim.recorder.known_values import known_values
from record_helpers import Lambda, kernels, peak_bytes, recorded, steps

TEXT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
UNET = {
    "sample_size": 8,
    "block_out_channels": [8, 16],
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "cross_attention_dim": 16,
    "attention_head_dim": 2,
}
VAE = {
    "block_out_channels": [4, 4],
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "norm_num_groups": 2,
    "sample_size": 16,
}


def write(path, config):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config))
    return path


def flops(component, pass_id=0):
    return sum(kernel["flops"] for kernel in kernels(component, pass_id))


def counted_flops(model, *inputs):
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops()


def parameters(component):
    return sum(
        each["elements"]
        for each in component["tensors"]
        if each["kind"] == "parameter" and "shares" not in each
    )


@pytest.fixture
def pipeline(tmp_path):
    members = {
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "scheduler": ["diffusers", "PNDMScheduler"],
        "safety_checker": [None, None],
        "feature_extractor": [None, None],
    }
    write(
        tmp_path / "model_index.json",
        {"_class_name": "StableDiffusionPipeline", "requires_safety_checker": False} | members,
    )
    for name, config in ("text_encoder", TEXT), ("unet", UNET), ("vae", VAE):
        write(tmp_path / name / "config.json", config)
    write(tmp_path / "scheduler/scheduler_config.json", {"skip_prk_steps": True, "steps_offset": 1})
    return tmp_path


def test_a_pipelines_folder_is_recorded_in_the_shape_asked_for(pipeline):
    workload = record_config(pipeline, {"num_inference_steps": 5}, height=48, width=32, batch=3)
    unet = next(each for each in workload["components"] if each["name"] == "unet")
    real = diffusers.UNet2DConditionModel(**UNET)
    assert parameters(unet) == real.num_parameters()
    assert flops(unet) == counted_flops(real, torch.ones(2 * 3, 4, 24, 16), 1, torch.ones(2 * 3, 77, 16))
    calls = {stage["name"]: sum(times for _, times in stage["passes"]) for stage in workload["stages"]}
    assert calls == {"text_encoder": 2, "unet": 6, "vae": 1}  # PNDM takes its first step twice


def test_tiling_and_slicing_lower_a_decoders_peak(tmp_path):
    config = write(tmp_path / "vae.json", VAE | {"_class_name": "AutoencoderKL"})
    whole, sliced, tiled = (
        record_config(config, height=24, width=24, batch=2, **switch)["components"][0]
        for switch in ({}, {"vae_slicing": True}, {"vae_tiling": True})
    )
    assert flops(sliced) == flops(whole)
    assert peak_bytes(sliced) == pytest.approx(peak_bytes(whole) / 2, rel=0.2)
    assert peak_bytes(tiled) < 0.7 * peak_bytes(whole)


def test_a_language_model_has_a_prefill_and_a_decode_stage(tmp_path):
    config = TEXT | {"model_type": "mistral", "vocab_size": 50, "num_key_value_heads": 1}
    workload = record_config(write(tmp_path / "config.json", config), tokens=7, batch=2)
    real = transformers.MistralForCausalLM(transformers.MistralConfig.from_dict(config))
    [model] = workload["components"]
    assert parameters(model) == real.num_parameters()
    unwanted_logits = 2 * 6 * 2 * 16 * 50  # generate() asks for those of the last token alone
    expected = counted_flops(real, torch.ones(2, 7, dtype=torch.long)) - unwanted_logits
    assert flops(model) == pytest.approx(expected, rel=0.001)
    assert [stage["name"] for stage in workload["stages"]] == ["prefill", "decode"]


def test_fused_experts_multiply_each_token_by_its_top_k_whatever_the_routing(tmp_path):
    config = TEXT | {
        "model_type": "mixtral",
        "num_key_value_heads": 1,
        "num_local_experts": 4,
        "vocab_size": 50,
    }
    workload = record_config(write(tmp_path / "config.json", config), tokens=8)
    assert workload["assumptions"] == []
    attention = 2 * 8 * 16 * (16 + 8 + 8 + 16) + 4 * 8 * 8 * 16
    experts = 2 * 8 * 16 * 4 + 2 * (2 * 8 * 3 * 16 * 32)  # the router, and two experts for each token
    assert flops(workload["components"][0]) == 2 * (attention + experts) + 2 * 16 * 50


def test_only_configs_are_fetched_even_where_an_absent_file_looks_like_a_failure(tmp_path, monkeypatch):
    config, asked = write(tmp_path / "config.json", TEXT | {"model_type": "bert"}), []

    def download(repository, file):
        asked.append(file)
        if (repository, file) != ("owner/bert", "config.json"):
            raise OSError("no connection")
        return str(config)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert record_config("hf:owner/bert")["components"][0]["modules"][0]["class"] == "BertModel"
    with pytest.raises(RecordingError, match=r"cannot fetch its configs \(no connection\)"):
        record_config("hf:owner/other")
    assert set(asked) == {"model_index.json", "config.json"}


def test_a_parameter_that_its_class_makes_on_the_cpu_is_recorded_too(tmp_path):
    config = {
        "_class_name": "AutoencoderKLTemporalDecoder",  # its blending factors are `torch.Tensor([alpha])`
        "block_out_channels": [32],
    }
    workload = record_config(write(tmp_path / "config.json", config), height=4, width=4, frames=2)
    [model] = workload["components"]
    read = {model["tensors"][each]["name"] for step in steps(model, "kernel") for each in step[2]}
    assert any(name.endswith("mix_factor") for name in read)


def test_made_up_inputs_are_named(tmp_path):
    workload = record_config(write(tmp_path / "unet.json", UNET | {"_class_name": "UNet2DConditionModel"}))
    assert "sample 1x4x8x8" in workload["assumptions"][-1]


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"_class_name": "NoSuchModel"}, {}, "has no class NoSuchModel"),
        ({"model_type": "no-such"}, {}, "knows no model_type"),
        ({"width": 3}, {}, "names no class"),
        ([1], {}, "a config is a JSON object"),
        (TEXT | {"model_type": "bert"}, {"frames": 3}, "has no --frames; it takes --batch, --tokens"),
        (TEXT | {"model_type": "bert"}, {"batch": 0}, "a whole number above 0"),
        (TEXT | {"model_type": "bert", "num_attention_heads": 5}, {}, "does not run with this config"),
    ],
)
def test_a_bad_config_or_shape_is_explained(tmp_path, config, settings, message):
    with pytest.raises(RecordingError, match=message):
        record_config(write(tmp_path / "config.json", config), **settings)


def test_meta_tensors_keep_the_values_that_do_not_depend_on_weights():
    weights = torch.empty(3, device="meta")
    with known_values() as values:
        mask = torch.tensor([1, 0, 1], device="meta")
        mask[1:] += 2
        assert mask.cumsum(0).tolist() == [1, 3, 6]
        assert weights[mask > 1].shape == (2,)
        with torch.autocast(mask.device.type, torch.float32):
            assert (weights * 2).dtype == torch.float32
        assert not values.assumptions
        with pytest.raises(RecordingError, match="depend on the weights"):
            (weights * mask).cpu()


def test_a_size_that_a_recorded_model_puts_on_the_device_can_be_read_back():
    def forward(self, x):
        rows, columns = torch.tensor([2, 3], device=x.device)
        return self.linear(x[: rows * columns])

    model = Lambda(forward, linear=torch.nn.Linear(4, 4, device="meta"))
    with known_values() as values:
        component = recorded(model, torch.empty(10, 4, device="meta"))
    assert flops(component) == 2 * 6 * 4 * 4
    assert len(steps(component, "sync")) == 2  # the upload and the read
    assert not values.assumptions


def test_a_scatter_touches_only_its_targets_and_has_no_wide_loads():
    model = Lambda(lambda _, table, index, values: table.scatter_reduce_(0, index, values, "sum"))
    inputs = torch.zeros(100, 8), torch.zeros(2, 8, dtype=torch.long), torch.ones(2, 8)
    [kernel] = kernels(recorded(model, *inputs))
    assert (kernel["bytes"], kernel["strided"]) == (16 * (8 + 4 + 4), True)
