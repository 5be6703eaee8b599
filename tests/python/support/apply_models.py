"""Tiny real models for offsim.apply with no plan, and a device whose memory the tests count themselves."""

import contextlib
import weakref

import diffusers
import pytest
import torch
import transformers
from torch import nn

from apply_helpers import FakeCuda
from offsim.recorder.tensors import plain_parts
from offsim.runtime.automatic import limits
from offsim.runtime.device import Device

TOKENS = torch.arange(1, 7)[None]
DEVICES = pytest.mark.parametrize("device", ["cpu", "cuda"])


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def linears(count=8, width=64):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count))).eval()


def llama(width=64, layers=2):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=layers, eos_token_id=None, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def generate(model, tokens=TOKENS, count=4):
    """With the logits, since a random model's choice of tokens hides most faults."""
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    result = model.generate(tokens, max_new_tokens=count, do_sample=False, **outputs)
    return result.sequences, result.logits


def flux_transformer():
    torch.manual_seed(0)
    return diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(8, 12, 12),
    ).eval()  # fmt: skip


def flux_pipeline():
    transformer = flux_transformer()
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4,), norm_num_groups=2, latent_channels=1, shift_factor=0.1
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, vae.eval(), None, None, None, None, transformer)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def paint(pipeline, side=4, steps=2, output_type="pt"):
    shapes = {
        "prompt_embeds": (1, 3, 32),
        "pooled_prompt_embeds": (1, 32),
        "latents": (1, side * side // 4, 4),
    }
    generator = torch.Generator().manual_seed(side)
    inputs = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    sizes = {"height": side, "width": side, "num_inference_steps": steps}
    return pipeline(**inputs, **sizes, output_type=output_type).images


def members(model):
    found = getattr(model, "components", {"": model}).values()
    return [each for each in found if isinstance(each, nn.Module)]


def weight_bytes(model):
    return sum(weight.nbytes for member in members(model) for weight in member.parameters())


class CountedCpu:
    """Has the fake GPU's fields for the blocks that `apply` takes."""

    def __init__(self):
        self.device_bytes = self.peak_device_bytes = 0
        self.capacity, self.hazards = 1 << 60, []

    def follow(self, block):
        if self.device_bytes + block.nbytes > self.capacity:
            raise torch.OutOfMemoryError("out of memory")
        self.add(block.nbytes)
        weakref.finalize(block.untyped_storage(), self.add, -block.nbytes)
        return block

    def add(self, size):
        self.device_bytes += size
        self.peak_device_bytes = max(self.peak_device_bytes, self.device_bytes)


@contextlib.contextmanager
def watched(device, model, machine="ideal"):
    """On `ideal`, a plan for the fake GPU leaves no room for CUDA's context, so that tiny models stream."""
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        if device == "cpu":
            counted, allocate = CountedCpu(), Device.allocate
            patch.setattr(Device, "allocate", lambda *arguments: counted.follow(allocate(*arguments)))
            yield counted
            return
        if machine:
            patch.setitem(limits.MACHINE_OPTIONS, "cuda", {"gpu": machine})
        with FakeCuda().installed() as gpu:

            def from_file(*arguments, real=torch.from_file, **options):
                gpu.follow(tensor := real(*arguments, **options), None)
                return tensor

            patch.setattr(torch, "from_file", from_file)
            tensors = (it for member in members(model) for it in (*member.parameters(), *member.buffers()))
            for index, part in enumerate(part for tensor in tensors for part in plain_parts(tensor)):
                gpu.follow(part, None, weight=index)
            yield gpu
            assert gpu.hazards == [], gpu.hazards
