"""Hands every operator to the fake device, wherever it is called from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import DispatchKey, TensorBase
from torch.utils._python_dispatch import TorchDispatchMode

from observe_offload.fake_cuda.device import Device
from offsim.recorder.tensors import tensors_in, written_arguments

aten = torch.ops.aten
WITHOUT_KERNEL = {
    aten.set_, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty,
    aten._has_compatible_shallow_copy_type,
}  # fmt: skip
# Inference mode hands over `linear` and its like whole.
PRODUCTS = {
    aten.addmm, aten.mm, aten.bmm, aten.linear, aten.matmul, aten.embedding,
    aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d,
}  # fmt: skip
REPACKING = {aten.clone, aten._to_copy, aten.cat}  # on the host, their result holds weights too


class Kernels(TorchDispatchMode):
    def __init__(self, gpu: Device) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        gpu, kwargs = self.gpu, kwargs or {}
        if not gpu.thread.is_watched:
            return func(*args, **kwargs)
        if func is aten.copy_.default and gpu.transfer(args[0], args[1], not any(args[2:])):
            return func(*args, **kwargs)
        if func.is_view and not func.has_kernel_for_dispatch_key(DispatchKey.ADInplaceOrView):
            # Inference mode hands `flatten` and its like over whole, and here they would make no views.
            with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False):
                return self.placed_like(args[0], func(*args, **kwargs))
        if func.is_view or func.overloadpacket in WITHOUT_KERNEL:
            return func(*args, **kwargs)
        operands = tensors_in([args, kwargs])
        written = written_arguments(func, args, kwargs)
        on_device = gpu.launch(operands, written)
        weight = self.first_weight(operands)
        if weight is not None and func.overloadpacket in PRODUCTS:
            gpu.watcher.multiplied(gpu.current)
        if func.__name__.startswith("_foreach_"):  # their kernels count their writes, but not under a mode
            torch.autograd.graph.increment_version(written)
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if on_device is not None and not any(tensor is each for each in operands):
                gpu.computed_on_device[TensorBase.untyped_storage(tensor)] = on_device
        if (
            gpu.shows_devices
            and on_device is False
            and weight is not None
            and func.overloadpacket in REPACKING
        ):
            gpu.follow(result, None, weight=weight)
        return result

    def first_weight(self, operands: list[torch.Tensor]) -> int | None:
        blocks = filter(None, map(self.gpu.block_of, operands))
        return next((block.weight for block in blocks if block.weight is not None), None)

    def placed_like(self, source: torch.Tensor, result: Any) -> Any:
        """`contiguous` and `reshape` count as views, yet may copy."""
        block = self.gpu.block_of(source) if self.gpu.shows_devices else None
        if (
            block
            and block.pool is None
            and isinstance(result, torch.Tensor)
            and not self.gpu.block_of(result)
        ):
            self.gpu.follow(result, None, weight=block.weight)
        return result
