"""Small models, and readers of a recorded workload."""

import torch
from diffusers import FluxTransformer2DModel
from torch import nn

import offsim

DEVICES = ["cpu", "meta"]


class Lambda(nn.Module):
    """Calls `function(self, *inputs)`. Keyword arguments become attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(3)
        )
        self.last = nn.Linear(8, 8)
        self.register_buffer("gain", torch.rand(8))

    def forward(self, x):
        x = self.first(x) * self.gain
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


def tiny_flux():
    return FluxTransformer2DModel(
        in_channels=4, num_layers=2, num_single_layers=2, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=[2, 2, 4],
    ).eval()  # fmt: skip


def tiny_flux_inputs(device):
    shapes = (1, 6, 4), (1, 3, 8), (1, 8), (1,), (6, 3), (3, 3)
    return [torch.ones(shape, device=device) for shape in shapes]


def recorded(model, *inputs, calls=1, **keywords):
    """The one component of a recording of `model(*inputs, **keywords)`."""
    with offsim.record(model) as recording:
        for _ in range(calls):
            model(*inputs, **keywords)
    return recording.to_dict()["components"][0]


def steps(component, kind, pass_id=0):
    return [step for step in component["passes"][pass_id]["steps"] if step[0] == kind]


def kernels(component, pass_id=0):
    return [component["kernels"][step[1]] for step in steps(component, "kernel", pass_id)]


def weights_read(component):
    """For each kernel, the names of the tensors that it reads."""
    return [[component["tensors"][each]["name"] for each in step[2]] for step in steps(component, "kernel")]


def entered(component, pass_id=0):
    return [component["modules"][step[1]]["name"] for step in steps(component, "enter", pass_id)]


def peak_bytes(component):
    """Also checks that no live slot is reused and that everything is freed."""
    live, peak = {}, 0
    for step in component["passes"][0]["steps"]:
        if step[0] == "alloc":
            assert step[1] not in live
            live[step[1]] = step[2]
            peak = max(peak, sum(live.values()))
        elif step[0] == "free":
            del live[step[1]]
    assert not live
    return peak


def attributes(model):
    """Every module's `__dict__`, with hook tables and other dictionaries copied."""
    return [
        {name: list(value) if isinstance(value, dict) else value for name, value in vars(module).items()}
        for module in model.modules()
    ]
