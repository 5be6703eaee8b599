"""The fake's memory: where each block is, who has touched it, and which accesses race."""

from __future__ import annotations

import contextlib
import mmap
import traceback
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch._C import TensorBase

from observe_offload.streams import COMPUTE, Access, Block, Clock, Copy, Stream, Streams, merge
from offsim.recorder.tensors import byte_range

EVERYWHERE = 0, 1 << 63
CUDA_ERROR_INVALID_VALUE = 1
CUDA_ERROR_MEMORY_ALLOCATION = 2


class Device(Streams):
    def __init__(self, shows_devices: bool = False, capacity: int = 24 << 30) -> None:
        """With `shows_devices`, tensors say `cuda:0` and `Tensor.to` moves them, as libraries expect."""
        super().__init__()
        self.shows_devices, self.capacity = shows_devices, capacity
        self.hazards: list[str] = []
        self.registered: dict[int, int] = {}  # address and size
        self.can_register = True
        self.pinned_limit = 1 << 63  # in bytes, for registered and allocated memory together
        self.last_error = 0  # which the next launch reports and clears
        self.device_bytes = self.peak_device_bytes = 0
        self.compute_streams = {COMPUTE}  # whose pools also give out activations
        self.makes_tensors_on_device = False  # torch.set_default_device
        self.computed_on_device: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = (
            weakref.WeakKeyDictionary()
        )
        self._weights = 0
        self._blocks: dict[int, Block] = {}
        self._found: weakref.WeakKeyDictionary[torch.UntypedStorage, Block | None] = (
            weakref.WeakKeyDictionary()
        )
        self._queued_reads: dict[Access, int] = {}  # of registered memory, by uploads

    def load(self, *models: nn.Module, on_device: bool = False) -> None:
        """Takes the weights to be on the host, where no kernel can read them, and numbers them."""
        modules = (module for model in models for module in model.modules())
        for tensor in dict.fromkeys(each for module in modules for _, each in own_tensors(module)):
            self.follow(tensor, self.current if on_device else None, weight=self._weights)
            self._weights += 1

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        previous, self.thread.is_watched = self.thread.is_watched, False
        try:
            yield
        finally:
            self.thread.is_watched = previous

    def flag(self, hazard: str, weight: int | None = None) -> None:
        self.hazards.append(hazard)
        self.watcher.flagged(hazard, weight)

    def follow(
        self, tensor: Tensor, pool: Stream | None, is_pinned: bool = False, weight: int | None = None
    ) -> Block | None:
        """Gives the tensor's storage a block, unless it is empty or has one."""
        storage = tensor.untyped_storage()
        if tensor.is_meta:
            self._found[storage] = Block(range(0), None, weight=weight)
            return self._found[storage]
        start, size = storage.data_ptr(), storage.nbytes()
        if size == 0 or start in self._blocks:
            return None
        if pool is not None and self.device_bytes + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        block = Block(range(start, start + size), pool, is_pinned, weight)
        self._blocks[start] = self._found[storage] = block
        weakref.finalize(storage, self._free, start).atexit = False
        if pool is not None:
            self._allocate(block, pool)
        return block

    def _allocate(self, block: Block, pool: Stream) -> None:
        self.log.append(("allocate", len(block.addresses), pool.number))
        self.device_bytes += len(block.addresses)
        self.peak_device_bytes = max(self.peak_device_bytes, self.device_bytes)
        retired = pool.retired.items()
        pool.retired = {access: time for access, time in retired if not self.has_ended({access.stream: time})}
        block.accesses.update(pool.retired)  # any freed block of the pool may be this one
        if pool.number in self.compute_streams:
            block.accesses[Access(*EVERYWHERE, pool.number, False)] = pool.clock.get(pool.number, 0)
        self.watcher.allocated(block)

    def _free(self, start: int) -> None:
        block = self._blocks.pop(start)
        if block.pool is None:
            if any(address in block.addresses for address in self.registered):
                self.flag("freed while registered")
            return
        self.log.append(("free", len(block.addresses)))
        self.device_bytes -= len(block.addresses)
        self.watcher.freed(block)
        for access, time in block.accesses.items():
            is_ordered = access.stream in block.recorded or time <= block.pool.now().get(access.stream, 0)
            if is_ordered or access[:2] == EVERYWHERE:
                continue
            if block.pool.number in self.compute_streams:
                self.flag("reuse", access.weight)  # the next activation can take it
            key = Access(*EVERYWHERE, access.stream, False, access.weight)
            block.pool.retired[key] = max(time, block.pool.retired.pop(key, 0))

    def block_of(self, tensor: Tensor) -> Block | None:
        if (storage := TensorBase.untyped_storage(tensor)) not in self._found:
            address = -1 if tensor.is_meta or not storage.nbytes() else storage.data_ptr()
            blocks = list(self._blocks.values())  # the garbage collector may free one meanwhile
            self._found[storage] = next((block for block in blocks if address in block.addresses), None)
        return self._found[storage] if tensor.numel() else None

    def is_on_device(self, tensor: Tensor) -> bool | None:
        """A test's input could be anywhere: None, or the device where devices are shown."""
        if block := self.block_of(tensor):
            return block.pool is not None
        return self.computed_on_device.get(TensorBase.untyped_storage(tensor), self.shows_devices or None)

    def is_pinned(self, tensor: Tensor) -> bool:
        first, end = addresses_of(tensor)
        block = self.block_of(tensor)
        is_registered = any(start <= first and end <= start + size for start, size in self.registered.items())
        return is_registered or bool(block and block.is_pinned)

    def touch(self, tensor: Tensor, block: Block, writes: bool) -> None:
        start, end = addresses_of(tensor)
        clock, number = self.current.now(), self.current.number
        for access, time in list(block.accesses.items()):
            conflicts = (writes or access.writes) and access.first < end and start < access.end
            if conflicts and time > clock.get(access.stream, 0):
                self.flag("reuse" if writes else "unwaited", access.weight)
                if block.pool:
                    block.pool.retired.pop(access, None)  # it has been taken now
        block.accesses[Access(start, end, number, writes, block.weight)] = clock[number]

    def write_on_host(self, tensor: Tensor, after: Clock | None = None) -> None:
        """`after` is what has ended by then, for a write that is not the host's own."""
        start, end = addresses_of(tensor)
        block = self.block_of(tensor)
        for access, time in (self._queued_reads | (block.accesses if block else {})).items():
            is_pending = time > (after or self.host_clock).get(access.stream, 0)
            if access.first < end and start < access.end and is_pending:
                self.flag("written before its upload ran", access.weight)

    def fail(self, error: int) -> int:
        self.last_error = error
        return error

    def can_pin(self, size: int) -> bool:
        allocated = sum(len(block.addresses) for block in list(self._blocks.values()) if block.is_pinned)
        return sum(self.registered.values()) + allocated + size <= self.pinned_limit

    def transfer(self, target: Tensor, source: Tensor, blocking: bool) -> bool:
        """Whether the copy is not a kernel."""
        to, origin = self.block_of(target), self.block_of(source)
        to_device, from_device = self.is_on_device(target), self.is_on_device(source)
        if to and origin and origin.weight is not None:
            to.weight, to.is_filled = origin.weight, origin.is_filled
        if not (to or origin) or (from_device and (to_device or not to)):
            return False
        if to_device:
            self._upload(target, source, blocking)
        elif from_device:
            self._download(target, source, blocking)
        else:
            self.write_on_host(target)
        return True

    def _upload(self, target: Tensor, source: Tensor, blocking: bool) -> None:
        to, origin, stream = self.block_of(target), self.block_of(source), self.current
        is_pinned = self.is_pinned(source)
        self.log.append(("upload", source.nbytes, stream.number, blocking, is_pinned))
        stream.tick()
        if to:
            self.touch(target, to, writes=True)
        weight = origin.weight if origin else None
        if is_pinned:  # pageable memory is read before the call returns
            reads = origin.accesses if origin and origin.is_pinned else self._queued_reads
            reads[Access(*addresses_of(source), stream.number, False, weight)] = stream.clock[stream.number]
        self.watcher.copied(Copy(True, source.nbytes, stream, blocking, is_pinned, weight))
        if blocking:
            merge(self.host_clock, stream.clock)

    def _download(self, target: Tensor, source: Tensor, blocking: bool) -> None:
        origin, stream = self.block_of(source), self.current
        self.log.append(("download", source.nbytes))
        stream.tick()
        if origin:
            self.touch(source, origin, writes=False)
        weight = origin.weight if origin else None
        self.watcher.copied(Copy(False, source.nbytes, stream, blocking, self.is_pinned(target), weight))
        if blocking:
            merge(self.host_clock, stream.clock)
        self.write_on_host(target, after=stream.clock)

    def launch(self, operands: list[Tensor], written: list[Tensor]) -> bool | None:
        """Whether it ran on the device. Where a test's inputs could be anywhere, a model's call must."""
        places = set(map(self.is_on_device, operands))
        may_run_on_host = self.shows_devices or (written and places == {False})
        if False in places and True not in places and (may_run_on_host or not is_in_module_call()):
            for on_host in filter(None, map(self.block_of, operands)):
                self.watcher.read(on_host)
            for tensor in written:
                self.write_on_host(tensor)
            return False
        if error := self.last_error:
            self.last_error = 0
            raise RuntimeError(f"CUDA error {error}")
        self.current.tick()
        for tensor in operands:
            if block := self.block_of(tensor):
                self.watcher.read(block)
            if self.is_on_device(tensor) is False and (block or tensor.dim()):
                if not (self.shows_devices and tensor.dim() == 0):
                    self.flag("absent", block.weight if block else None)
            elif block:
                self.touch(tensor, block, writes=any(tensor is each for each in written))
            if block and self.log[-1:] != [("launch",)]:
                self.log.append(("launch",))
        return True if True in places else None

    def record_stream(self, tensor: Tensor, stream: Stream) -> None:
        self.log.append(("record_stream", stream.number))
        if block := self.block_of(tensor):
            block.recorded.add(stream.number)
            self.watcher.recorded_stream(block, stream)

    def empty_cache(self) -> None:
        self.log.append(("empty_cache",))
        self.watcher.emptied_cache()

    def register(self, address: int, size: int, flags: int) -> int:
        def pages(start: int, length: int) -> set[int]:
            return set(range(start // mmap.PAGESIZE, (start + length - 1) // mmap.PAGESIZE + 1))

        overlaps = any(pages(address, size) & pages(*other) for other in self.registered.items())
        if not self.can_register or overlaps or size == 0:
            return self.fail(CUDA_ERROR_INVALID_VALUE)
        if not self.can_pin(size):
            return self.fail(CUDA_ERROR_MEMORY_ALLOCATION)
        self.registered[address] = size
        return 0

    def unregister(self, address: int) -> int:
        if not self.has_ended({it.number: it.clock.get(it.number, 0) for it in self.streams[1:]}):
            self.flag("unregistered while copies may run")
        end = address + self.registered.pop(address)
        for access in list(self._queued_reads):  # another thread may get the same addresses
            if address <= access.first < end:
                del self._queued_reads[access]
        return 0


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def addresses_of(tensor: Tensor) -> tuple[int, int]:
    start = TensorBase.data_ptr(tensor)
    return start, start + len(byte_range(tensor))


def is_in_module_call() -> bool:
    return any(frame.f_code is nn.Module._call_impl.__code__ for frame, _ in traceback.walk_stack(None))
