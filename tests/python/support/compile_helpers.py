"""Small models for torch.compile, and the ways to compile and offload them."""

import accelerate
import torch
from diffusers.hooks import apply_group_offloading, group_offloading
from torch import nn

CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self, extra=None):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.extra = extra or nn.Identity()

    def forward(self, x):
        return x + self.extra(self.linear(x)).relu()


class Tower(nn.Module):
    """`extras` puts a module of its own into a block, by the block's index."""

    def __init__(self, extras=None):
        super().__init__()
        self.blocks = nn.ModuleList(Block((extras or {}).get(index)) for index in range(2))
        self.head = nn.Linear(4, 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Breaks(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()


class Branches(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x.sin()
        return x.cos()


def line_of(module_class, offset):
    """The place of a line of the class's `forward`, counted from its `def`."""
    code = module_class.forward.__code__
    return f"{code.co_filename.rpartition('/')[2]}:{code.co_firstlineno + offset}"


def wrap_model(model, **options):
    return torch.compile(model, **options)


def model_in_place(model, **options):
    model.compile(**options)
    return model


def wrap_blocks(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, **options)
    return model


def blocks_in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


def offload_blocks(model):
    apply_group_offloading(model, CPU, CPU, num_blocks_per_group=1)


def offload_leaves(model):
    apply_group_offloading(model, CPU, CPU, offload_type="leaf_level")


def offload_sequentially(model):
    accelerate.cpu_offload(model, CPU)


def offload_whole(model):
    accelerate.cpu_offload_with_hook(model, CPU)


def trace_order(model):
    """Adds the hooks that use_stream adds, which remove themselves after one pass."""
    hook = group_offloading.LazyPrefetchGroupOffloadingHook()
    model._diffusers_hook.register_hook(hook, group_offloading._LAZY_PREFETCH_GROUP_OFFLOADING)
