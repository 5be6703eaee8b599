"""Pipelines with processors, reference images, several denoisers and tiled VAEs, from their configs."""

import json
import sys

import diffusers
import pytest

from command_line import result, run
from offsim.catalog import models, record_config, request
from offsim.errors import RecordingError
from record_helpers import kernels
from survey_pipelines import pipeline_classes, record_class, write_configs

FEW_STEPS = {"num_inference_steps": 3}
SMALL = {"height": 64, "width": 64}


def component(workload, name):
    return next(each for each in workload["components"] if each["name"] == name)


def attended_tokens(workload):
    launched = kernels(component(workload, "transformer"))
    return {kernel["shape"][2] for kernel in launched if kernel["kind"] == "attention"}


def types_of(workload, name):
    return {tensor["dtype"] for tensor in component(workload, name)["tensors"]}


def test_the_survey_takes_pipelines_that_make_pictures_from_text():
    names = set(pipeline_classes())
    assert names >= {"FluxPipeline", "Flux2Pipeline", "WanPipeline", "CogVideoXPipeline", "LTX2Pipeline"}
    assert not names & {"FluxImg2ImgPipeline", "StableAudioPipeline", "DDPMPipeline"}


def test_each_reference_image_adds_its_tokens_to_a_pipeline_with_a_chat_template():
    workload = record_class("Flux2KleinPipeline", arguments=FEW_STEPS, references=2, **SMALL)
    assert attended_tokens(workload) == {512 + 3 * (64 // 16) ** 2}


def test_a_processor_shows_the_reference_image_to_the_text_encoder():
    workload = record_class("QwenImageEditPlusPipeline", arguments=FEW_STEPS, **SMALL)
    encoder = component(workload, "text_encoder")
    [patches] = [kernel for kernel in kernels(encoder) if kernel["kind"] == "convolution"]
    assert patches["shape"][0] == (392 // 14) ** 2  # it scales the image to 384 pixels, and rounds to 28s


def test_a_pipeline_chooses_its_own_size():
    settings = record_class("MochiPipeline", arguments=FEW_STEPS, frames=1)["settings"]
    assert (settings["width"], settings["height"]) == ("848", "480")  # as its documentation says


@pytest.mark.parametrize(
    ("saved", "settings", "loaded"),
    [({}, {}, "float32"), ({"dtype": "bfloat16"}, {}, "bfloat16"), ({}, {"vae_dtype": "fp16"}, "float16")],
)
def test_wans_vae_is_loaded_in_float32_unless_it_is_saved_or_asked_otherwise(
    tmp_path, saved, settings, loaded
):
    write_configs("WanPipeline", tmp_path)
    (tmp_path / "vae/config.json").write_text(json.dumps({"num_res_blocks": 1} | saved))
    workload = record_config(tmp_path, FEW_STEPS, frames=1, **SMALL, **settings)
    assert (types_of(workload, "vae"), types_of(workload, "text_encoder")) == ({loaded}, {"bfloat16"})


def test_a_quantised_member_keeps_its_storage_when_it_is_named_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OFFSIM_PYTHON", sys.executable)
    write_configs("FluxPipeline", tmp_path)
    config = {"num_layers": 1, "num_single_layers": 0, "quantization_config": {"load_in_4bit": True}}
    (tmp_path / "transformer/config.json").write_text(json.dumps(config))
    request._recording(str(tmp_path), [])  # fills the cache, and saves importing PyTorch again
    stored, plain = (result("show", tmp_path / "transformer", *more) for more in ([], ["--weights", "bf16"]))
    assert plain["weight_bytes"] == 2 * plain["parameters"]
    assert stored["weight_bytes"] == pytest.approx((1 / 2 + 4 / 64) * plain["parameters"], rel=0.002)


def test_a_controlnet_runs_in_each_step(tmp_path):
    path = tmp_path / "recorded.json"
    path.write_text(
        json.dumps(record_class("StableDiffusionControlNetPipeline", arguments=FEW_STEPS, **SMALL))
    )
    for steps in 1, 2, 5:
        got = result("simulate", path, "--gpu", "ideal", "-s", "resident", "--steps", steps)
        ran = [stage["name"].partition("#")[0] for stage in got["stages"]]
        assert (ran, got["steps"]) == (["text_encoder", *["controlnet", "unet"] * steps, "vae"], steps)
    assert "limit of 1000" in run("show", path, "--steps", 5000).stderr


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (
            {"_class_name": "AutoencoderKL", "block_out_channels": [32], "sample_size": 8},
            {"height": 20, "width": 20},
        ),
        (
            {"_class_name": "AutoencoderKLWan", "base_dim": 4, "num_res_blocks": 1},
            {"height": 64, "width": 448, "frames": 17},  # its frames share a cache
        ),
    ],
)
def test_copied_tiles_give_the_recording_that_running_them_gives(tmp_path, monkeypatch, config, shape):
    (tmp_path / "config.json").write_text(json.dumps(config))
    decoder = type(getattr(diffusers, config["_class_name"]).from_config(config).decoder)
    calls, forward = [], decoder.forward
    monkeypatch.setattr(
        decoder, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs)
    )
    copied = record_config(tmp_path, vae_tiling=True, **shape)
    spared_calls = len(calls)
    monkeypatch.setattr(models, "spare_repeated_tiles", lambda *_: None)
    assert copied == record_config(tmp_path, vae_tiling=True, **shape)
    assert spared_calls < len(calls) - spared_calls


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ("Cosmos2TextToImagePipeline", "guardrail.*transformer/config.json"),
        ("StableDiffusionAttendAndExcitePipeline", "needs `token_indices`.*arguments="),
    ],
)
def test_a_pipeline_that_cannot_be_recorded_says_what_to_do(pipeline, message):
    with pytest.raises(RecordingError, match=message):
        record_class(pipeline)


@pytest.mark.skipif(diffusers.utils.is_torchvision_available(), reason="torchvision is installed")
def test_an_optional_library_that_a_pipeline_needs_is_named():
    with pytest.raises(ImportError, match="No module named 'torchvision'"):
        record_class("OmniGenPipeline")
