"""offsim.apply on weights that torchao, bitsandbytes and diffusers have quantised, and under LoRAs."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import diffusers
import gguf
import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import offsim
from apply_models import (
    DEVICES,
    TOKENS,
    flux_pipeline,
    flux_transformer,
    linears,
    llama,
    own_cache,  # noqa: F401
    paint,
    watched,
    weight_bytes,
)
from quantized_helpers import LORA, check_quantizing_under_a_plan, check_streaming

pytestmark = [pytest.mark.filterwarnings("error::offsim.PlanWarning"), pytest.mark.usefixtures("small_heap")]


def as_gguf(name):
    kind = gguf.GGMLQuantizationType[name]

    def quantize(model):
        from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

        for index, layer in enumerate(model):
            blocks = torch.from_numpy(gguf.quantize(layer.weight.detach().numpy(), kind))
            model[index] = GGUFLinear(128, 128, bias=False, compute_dtype=torch.float32)
            model[index].weight = GGUFParameter(blocks, quant_type=kind)
        return model

    return quantize


def cast_layerwise(model):
    diffusers.hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)
    return model


@DEVICES
@pytest.mark.parametrize(
    ("quantize", "bits"),
    [(as_gguf("Q8_0"), 8), (as_gguf("Q4_0"), 4), (cast_layerwise, 8)],
    ids=["q8_0", "q4_0", "fp8"],
)
def test_diffusers_quantised_weights_stream_in_their_packed_size(quantize, bits, device):
    check_streaming(quantize, bits, device)


def test_a_model_is_quantised_and_loaded_under_a_plan():
    check_quantizing_under_a_plan(as_gguf("Q8_0"), torch.float32)
    check_quantizing_under_a_plan(cast_layerwise)


def test_the_weights_of_torchao_and_bitsandbytes_stream():
    """In a process of its own, since every later import of diffusers or peft would load those two."""
    folder = Path(sys.prefix, "quantizers")
    paths = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("quantizer_checks.py")]
    settings = {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}  # or bitsandbytes asks the Hub for a CPU kernel
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, f"./run test installs them in {folder}\n{done.stdout}{done.stderr}"


def test_a_transformer_from_a_gguf_file_and_one_cast_layerwise_paint_the_same(tmp_path):
    source, path = flux_transformer(), tmp_path / "flux.gguf"
    source.save_config(tmp_path)
    writer = gguf.GGUFWriter(path, "flux")
    for name, tensor in source.state_dict().items():
        is_packed = tensor.dim() == 2 and tensor.shape[1] % 32 == 0
        kind = gguf.GGMLQuantizationType["Q8_0" if is_packed else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    packed = diffusers.FluxTransformer2DModel.from_single_file(
        str(path), config=str(tmp_path), quantization_config=diffusers.GGUFQuantizationConfig(torch.float32)
    )
    source.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32, skip_modules_pattern=["x_embedder"])
    for transformer in packed, source:
        (pipeline := flux_pipeline()).transformer = transformer
        expected = paint(pipeline, steps=3)
        with offsim.apply(pipeline, memory=weight_bytes(pipeline), device="cpu") as applied:
            assert torch.equal(paint(pipeline, steps=3), expected)
            assert applied.plan.components[1].streamed_bytes > 0


def saved_lora(seed):
    donor = flux_transformer()
    torch.manual_seed(seed)
    donor.add_adapter(peft.LoraConfig(target_modules=["to_q", "proj_mlp"], **LORA))
    return {f"transformer.{key}": it for key, it in peft.get_peft_model_state_dict(donor).items()}


@pytest.mark.parametrize(("device", "is_loaded_first"), [("cpu", False), ("cuda", True)])
def test_a_pipelines_loras_are_loaded_swapped_scaled_fused_and_removed(device, is_loaded_first):
    loras = {"a": saved_lora(1), "b": saved_lora(2), "c": saved_lora(3)}
    changes = [
        lambda it: it.load_lora_weights(copy.deepcopy(loras["a"]), adapter_name="a"),
        lambda it: it.set_adapters("a", 0.5),
        lambda it: it.load_lora_weights(copy.deepcopy(loras["b"]), adapter_name="a", hotswap=True),
        lambda it: it.load_lora_weights(copy.deepcopy(loras["c"]), adapter_name="b"),
        lambda it: it.fuse_lora(lora_scale=0.7),
        lambda it: (it.unfuse_lora(), it.delete_adapters("b"), it.set_adapters("a", 0.8)),
        lambda it: (it.fuse_lora(lora_scale=0.3), it.unload_lora_weights()),
    ]
    pipeline, plain = flux_pipeline(), flux_pipeline()
    memory, images = weight_bytes(pipeline) * 2 // 3, []
    for change in changes:
        change(plain)
        images.append(paint(plain, output_type="latent"))
    assert len({image.sum().item() for image in images}) == len(changes)
    if is_loaded_first:
        changes[0](pipeline)
        changes[0] = lambda _: None
    with watched(device, pipeline) as gpu, offsim.apply(pipeline, memory=memory, device=device):
        if not is_loaded_first:
            paint(pipeline, output_type="latent")
        for change, image in zip(changes, images, strict=True):
            change(pipeline)
            assert_close(paint(pipeline, output_type="latent"), image)
        assert gpu.peak_device_bytes < memory
    assert_close(pipeline.transformer.state_dict(), plain.transformer.state_dict())


@DEVICES
def test_peft_wraps_a_model_that_runs_a_plan(device):
    model, plain = llama(), llama()
    with watched(device, model), offsim.apply(model, memory=weight_bytes(model) // 2, device=device):
        model(TOKENS), model(TOKENS)
        wrapped = []
        for each in model, plain:
            torch.manual_seed(1)
            wrapped.append(
                peft.get_peft_model(each, peft.LoraConfig(target_modules=["q_proj"], **LORA)).eval()
            )
        for _ in range(2):
            assert_close(*(each(TOKENS).logits for each in wrapped))
        with wrapped[0].disable_adapter(), wrapped[1].disable_adapter():
            assert_close(*(each(TOKENS).logits for each in wrapped))
        assert_close(*(each.merge_and_unload()(TOKENS).logits for each in wrapped))
    assert_close(model.state_dict(), plain.state_dict())


def test_a_plan_made_before_a_lora_keeps_the_adapters_on_the_device():
    model, plain = llama(), llama()
    with offsim.record(model) as recording:
        model(TOKENS), model(TOKENS)
    plan = offsim.plan(recording, gpu="ideal", memory=weight_bytes(model) // 2, frontier=0)
    with torch.no_grad(), offsim.apply(model, plan, device="cpu") as applied:
        for each in model, plain:
            torch.manual_seed(1)
            each.add_adapter(peft.LoraConfig(target_modules=["q_proj"], **LORA))
        with pytest.warns(offsim.PlanWarning, match="adapters or scales that the plan does not have"):
            assert_close([model(TOKENS).logits for _ in range(2)], [plain(TOKENS).logits] * 2)
        assert applied.on_demand_bytes == 0


def test_a_subclass_whose_memory_cannot_be_found_is_refused():
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs)

    model = linears()
    model[3].weight = nn.Parameter(model[3].weight.detach().as_subclass(Opaque))
    with pytest.raises(offsim.InputError, match=r"3\.weight is a Opaque"):
        offsim.apply(model, device="cpu")
