"""What stands in for the functions and classes of `torch.cuda`."""

from __future__ import annotations

import contextlib
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from observe_offload.fake_cuda.device import Device
from observe_offload.fake_cuda.placement import is_cuda
from observe_offload.streams import COMPUTE, Event, Stream


def answering(value: object) -> Any:
    return lambda *_, **__: value


def replacements(gpu: Device) -> dict[str, Any]:
    """By their names below `torch`."""

    # Classes, because libraries write them in annotations.
    class CudaStream:
        def __new__(cls, *_: object, **__: object) -> Any:
            return gpu.new_stream()

    class CudaEvent(Event):
        def __init__(self, *_: object, **__: object) -> None:
            super().__init__(gpu)

    def set_stream(stream: Stream) -> None:
        gpu.thread.stream = stream

    def set_default_device(device: object) -> None:
        gpu.makes_tensors_on_device = is_cuda(device)

    runtime = mock.Mock(cudaHostRegister=gpu.register, cudaHostUnregister=gpu.unregister)
    properties = SimpleNamespace(
        name="Fake", total_memory=gpu.capacity, major=8, minor=9, is_integrated=False
    )
    shared = {
        "Tensor.record_stream": lambda tensor, stream: gpu.record_stream(tensor, stream),
        "cuda.is_available": answering(True),
        "cuda.device_count": answering(1),
        "cuda.current_device": answering(0),
        "cuda.device": contextlib.nullcontext,
        "cuda.cudart": answering(runtime),
        "cuda.Stream": CudaStream,
        "cuda.Event": CudaEvent,
        "cuda.stream": gpu.on_stream,
        "cuda.set_stream": set_stream,
        "cuda.current_stream": lambda *_, **__: gpu.current,
        "cuda.default_stream": answering(gpu.streams[COMPUTE]),
        "cuda.is_current_stream_capturing": answering(False),
        "cuda.synchronize": lambda *_, **__: gpu.synchronize(),
        "cuda.empty_cache": gpu.empty_cache,
        "cuda.mem_get_info": lambda *_, **__: (gpu.capacity - gpu.device_bytes, gpu.capacity),
        "cuda.memory_allocated": lambda *_, **__: gpu.device_bytes,
        "cuda.memory_reserved": lambda *_, **__: gpu.device_bytes,
        "cuda.max_memory_allocated": lambda *_, **__: gpu.peak_device_bytes,
        "cuda.get_device_properties": answering(properties),
        "cuda.get_device_name": answering(properties.name),
        "cuda.get_device_capability": answering((properties.major, properties.minor)),
    }
    shown = {
        "cuda.set_device": answering(None),
        "set_default_device": set_default_device,
        "get_device_module": answering(torch.cuda),
        "accelerator.is_available": answering(True),
        "accelerator.current_accelerator": answering(torch.device("cuda")),
        "accelerator.current_device_index": answering(0),
        "accelerator.synchronize": shared["cuda.synchronize"],
        "accelerator.empty_cache": gpu.empty_cache,
    }
    return shared | shown if gpu.shows_devices else shared
