"""offsim.apply on the weights of torchao and bitsandbytes. test_apply_quantized.py runs this file."""

import bitsandbytes
import peft
import pytest
import torch
import transformers
from torch.testing import assert_close
from torchao import quantization

import offsim
from apply_models import DEVICES, generate, llama, own_cache  # noqa: F401
from quantized_helpers import LORA, check_quantizing_under_a_plan, check_streaming

pytestmark = [pytest.mark.filterwarnings("error::offsim.PlanWarning"), pytest.mark.usefixtures("small_heap")]


def by_torchao(name, **options):
    def quantize(model):
        quantization.quantize_(model, getattr(quantization, name)(**options))
        return model

    return quantize


def by_bitsandbytes(name, **options):
    def quantize(model):
        for index, layer in enumerate(model):
            model[index] = getattr(bitsandbytes.nn, name)(128, 128, bias=False, **options)
            model[index].load_state_dict(layer.state_dict())
        return model.to("cpu").eval()

    return quantize


QUANTIZERS = {
    "torchao int8": (by_torchao("Int8WeightOnlyConfig"), 8),
    "torchao w8a8": (by_torchao("Int8DynamicActivationInt8WeightConfig"), 8),
    "torchao fp8": (by_torchao("Float8WeightOnlyConfig"), 8),
    "torchao intx": (by_torchao("IntxWeightOnlyConfig", weight_dtype=torch.int4), 8),
    "bitsandbytes nf4": (by_bitsandbytes("Linear4bit", quant_type="nf4", compress_statistics=False), 4),
    "bitsandbytes nested": (by_bitsandbytes("Linear4bit", quant_type="nf4"), 4),
    "bitsandbytes int8": (by_bitsandbytes("Linear8bitLt", has_fp16_weights=False), 8),
}


@DEVICES
@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantised_weights_stream_in_their_packed_size(name, device):
    check_streaming(*QUANTIZERS[name], device)


def test_a_model_is_quantised_loaded_and_cast_under_a_plan():
    check_quantizing_under_a_plan(by_torchao("Int8WeightOnlyConfig"), torch.bfloat16)


def test_a_lora_is_merged_into_the_weights_of_torchao(tmp_path):
    llama().save_pretrained(tmp_path)

    def build():
        config = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig())
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config)
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **LORA)).eval()

    model, plain = build(), build()
    with torch.no_grad(), offsim.apply(model, memory="96KiB", device="cpu"):
        assert_close(generate(model), unmerged := generate(plain), rtol=0, atol=0)
        model.merge_adapter(), plain.merge_adapter()
        assert_close(generate(model), merged := generate(plain), rtol=0, atol=0)
    assert not torch.equal(merged[1][0], unmerged[1][0])


def test_a_language_model_that_transformers_loads_in_four_bits_generates_with_a_lora(tmp_path):
    llama(layers=4).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model, plain = (
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
        for _ in range(2)
    )
    with torch.no_grad(), offsim.apply(model, memory="80KiB", device="cpu") as applied:
        assert_close(generate(model), generate(plain), rtol=0, atol=0)
        assert applied.plan.components[0].streamed_bytes > 0
        for each in model, plain:
            torch.manual_seed(1)
            each.add_adapter(peft.LoraConfig(target_modules=["q_proj", "down_proj"], **LORA))
        assert_close(generate(model.eval()), generate(plain.eval()), rtol=0, atol=0)
