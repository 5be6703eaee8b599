"""What must hold for every kind of quantised weight under offsim.apply."""

import torch
from torch import nn
from torch.testing import assert_close

import offsim
from apply_models import linears, watched

X = torch.linspace(-1, 1, 256).reshape(2, 128)
VALUES = 8 * 128 * 128
LORA = {"r": 2, "lora_alpha": 16, "init_lora_weights": False}


def check_streaming(quantize, bits, device):
    """`bits` are those of a value, without its scales."""
    model, plain = (quantize(linears(width=128)) for _ in range(2))
    for layer in (*model, *plain) if device == "cuda" else ():
        layer.support_avx512bf16_for_cpu = False  # or bitsandbytes repacks for the CPU that the fake is
    classes, size = [type(it) for it in model.parameters()], VALUES * bits // 8
    with torch.no_grad():
        expected = plain(X)
    with watched(device, model) as gpu:
        with offsim.apply(model, device=device) as applied:
            model(X)
            resident = applied.plan.peak_device_bytes
        gpu.peak_device_bytes = 0
        with offsim.apply(model, memory=resident - size // 2, device=device) as applied:
            assert_close([model(X) for _ in range(3)], [expected] * 3, rtol=0, atol=0)
            before = applied.uploaded_bytes, applied.on_demand_bytes
            assert torch.equal(model.to(device)(X), expected)
            assert size * 0.4 < applied.uploaded_bytes - before[0] < size * 1.2
            assert applied.on_demand_bytes == before[1]
            assert gpu.peak_device_bytes < size * 0.75
            assert model.state_dict().keys() == plain.state_dict().keys()
        assert device == "cpu" or gpu.device_bytes == 0
    assert [type(it) for it in model.parameters()] == classes
    with torch.no_grad():  # on the CPU, bitsandbytes' state_dict() rounds the scales
        assert torch.equal(model(X), plain(X))


def check_quantizing_under_a_plan(quantize, input_type=None):
    """With `input_type`, the model is also cast to bfloat16, and then takes that."""
    model, plain = linears(width=128), quantize(linears(width=128))
    other = quantize(nn.Sequential(*reversed(linears(width=128))))
    with torch.no_grad(), offsim.apply(model, memory=VALUES * 2, device="cpu"):
        model(X), model(X)
        quantize(model)
        assert_close([model(X) for _ in range(3)], [plain(X)] * 3, rtol=0, atol=0)
        model.load_state_dict(other.state_dict())
        assert_close([model(X) for _ in range(2)], [other(X)] * 2, rtol=0, atol=0)
        if input_type:
            model.bfloat16(), other.bfloat16()
            x = X.to(input_type)
            assert_close([model(x) for _ in range(2)], [other(x)] * 2, rtol=0, atol=0)
