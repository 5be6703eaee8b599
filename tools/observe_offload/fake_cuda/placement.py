"""Turns requests for the device into ones for the CPU, and tells the fake where each tensor then is."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase
from torch.overrides import TorchFunctionMode

from observe_offload.fake_cuda.device import CUDA_ERROR_MEMORY_ALLOCATION, Device, is_in_module_call
from offsim.recorder.tensors import tensors_in

GPU = torch.device("cuda:0")
CPU = torch.device("cpu")
POISON = 0xFF  # NaN in every floating-point type

UNINITIALISED = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty}
ALLOCATING = UNINITIALISED | {torch.zeros, torch.zeros_like, Tensor.new_zeros}


def is_cuda(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def has_own_handler(kind: type[Tensor]) -> bool:
    return kind is not Tensor and kind.__torch_function__ is not torch._C._disabled_torch_function_impl


class Placement(TorchFunctionMode):
    def __init__(self, gpu: Device) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(map(has_own_handler, types)) and torch._C._is_torch_function_enabled():
            return NotImplemented  # so that the subclass goes first, with this mode still in force
        if not self.gpu.thread.is_watched:
            return func(*args, **(kwargs or {}))
        return self.call(func, args, dict(kwargs or {}))

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class ByteBlocks(Placement):
    """For code that moves weights only by copies between blocks of bytes. Tensors go on saying `cpu`."""

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        on_device, is_pinned = is_cuda(kwargs.get("device")), kwargs.pop("pin_memory", False)
        if on_device:
            kwargs["device"] = "cpu"
        if is_pinned and not self.gpu.can_pin(args[0]):
            raise RuntimeError(f"CUDA error {self.gpu.fail(CUDA_ERROR_MEMORY_ALLOCATION)}")
        if func is Tensor.get_device:
            place = self.gpu.is_on_device(args[0])
            return 0 if place or (place is None and is_in_module_call()) else -1
        if func is Tensor.cpu and self.gpu.is_on_device(args[0]):
            return torch.empty_like(args[0], device="cpu").copy_(args[0])
        if func in (Tensor.to, torch._C._nn._parse_to):
            args = ["cpu" if is_cuda(each) else each for each in args]
        result = func(*args, **kwargs)
        if func is torch.empty and result.dtype == torch.uint8:
            ctypes.memset(result.data_ptr(), POISON, result.nbytes)
            self.gpu.follow(result, self.gpu.current if on_device else None, is_pinned)
        if on_device and isinstance(result, Tensor):
            self.gpu.computed_on_device[TensorBase.untyped_storage(result)] = True
        return result


class ShownDevices(Placement):
    """For code that asks tensors where they are, and moves them with `to` and `pin_memory`."""

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func == Tensor.device.__get__:
            return self.device_of(args[0])
        if func == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return self.device_of(args[0]) == GPU
        if func == Tensor.is_cpu.__get__:  # type: ignore[attr-defined]
            return self.device_of(args[0]) == CPU
        if func is Tensor.get_device:
            return 0 if self.device_of(args[0]) == GPU else -1
        if func is torch.histc and not args[0].is_floating_point():  # only CUDA's takes integers
            return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if func is torch.nn.functional.one_hot and self.device_of(args[0]) == CPU:
            return self.make(func, args, kwargs)  # or the zeros that it makes inside would be the device's
        if func is Tensor.is_pinned:
            return self.gpu.is_pinned(args[0])
        if func is Tensor.pin_memory:
            return self.pin(args[0])
        if func is Tensor.to:
            return self.to(*args, **kwargs)
        if func in (Tensor.cuda, Tensor.cpu):
            return self.move(args[0], GPU if func is Tensor.cuda else CPU, kwargs.get("non_blocking", False))
        if func in (torch._C._nn._parse_to, torch.device):
            return func(*args, **kwargs)
        if func in ALLOCATING or kwargs.get("device") is not None or not tensors_in([args, kwargs]):
            return self.make(func, args, kwargs)
        return func(*args, **kwargs)

    def device_of(self, tensor: Tensor) -> torch.device:
        return GPU if not tensor.is_meta and self.gpu.is_on_device(tensor) else tensor.device

    def make(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        gpu = self.gpu
        like = args[0] if args and isinstance(args[0], Tensor) else None
        if kwargs.get("device") is not None:
            on_device = isinstance(kwargs["device"], int) or is_cuda(kwargs["device"])
            kwargs["device"] = CPU if on_device else kwargs["device"]
        else:
            on_device = gpu.makes_tensors_on_device if like is None else self.device_of(like) == GPU
        is_pinned = kwargs.pop("pin_memory", False)
        with gpu.unobserved():
            result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result is like or result.is_meta:
            return result
        gpu.computed_on_device[result.untyped_storage()] = on_device
        if func in ALLOCATING and (
            block := gpu.follow(result, gpu.current if on_device else None, is_pinned)
        ):
            ctypes.memset(block.addresses.start, 0, len(block.addresses))  # faulty runs stay repeatable
            if func is torch.empty_like and like is not None and (original := gpu.block_of(like)):
                block.weight, block.is_filled = original.weight, False
        return result

    def to(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = self.device_of(args[0])
        moved = tensor if device is None else self.move(tensor, device, non_blocking)
        layout = kwargs.get("memory_format") or torch.preserve_format
        return moved.to(dtype or moved.dtype, copy=copy and moved is tensor, memory_format=layout)

    def move(self, tensor: Tensor, device: torch.device, non_blocking: bool) -> Tensor:
        gpu, block = self.gpu, self.gpu.block_of(tensor)
        if device.type == self.device_of(tensor).type:
            return tensor
        if tensor.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        result = torch.empty_like(tensor, device="meta" if device.type == "meta" else CPU)
        if device.type == "meta":
            gpu.follow(result, None, weight=block.weight if block else None)
            return result
        to_device = device.type == "cuda"
        gpu.computed_on_device[result.untyped_storage()] = to_device
        # PyTorch gives a non-blocking download a pinned destination.
        is_pinned = non_blocking and not to_device
        gpu.follow(result, gpu.current if to_device else None, is_pinned, block.weight if block else None)
        return result.copy_(tensor.detach(), non_blocking) if result.numel() else result

    def pin(self, tensor: Tensor) -> Tensor:
        if self.device_of(tensor) != CPU:
            raise RuntimeError("only dense CPU tensors can be pinned")
        if self.gpu.is_pinned(tensor) or not tensor.numel():
            return tensor
        result = torch.empty_like(tensor)
        block = self.gpu.follow(result, None, is_pinned=True)
        assert block is not None
        result.copy_(tensor.detach())
        self.gpu.watcher.pinned(block)
        return result
