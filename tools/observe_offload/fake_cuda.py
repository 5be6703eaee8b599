"""A CUDA device with streams and events, for code that packs weights into blocks of bytes.

`fake_accelerator` labels whole storages, as the libraries move them. This one follows addresses. Every
tensor really lives on the CPU, and races are judged by happens-before with vector clocks, so whatever the
timing. That includes the host's writes to pinned memory, which an upload reads when it runs and not when it
is issued. Activations are not followed: they only remember whether the device or the host computed them.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import traceback
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, TensorBase
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from offsim.recorder.tensors import byte_range, tensors_in, written_arguments

Clock = dict[int, int]  # how many of each stream's operations are known to be done
Access = tuple[int, int, int, bool]  # first address, end, stream, and whether it writes
EVERYWHERE = 0, 1 << 63
POISON = 0xFF  # NaN in every floating-point type
CUDA_ERROR_INVALID_VALUE = 1
CUDA_ERROR_MEMORY_ALLOCATION = 2


def merge(clock: Clock, other: Clock) -> None:
    clock.update({stream: max(time, clock.get(stream, 0)) for stream, time in other.items()})


@dataclass(eq=False)
class Stream:
    gpu: FakeCuda
    number: int
    clock: Clock = field(default_factory=dict)
    retired: dict[Access, int] = field(default_factory=dict)  # to the blocks that its pool got back

    def now(self) -> Clock:
        merge(self.clock, self.gpu.host_clock)
        return self.clock

    def wait_event(self, event: Event) -> None:
        self.gpu.log.append(("stream_wait", self.number))
        merge(self.clock, event.clock)

    def wait_stream(self, other: Stream) -> None:
        self.gpu.log.append(("join", self.number))
        merge(self.clock, other.now())

    def synchronize(self) -> None:
        self.gpu.log.append(("host_wait_stream", self.number))
        merge(self.gpu.host_clock, self.clock)


class Event:
    def __init__(self, gpu: FakeCuda) -> None:
        self.gpu = gpu
        self.clock: Clock = {}

    def record(self, stream: Stream) -> None:
        self.gpu.log.append(("record_event", stream.number))
        self.clock = dict(stream.now())

    def synchronize(self) -> None:
        self.gpu.log.append(("host_wait_event",))
        merge(self.gpu.host_clock, self.clock)


@dataclass(eq=False)
class Block:
    addresses: range
    pool: Stream | None  # None on the host
    is_pinned: bool = False
    accesses: dict[Access, int] = field(default_factory=dict)  # with the time of the latest
    recorded: set[int] = field(default_factory=set)


class FakeCuda:
    def __init__(self) -> None:
        self.log: list[tuple[Any, ...]] = []
        self.hazards: list[str] = []
        self.registered: dict[int, int] = {}  # address and size
        self.can_register = True
        self.pinned_limit = 1 << 63  # in bytes, for registered and allocated memory together
        self.last_error = 0  # which the next launch reports and clears
        self.device_bytes = self.peak_device_bytes = 0
        self.host_clock: Clock = {}
        self.streams = [Stream(self, 0)]
        self.current = self.streams[0]
        self.compute_streams = {0}  # whose pools also give out activations
        self._blocks: dict[int, Block] = {}
        self._found: weakref.WeakKeyDictionary[torch.UntypedStorage, Block | None] = (
            weakref.WeakKeyDictionary()
        )
        self._queued_reads: dict[Access, int] = {}  # of registered memory, by uploads
        self.computed_on_device: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = (
            weakref.WeakKeyDictionary()
        )

    def load(self, *models: nn.Module) -> None:
        """Takes the weights to be on the host, where no kernel can read them."""
        for tensor in (each for model in models for each in (*model.parameters(), *model.buffers())):
            self.follow(tensor, None)

    def take_log(self) -> list[tuple[Any, ...]]:
        log, self.log = self.log, []
        return log

    def follow(self, tensor: Tensor, pool: Stream | None, is_pinned: bool = False) -> None:
        storage = tensor.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()
        if size == 0 or start in self._blocks:
            return
        block = self._blocks[start] = self._found[storage] = Block(
            range(start, start + size), pool, is_pinned
        )
        weakref.finalize(storage, self._free, start).atexit = False
        if pool is None:
            return
        self.log.append(("allocate", size, pool.number))
        self.device_bytes += size
        self.peak_device_bytes = max(self.peak_device_bytes, self.device_bytes)
        block.accesses.update(pool.retired)  # any freed block of the pool may be this one
        if pool.number in self.compute_streams:
            block.accesses[*EVERYWHERE, pool.number, False] = pool.clock.get(pool.number, 0)

    def _free(self, start: int) -> None:
        block = self._blocks.pop(start)
        if block.pool is None:
            if any(address in block.addresses for address in self.registered):
                self.hazards.append("freed while registered")
            return
        self.log.append(("free", len(block.addresses)))
        self.device_bytes -= len(block.addresses)
        for (_, _, stream, _), time in block.accesses.items():
            if stream in block.recorded or time <= block.pool.now().get(stream, 0):
                continue
            if block.pool.number in self.compute_streams:
                self.hazards.append("reuse")  # the next activation can take it
            key = (*EVERYWHERE, stream, False)
            block.pool.retired[key] = max(time, block.pool.retired.get(key, 0))

    def block_of(self, tensor: Tensor) -> Block | None:
        if (storage := TensorBase.untyped_storage(tensor)) not in self._found:
            address = -1 if tensor.is_meta or not storage.nbytes() else storage.data_ptr()
            blocks = list(self._blocks.values())  # the garbage collector may free one meanwhile
            self._found[storage] = next((block for block in blocks if address in block.addresses), None)
        return self._found[storage] if tensor.numel() else None

    def is_on_device(self, tensor: Tensor) -> bool | None:
        """None for one that could be anywhere, such as a test's input."""
        if block := self.block_of(tensor):
            return block.pool is not None
        return self.computed_on_device.get(TensorBase.untyped_storage(tensor))

    def touch(self, tensor: Tensor, block: Block, writes: bool) -> None:
        start, end = addresses_of(tensor)
        clock, number = self.current.now(), self.current.number
        for (first, stop, stream, wrote), time in block.accesses.items():
            if (writes or wrote) and first < end and start < stop and time > clock.get(stream, 0):
                self.hazards.append("reuse" if writes else "unwaited")
        block.accesses[start, end, number, writes] = clock[number]

    def write_on_host(self, tensor: Tensor) -> None:
        start, end = addresses_of(tensor)
        block = self.block_of(tensor)
        reads = self._queued_reads | (block.accesses if block else {})
        for (first, stop, stream, _), time in reads.items():
            if first < end and start < stop and time > self.host_clock.get(stream, 0):
                self.hazards.append("written before its upload ran")

    def fail(self, error: int) -> int:
        self.last_error = error
        return error

    def can_pin(self, size: int) -> bool:
        allocated = sum(len(block.addresses) for block in list(self._blocks.values()) if block.is_pinned)
        return sum(self.registered.values()) + allocated + size <= self.pinned_limit

    def tick(self) -> None:
        self.current.clock[self.current.number] = self.current.clock.get(self.current.number, 0) + 1

    def transfer(self, target: Tensor, source: Tensor, blocking: bool) -> bool:
        """Whether the copy is not a kernel."""
        to, origin = self.block_of(target), self.block_of(source)
        to_device, from_device = self.is_on_device(target), self.is_on_device(source)
        if not to_device and (to or not from_device) and (to or origin):
            if from_device:
                self.log.append(("download", source.nbytes))
                self.tick()
            if origin and origin.pool:
                self.touch(source, origin, writes=False)
            if from_device and blocking:
                merge(self.host_clock, self.current.now())
            self.write_on_host(target)
            return True
        if not to_device or from_device or not (to or origin):
            return False
        first, end = addresses_of(source)
        is_registered = any(start <= first and end <= start + size for start, size in self.registered.items())
        is_pinned = is_registered or bool(origin and origin.is_pinned)
        self.log.append(("upload", source.nbytes, self.current.number, blocking, is_pinned))
        self.tick()
        if to:
            self.touch(target, to, writes=True)
        if is_pinned:  # pageable memory is read before the call returns
            reads = origin.accesses if origin and origin.is_pinned else self._queued_reads
            reads[first, end, self.current.number, False] = self.current.clock[self.current.number]
        if blocking:
            merge(self.host_clock, self.current.clock)
        return True

    def launch(self, operands: list[Tensor], written: list[Tensor]) -> bool | None:
        """Whether it ran on the device. Outside a model's call, the host may compute on its own tensors."""
        places = set(map(self.is_on_device, operands))
        is_host_write = written and places == {False}
        if False in places and True not in places and (is_host_write or not is_in_module_call()):
            for tensor in written:
                self.write_on_host(tensor)
            return False
        if error := self.last_error:
            self.last_error = 0
            raise RuntimeError(f"CUDA error {error}")
        self.tick()
        for tensor in operands:
            block = self.block_of(tensor)
            if self.is_on_device(tensor) is False and (block or tensor.dim()):
                self.hazards.append("absent")
            elif block:
                self.touch(tensor, block, writes=any(tensor is each for each in written))
            if block and self.log[-1:] != [("launch",)]:
                self.log.append(("launch",))
        return True if True in places else None

    def new_stream(self, *_: object) -> Stream:
        self.streams.append(Stream(self, len(self.streams)))
        return self.streams[-1]

    @contextlib.contextmanager
    def on_stream(self, stream: Stream) -> Iterator[None]:
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def _register(self, address: int, size: int, flags: int) -> int:
        def pages(start: int, length: int) -> set[int]:
            return set(range(start // mmap.PAGESIZE, (start + length - 1) // mmap.PAGESIZE + 1))

        overlaps = any(pages(address, size) & pages(*other) for other in self.registered.items())
        if not self.can_register or overlaps or size == 0:
            return self.fail(CUDA_ERROR_INVALID_VALUE)
        if not self.can_pin(size):
            return self.fail(CUDA_ERROR_MEMORY_ALLOCATION)
        self.registered[address] = size
        return 0

    def _unregister(self, address: int) -> int:
        if any(it.clock.get(it.number, 0) > self.host_clock.get(it.number, 0) for it in self.streams[1:]):
            self.hazards.append("unregistered while copies may run")
        del self.registered[address]
        return 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[FakeCuda]:
        def record_stream(tensor: Tensor, stream: Stream) -> None:
            self.log.append(("record_stream", stream.number))
            self._blocks[tensor.data_ptr()].recorded.add(stream.number)

        runtime = mock.Mock(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)
        patches = {
            "Tensor.record_stream": record_stream,
            "cuda.is_available": lambda: True,
            "cuda.device_count": lambda: 1,
            "cuda.current_device": lambda: 0,
            "cuda.device": contextlib.nullcontext,
            "cuda.cudart": lambda: runtime,
            "cuda.Stream": self.new_stream,
            "cuda.Event": lambda: Event(self),
            "cuda.stream": self.on_stream,
            "cuda.current_stream": lambda *_: self.current,
            "cuda.empty_cache": lambda: self.log.append(("empty_cache",)),
        }
        with contextlib.ExitStack() as stack:
            for target, replacement in patches.items():
                stack.enter_context(mock.patch(f"torch.{target}", replacement))
            for context in (torch.no_grad(), Kernels(self), Placement(self)):
                stack.enter_context(context)
            yield self


def addresses_of(tensor: Tensor) -> tuple[int, int]:
    start = TensorBase.data_ptr(tensor)
    return start, start + len(byte_range(tensor))


def is_in_module_call() -> bool:
    return any(frame.f_code is nn.Module._call_impl.__code__ for frame, _ in traceback.walk_stack(None))


def is_cuda(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def has_own_handler(kind: type[Tensor]) -> bool:
    return kind is not Tensor and kind.__torch_function__ is not torch._C._disabled_torch_function_impl


class Placement(TorchFunctionMode):
    """Turns requests for the device into ones for the CPU, and follows blocks of bytes."""

    def __init__(self, gpu: FakeCuda) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(map(has_own_handler, types)) and torch._C._is_torch_function_enabled():
            return NotImplemented  # so that the subclass goes first, with this mode still in force
        kwargs = dict(kwargs or {})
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


class Kernels(TorchDispatchMode):
    def __init__(self, gpu: FakeCuda) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        without_kernel = aten.set_, aten.empty, aten.empty_like, aten._has_compatible_shallow_copy_type
        if func is aten.copy_.default and self.gpu.transfer(args[0], args[1], not any(args[2:])):
            return func(*args, **(kwargs or {}))
        if func.is_view and not func.has_kernel_for_dispatch_key(DispatchKey.ADInplaceOrView):
            # Inference mode hands `flatten` and its like over whole, and here they would make no views.
            with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False):
                return func(*args, **(kwargs or {}))
        if func.is_view or func.overloadpacket in without_kernel:
            return func(*args, **(kwargs or {}))
        operands = tensors_in([args, kwargs])
        written = written_arguments(func, args, kwargs or {})
        on_device = self.gpu.launch(operands, written)
        if func.__name__.startswith("_foreach_"):  # their kernels count their writes, but not under a mode
            torch.autograd.graph.increment_version(written)
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            if on_device is not None and not any(tensor is each for each in operands):
                self.gpu.computed_on_device[TensorBase.untyped_storage(tensor)] = on_device
        return result
