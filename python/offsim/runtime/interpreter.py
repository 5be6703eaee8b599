"""Carries out a Program's operations on real memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from offsim.errors import InputError
from offsim.runtime.device import COMPUTE, Device, empty_bytes
from offsim.runtime.program import Action, Program, State
from offsim.runtime.reader import Reader
from offsim.runtime.slots import Slot
from offsim.runtime.weights import Weight

ALIGNMENT_BYTES = 512  # that of PyTorch's own device blocks

Group = tuple[int, ...]


def lay_out(sizes: dict[int, int]) -> dict[int, int]:
    """Offsets back to back, the roundest sizes first, so that each starts as aligned as its size."""

    def roundness(key: int) -> int:
        size = sizes[key] | ALIGNMENT_BYTES
        return size & -size

    offsets, end = {}, 0
    for key in sorted(sizes, key=roundness, reverse=True):
        offsets[key] = end
        end += sizes[key]
    return offsets


class Copies(Protocol):
    """Device memory that holds weights outside the Program."""

    def blocks(self) -> list[Tensor]: ...
    def reload(self, weight: Weight) -> None: ...
    def clear(self) -> None: ...


class Interpreter:
    def __init__(
        self, program: Program, weights: list[Weight], device: Device, warn: Callable[[str, str], None]
    ) -> None:
        self._program = program
        self._weights = weights
        self._device = device
        self.warn = warn
        self._groups: list[Group] = [tuple(buffer["tensors"]) for buffer in program.buffers]
        self._offsets = {
            group: lay_out({it: weights[it].planned_bytes for it in group}) for group in set(self._groups)
        }
        # An arena is rounded up for CUDA's allocator. A limit on the CPU has no margin for that.
        self._used: dict[int, int] = {}
        for row in program.buffers if device.device.type == "cpu" else ():
            if (owner := row["inside"]) is not None:
                self._used[owner] = max(self._used.get(owner, 0), row["offset"] + row["bytes"])
        self._packs: dict[Group, Tensor] = {}
        self._blocks: dict[int, Tensor] = {}  # of the allocated buffers
        self._filled: set[int] = set()
        self.bound: dict[Weight, None] = {}  # on the device, and not fixed
        self.kept: list[Weight] = []  # fixed beyond the plan
        self._compared: list[Weight] = []  # see `comparing`
        self.unobserved: Callable[[], AbstractContextManager[None]] = nullcontext  # by a recording
        self.pool: Copies | None = None
        self.is_in_step = True  # the device is as the actions so far would leave it
        self._buffers_of: dict[Weight, list[int]] = {weight: [] for weight in weights}
        for buffer, group in enumerate(self._groups):
            for tensor in group if buffer not in program.resident_buffers else ():
                self._buffers_of[weights[tensor]].append(buffer)
        # For each allocation, the views into it and their slots, so that a steady pass makes none.
        self._views: dict[int, dict[int, Tensor]] = {}
        self._slots: dict[int, dict[tuple[int, int], Slot]] = {}
        self._reader: Reader | None = None
        own = self.allocate, self.free, self.read, self.upload, self.bind, self.unbind, self.record_stream
        waits = device.stream_wait, device.host_wait_event, device.host_wait_stream
        methods: list[Callable[..., None]] = [*own, *waits, device.record_event, device.empty_cache]
        self._methods = {method.__name__: method for method in methods}

    def run(self, actions: Iterable[Action]) -> None:
        for name, *arguments in actions:
            self._methods[name](*arguments)

    def set_up(self) -> None:
        """Each weight's old memory goes as soon as it has a new place, so RAM never holds the model twice."""
        program = self._program
        groups = program.streamed_groups()
        streamed = {tensor for group in groups for tensor in group}
        for buffer, stream in program.start.allocated:
            self.allocate(buffer, stream)
            if buffer in program.resident_buffers:
                self.upload(buffer, stream, blocking=True, staged=False)
                for tensor in self._groups[buffer]:
                    self._make_resident(self._weights[tensor], self._slot(tensor, buffer))
                    if tensor not in streamed and self._weights[tensor].is_fixed:
                        self._weights[tensor].forget_home()
        packed: set[int] = set()
        for group in groups:
            if packed.isdisjoint(group) and all(tensor in program.homes for tensor in group):
                self._pack(group)
                packed.update(group)
        if program.ring_bytes:
            self._device.worker = self._reader = reader = Reader(self._device, program.ring_bytes)
            for name in "record_event", "stream_wait", "host_wait_event", "host_wait_stream":
                self._methods[name] = getattr(reader, name)
        self.reach(program.start)
        for buffer in program.reserves:
            self.allocate(buffer, COMPUTE)
            self.free(buffer)

    def reach(self, state: State, reload: bool = False) -> None:
        """Gets to `state` from any other, with no wait for the device. `reload` trusts no earlier upload."""
        self.release_all()
        if self._reader and self._reader.restart():
            reload = True
        self._device.join_streams()
        wanted, bound = dict(state.allocated), dict(state.bound)
        unwanted = [buffer for buffer in reversed(self._blocks) if buffer not in wanted]
        frees_arena = any(not self._groups[buffer] for buffer in unwanted)
        for buffer in unwanted:
            self.free(buffer)
        if frees_arena:
            self._device.empty_cache()
        self._filled &= self._program.resident_buffers if reload else state.filled
        for buffer, stream in wanted.items():
            if buffer not in self._blocks:
                self.allocate(buffer, stream)
        self._device.join_streams()  # a block from another stream's pool may have had work queued there
        for buffer in sorted(state.filled - self._filled):
            self.upload(buffer, COMPUTE, blocking=False, staged=False)
        for tensor, buffer in bound.items():
            self.bind(tensor, buffer)
        self._device.join_streams()
        for buffer in state.staged:
            self.read(buffer)
        self.is_in_step = True

    def forget_uploads(self, weight: Weight) -> None:
        """Its home has changed. Call it between passes."""
        self._filled.difference_update(self._buffers_of[weight])
        self.is_in_step = False
        if self.pool:
            self.pool.reload(weight)

    def follow_current_stream(self) -> None:
        if self._device.follow_current_stream():
            for block in self.pool.blocks() if self.pool else ():
                self._device.record_stream(block, COMPUTE)
            for buffer, block in self._blocks.items():
                if self._owner(buffer) == buffer:
                    self._device.record_stream(block, COMPUTE)

    def allocate(self, buffer: int, stream: int) -> None:
        row, owner = self._program.buffers[buffer], self._owner(buffer)
        if owner == buffer:
            self._views[buffer], self._slots[buffer] = {}, {}
            self._blocks[buffer] = self._device.allocate(self._used.get(buffer) or row["bytes"], stream)
            return
        views = self._views[owner]
        if buffer not in views:
            if any(
                row["offset"] % self._weights[each].layout.dtype.itemsize for each in self._groups[buffer]
            ):
                raise InputError(
                    "the plan's policy puts a weight at an odd address; plan without that policy"
                )
            views[buffer] = self._blocks[owner][row["offset"] : row["offset"] + row["bytes"]]
        self._blocks[buffer] = views[buffer]

    def free(self, buffer: int) -> None:
        self._filled.discard(buffer)
        self._views.pop(buffer, None)
        self._slots.pop(buffer, None)
        del self._blocks[buffer]

    def record_stream(self, buffer: int, stream: int) -> None:
        self._device.record_stream(self._blocks[self._owner(buffer)], stream)

    def read(self, buffer: int) -> None:
        assert self._reader is not None
        group = self._groups[buffer]
        parts = [(0, self._packs[group])] if group in self._packs else self._parts(group)
        self._reader.read(buffer, self._program.buffers[buffer]["bytes"], parts)

    def upload(self, buffer: int, stream: int, blocking: bool, staged: bool, read: int | None = None) -> None:
        """From the reader's buffer `read`, or else from the weights' homes."""
        group, target = self._groups[buffer], self._blocks[buffer]
        if self._reader and read is not None:
            self._reader.upload_staged(target, read, stream)
            self._filled.add(buffer)
            return
        source = self._packs.get(group)
        if staged:
            self._gather(group, source := self._device.staging_block(len(target)))
        elif source is None and len(group) == 1:
            source = self._planned_bytes(group[0])
        if source is None:  # CUDA has read pageable memory by the time that the call returns
            self._gather(group, source := empty_bytes(len(target)))
        if len(source) < len(target):
            target = target[: len(source)]
        if self._reader and stream != COMPUTE:
            self._reader.upload(target, source, stream)
            if blocking:
                self._reader.host_wait_stream(stream)
        else:
            self._device.copy(target, source, stream, blocking)
        self._filled.add(buffer)

    def bind(self, tensor: int, buffer: int) -> None:
        weight = self._weights[tensor]
        if weight.slot is not None:
            self.unbind(tensor)
        if weight.is_away() and not weight.is_off_plan:
            self.lend(weight, self._slot(tensor, buffer))
        elif weight in self.bound:
            self.is_in_step = False

    def unbind(self, tensor: int) -> None:
        """One that is borrowed stays until it is given back."""
        weight = self._weights[tensor]
        if weight.slot is not None and not weight.slot.is_private:
            self.release(weight)

    def borrow(self, weight: Weight) -> None:
        """Uploads a weight outside the plan, on the compute stream and into memory of its own."""
        assert weight.home is not None
        with self.unobserved():
            slot = self.private_slot(weight)
            self._device.copy(slot.bytes(), weight.home.bytes(), COMPUTE, blocking=weight.is_off_plan)
        self._device.on_demand_bytes += weight.layout.nbytes
        self.lend(weight, slot)

    def lend(self, weight: Weight, slot: Slot) -> None:
        """Points a weight at a copy of it, until it is released."""
        weight.bind(slot)
        self.bound[weight] = None
        if weight in self._compared:
            self.take_snapshot(weight)

    def private_slot(self, weight: Weight) -> Slot:
        return Slot(weight.layout, self._device.allocate(weight.layout.nbytes, COMPUTE), is_private=True)

    def take_snapshot(self, weight: Weight) -> None:
        """Of one that is bound, and may now be written without a sign."""
        if weight.snapshot is None and weight.slot:
            with self.unobserved():
                weight.snapshot = self.private_slot(weight).bytes().copy_(weight.slot.bytes())

    @contextmanager
    def comparing(self, weights: list[Weight]) -> Iterator[None]:
        """For code that may write to them without a sign. The host waits for the device at its end."""
        count = len(self._compared)
        self._compared += weights
        try:
            for weight in filter(self.bound.__contains__, weights):
                self.take_snapshot(weight)
            yield
        finally:
            del self._compared[count:]
        for weight in weights:
            is_done = not weight.address_uses and weight not in self._compared
            if is_done and weight in self.bound and self._was_written(weight):
                torch.autograd.graph.increment_version(weight.tensor)

    def release(self, weight: Weight) -> None:
        """Sends a weight home, unless that would lose a write or part it from a view."""
        slot, home = weight.slot, weight.home
        if slot is None or home is None or weight.is_fixed:
            return
        is_written = self._was_written(weight)
        if is_written and weight.is_exposed():  # what has its home cannot follow it to the device
            self._device.wait_until_idle()
            home.bytes().copy_(slot.bytes())
            is_written = False
        uses, weight.address_uses = weight.address_uses, []
        if any(use.may_be_kept() for use in uses):
            self.keep_on_device(weight, "has its address kept by the model")
            if not slot.is_private:
                raise InputError(
                    f"the model has begun to keep the address of {weight.name}, which the plan had to move; "
                    "make it take the address again, and call it once more"
                )
        elif is_written:
            self.keep_on_device(weight, "is written to")
        elif slot.has_views():
            self.keep_on_device(weight, "has a view that outlives its place on the device")
        else:
            weight.forgets_address |= bool(uses)
            weight.send_home()
            del self.bound[weight]

    def take_back(self, weight: Weight) -> None:
        """Releases a weight where the plan does not."""
        if weight in self.bound:
            self.is_in_step = False
            self.release(weight)

    def keep_on_device(self, weight: Weight, reason: str) -> None:
        if weight.is_away():
            self.borrow(weight)
        assert weight.slot is not None
        if weight.home and weight.is_exposed() and self._device.holds(weight.home.tensor):
            own = weight.home  # on the CPU it can stay with the array that shares it
        else:
            own = weight.slot if weight.slot.is_private else self.private_slot(weight)
        if own is not weight.slot:
            weight.slot.move_to(own)
        weight.fix(own)
        del self.bound[weight]
        self.kept.append(weight)
        self.warn(
            reason, f"{weight.name} {reason}; such weights stay on the device, beyond the plan's memory"
        )

    def release_all(self) -> None:
        for weight in list(self.bound):
            self.release(weight)

    def blocks(self) -> list[Tensor]:
        return list(self._blocks.values()) + (self.pool.blocks() if self.pool else [])

    def clear(self) -> None:
        if self.pool:
            self.pool.clear()
        for table in self._packs, self._blocks, self._views, self._slots, self._methods, self.bound:
            table.clear()
        self._reader = None

    def _was_written(self, weight: Weight) -> bool:
        if weight.snapshot is None:
            return weight.was_written()
        with self.unobserved():
            return weight.was_written()

    def _make_resident(self, weight: Weight, slot: Slot) -> None:
        """What has its home cannot follow it to the device."""
        if not weight.is_exposed():
            weight.fix(slot)
        elif weight.home and self._device.holds(weight.home.tensor):
            weight.fix(weight.home)

    def _owner(self, buffer: int) -> int:
        inside: int | None = self._program.buffers[buffer]["inside"]
        return buffer if inside is None else inside

    def _slot(self, tensor: int, buffer: int) -> Slot:
        slots, layout = self._slots[self._owner(buffer)], self._weights[tensor].layout
        slot = slots.get((tensor, buffer))
        if slot is None or slot.layout is not layout:
            offset = self._offsets[self._groups[buffer]][tensor]
            slot = slots[tensor, buffer] = Slot(layout, self._blocks[buffer], offset)
        return slot

    def _planned_bytes(self, tensor: int) -> Tensor | None:
        """None if nothing will read its place in a buffer."""
        weight = self._weights[tensor]
        return weight.home.bytes() if weight.home and weight.fits() else None

    def _parts(self, group: Group) -> list[tuple[int, Tensor]]:
        parts = ((offset, self._planned_bytes(tensor)) for tensor, offset in self._offsets[group].items())
        return [(offset, source) for offset, source in parts if source is not None]

    def _gather(self, group: Group, block: Tensor) -> None:
        for offset, source in self._parts(group):
            block[offset : offset + len(source)].copy_(source)

    def _pack(self, group: Group) -> None:
        size = sum(self._weights[tensor].planned_bytes for tensor in group)
        if self._program.homes[group[0]] == "pinned":
            block = self._device.pin(size, partial(self._gather, group))
        else:
            self._gather(group, block := empty_bytes(size))
        self._packs[group] = block
        for tensor, offset in self._offsets[group].items():
            weight = self._weights[tensor]
            weight.packed = Slot(weight.layout, block, offset)
            if not weight.is_exposed():
                weight.move_home(weight.packed)
