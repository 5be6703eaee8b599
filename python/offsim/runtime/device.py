"""Every call that `apply` makes to CUDA, and a stand-in that runs a plan on the CPU."""

import contextlib
import mmap
import warnings
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from offsim.errors import InputError, PlanWarning, UnavailableError

COMPUTE = 0  # the stream on which the model is called
CUDA_HOST_REGISTER_PORTABLE = 1
MIB = 1 << 20


def describe_size(size: int) -> str:
    """As `memory` takes it."""
    return f"{size // MIB}MiB" if size >= 64 * MIB else f"{size}B"


def empty_bytes(size: int, device: torch.device | str = "cpu", pinned: bool = False) -> Tensor:
    with torch.inference_mode(False):  # or it could not be written outside inference mode
        return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)


class Worker(Protocol):
    """A thread that issues some of the device's copies."""

    def finish(self) -> None: ...
    def close(self) -> None: ...


class Device:
    """The CPU: the same buffers and copies, in the order in which they are issued."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pinned_bytes = self.uploaded_bytes = self.on_demand_bytes = 0
        self.worker: Worker | None = None

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def allocate(self, size: int, stream: int) -> Tensor:
        return empty_bytes(size, self.device)

    def copy(self, target: Tensor, source: Tensor, stream: int, blocking: bool) -> None:
        self.transfer(target, source, stream, blocking)
        self.uploaded_bytes += source.nbytes

    def transfer(self, target: Tensor, source: Tensor, stream: int, blocking: bool) -> None:
        """A copy that is not counted."""
        target.copy_(source, non_blocking=not blocking)

    def pin(self, size: int, fill: Callable[[Tensor], None]) -> Tensor:
        """Host memory that stays page-locked until `close`, if the system allows it."""
        fill(block := empty_bytes(size))
        return block

    def staging_block(self, size: int) -> Tensor:
        return empty_bytes(size)

    def follow_current_stream(self) -> bool:
        """Whether the model is now called on another stream."""
        return False

    def add_stream(self) -> int:
        return COMPUTE

    def add_event(self) -> int:
        return 0

    def as_current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def mark(self, stream: int) -> torch.cuda.Event | None:
        """An event that is never recorded again."""
        return None

    def join_streams(self) -> None:
        if self.worker:
            self.worker.finish()

    def wait_until_idle(self) -> None:
        if self.worker:
            self.worker.finish()

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None

    def wait_for_mark(self, stream: int, mark: torch.cuda.Event | None) -> None: ...
    def unpin(self, block: Tensor) -> None: ...
    def record_event(self, event: int, stream: int) -> None: ...
    def stream_wait(self, stream: int, event: int) -> None: ...
    def host_wait_event(self, event: int) -> None: ...
    def host_wait_stream(self, stream: int) -> None: ...
    def record_stream(self, block: Tensor, stream: int) -> None: ...
    def empty_cache(self) -> None: ...


class CudaDevice(Device):
    def __init__(self, device: torch.device, streams: int, events: int) -> None:
        super().__init__(device)
        # PyTorch makes its streams non-blocking, so they do not wait for the default stream.
        self._streams = [torch.cuda.current_stream(device)]
        self._streams += [torch.cuda.Stream(device) for _ in range(streams - 1)]
        self._events = [torch.cuda.Event() for _ in range(events)]
        self._registered: list[Tensor] = []
        self._can_register = self._can_stage = True

    def holds(self, tensor: Tensor) -> bool:
        return tensor.get_device() == self.device.index

    def allocate(self, size: int, stream: int) -> Tensor:
        with torch.cuda.stream(self._streams[stream]):
            return super().allocate(size, stream)

    def transfer(self, target: Tensor, source: Tensor, stream: int, blocking: bool) -> None:
        # Contiguous bytes on both sides make this one cudaMemcpyAsync, with no temporary.
        with torch.cuda.stream(self._streams[stream]):
            super().transfer(target, source, stream, blocking)

    def pin(self, size: int, fill: Callable[[Tensor], None]) -> Tensor:
        """PyTorch's pinned allocator would round the size up to a power of two."""
        if not self._can_register:
            return super().pin(size, fill)
        # Whole pages of its own, since two registrations may not share one.
        pages = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        block = empty_bytes(pages + mmap.PAGESIZE)
        start = -block.data_ptr() % mmap.PAGESIZE
        block = block[start : start + pages]
        fill(block[:size])  # first, so that all cores fault the pages in
        with torch.cuda.device(self.device):
            runtime = torch.cuda.cudart()
            status = int(runtime.cudaHostRegister(block.data_ptr(), pages, CUDA_HOST_REGISTER_PORTABLE))
        if status == 0:
            self._registered.append(block)
            self.pinned_bytes += pages
        else:
            self._can_register = False
            self._fall_back(f"cudaHostRegister failed with error {status}", "the remaining weights wait in")
        return block[:size]

    def unpin(self, block: Tensor) -> None:
        """No upload that reads it may be queued."""
        for index, pages in enumerate(self._registered):
            if pages.data_ptr() == block.data_ptr():
                with torch.cuda.device(self.device):
                    torch.cuda.cudart().cudaHostUnregister(pages.data_ptr())
                self.pinned_bytes -= len(self._registered.pop(index))
                return

    def add_stream(self) -> int:
        self._streams.append(torch.cuda.Stream(self.device))
        return len(self._streams) - 1

    def add_event(self) -> int:
        self._events.append(torch.cuda.Event())
        return len(self._events) - 1

    def staging_block(self, size: int) -> Tensor:
        """PyTorch does not hand it out again until the copies that read it have run."""
        if self._can_stage:
            try:
                with torch.cuda.device(self.device):
                    return empty_bytes(size, pinned=True)
            except RuntimeError:
                self._can_stage = False
                self._fall_back("a pinned staging block was refused", "weights are uploaded straight from")
        return super().staging_block(size)

    def _fall_back(self, failure: str, consequence: str) -> None:
        # CUDA keeps its last error, and PyTorch has no cudaGetLastError. The next launch reports that
        # error and clears it, so let that be one of no importance.
        with contextlib.suppress(RuntimeError):
            empty_bytes(1, self.device).add_(1)
        warnings.warn(
            f"{failure} with {self.pinned_bytes / MIB:.1f} MiB pinned, so {consequence} pageable memory. The "
            "result is right, but uploads are slower than predicted; plan with a smaller `pinned`",
            PlanWarning,
            stacklevel=2,
        )

    def follow_current_stream(self) -> bool:
        current = torch.cuda.current_stream(self.device)
        if current == self._streams[COMPUTE]:
            return False
        current.wait_stream(self._streams[COMPUTE])
        self._streams[COMPUTE] = current
        return True

    def as_current(self) -> contextlib.AbstractContextManager[object]:
        """A new thread is on device 0, where leaving `torch.cuda.stream` would make a context."""
        return torch.cuda.device(self.device)

    def mark(self, stream: int) -> torch.cuda.Event | None:
        # A thread that waits for a copy sleeps, and leaves its core to the others.
        event = torch.cuda.Event(blocking=stream != COMPUTE)
        event.record(self._streams[stream])
        return event

    def wait_for_mark(self, stream: int, mark: torch.cuda.Event | None) -> None:
        if mark is not None:
            self._streams[stream].wait_event(mark)

    def record_event(self, event: int, stream: int) -> None:
        self._events[event].record(self._streams[stream])

    def stream_wait(self, stream: int, event: int) -> None:
        self._streams[stream].wait_event(self._events[event])

    def host_wait_event(self, event: int) -> None:
        self._events[event].synchronize()

    def host_wait_stream(self, stream: int) -> None:
        self._streams[stream].synchronize()

    def record_stream(self, block: Tensor, stream: int) -> None:
        block.record_stream(self._streams[stream])

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def join_streams(self) -> None:
        """Whatever is issued later, on any stream, runs after all that was issued before."""
        super().join_streams()
        compute, *others = self._streams
        for stream in others:
            compute.wait_stream(stream)
        for stream in others:
            stream.wait_stream(compute)

    def wait_until_idle(self) -> None:
        """An upload reads pinned memory when it runs, which can be long after it was issued."""
        super().wait_until_idle()
        for stream in dict.fromkeys([*self._streams, torch.cuda.current_stream(self.device)]):
            stream.synchronize()

    def close(self) -> None:
        super().close()
        for stream in self._streams:
            stream.synchronize()
        with torch.cuda.device(self.device):
            while self._registered:
                block = self._registered.pop()  # alive until it is unregistered
                torch.cuda.cudart().cudaHostUnregister(block.data_ptr())


def choose_device(name: torch.device | str | int | None) -> torch.device:
    wanted = "cuda" if name is None else f"cuda:{name}" if isinstance(name, int) else name
    try:
        device = torch.device(wanted)
    except RuntimeError as error:
        raise InputError(f"device is {name!r}; give 'cuda', 'cuda:1' or 'cpu'") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"device is {name!r}; a plan runs on 'cuda', or on 'cpu' for a trial")
    if not torch.cuda.is_available():
        raise UnavailableError(
            "PyTorch sees no CUDA device; pass device='cpu' to try the plan without one, at no gain in speed"
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise UnavailableError(f"there is no {device}; PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", index)


def kernel_family(device: torch.device) -> str:
    """Equal for devices on which PyTorch chooses alike. An older GPU may store attention's scores."""
    return "cpu" if device.type == "cpu" else f"cuda {torch.cuda.get_device_capability(device)}"


def open_device(device: torch.device, streams: int, events: int) -> Device:
    return CudaDevice(device, streams, events) if device.type == "cuda" else Device(device)
