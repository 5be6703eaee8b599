"""Turns what `offsim lower` prints into the actions of each module marker."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from offsim.errors import InputError
from offsim.files import Json

# The name of a method of Interpreter, then its arguments.
Action = tuple[Any, ...]
# A module's id, and whether it is being left. A pass begins and ends with a marker of no module.
Marker = tuple[int, bool]
BEGIN, END = (-1, False), (-1, True)


@dataclass(frozen=True)
class State:
    """What is on the device between two passes."""

    allocated: tuple[tuple[int, int], ...] = ()  # buffers with their streams, a view after what it lies in
    filled: frozenset[int] = frozenset()
    bound: frozenset[tuple[int, int]] = frozenset()  # tensors with the buffers that they point at
    staged: tuple[int, ...] = ()  # buffers that the reader has been given, and that are yet to be uploaded


@dataclass(eq=False)
class Routine:
    """One pass, from one state."""

    entry: str  # where a method is called in several ways, a # and their number follow its name
    before: State
    after: State
    steps: list[tuple[Marker, list[Action]]]

    @cached_property
    def calls(self) -> int:
        """Equal for passes that call the same modules in the same order."""
        return hash((self.entry, *(marker for marker, _ in self.steps)))

    def is_idle(self) -> bool:
        return not any(actions for _, actions in self.steps)


@dataclass(eq=False)
class Stage:
    component: int
    passes: list[Routine] = field(default_factory=list)


class Program:
    def __init__(self, lowered: Json) -> None:
        if (
            "cpu_stream" in lowered
            or "slices" in lowered
            or any("contents" in row for row in lowered["buffers"])
        ):
            raise InputError(
                "this schedule computes on the CPU, or holds parts of tensors or a cache of its own, "
                "which hooks cannot do; apply a plan instead"
            )
        self.buffers: list[Json] = lowered["buffers"]
        self.homes = self._find_homes(lowered)
        rings = (
            row["inside"] for row in self.buffers if row["place"] != "device" and row["inside"] is not None
        )
        self.ring_bytes: int = next((self.buffers[ring]["bytes"] for ring in rings), 0)  # of the reader
        self._reader: int | None = lowered.get("reader_stream")
        records = (op for body in lowered["bodies"] for op in body if op[0] == "record_event")
        self._read_events = {event for _, event, stream in records if stream == self._reader}
        self.residents: dict[int, int] = {}  # tensors, with the buffers that hold them for good
        self.start = self._routine("", lowered["setup"], State()).after
        # Blocks that the set-up leaves in PyTorch's cache, for the activations.
        freed = [op[1] for op in lowered["setup"] if op[0] == "free" and self._is_device(op[1])]
        self.reserves = [buffer for buffer in freed if not self.buffers[buffer]["tensors"]]
        touched = {op[1] for body in lowered["bodies"] for op in body if op[0] == "free"}
        touched |= {op[2] for body in lowered["bodies"] for op in body if op[0] == "copy"}
        self.resident_buffers = self.start.filled - touched
        self.residents = {
            tensor: buffer for buffer in self.resident_buffers for tensor in self.buffers[buffer]["tensors"]
        }
        launches = (op for body in lowered["bodies"] for op in body if op[0] == "launch")
        self.read = {tensor for op in launches for tensor, _ in op[1:]}
        known: dict[tuple[int, str, State], Routine] = {}
        state = self.start
        self.stages = [Stage(stage["component"]) for stage in lowered["stages"]]
        for stage, row in zip(self.stages, lowered["stages"], strict=True):
            for repeat in row["passes"]:
                for _ in range(repeat["times"]):
                    key = repeat["body"], repeat["entry"], state
                    if key not in known:
                        known[key] = self._routine(repeat["entry"], lowered["bodies"][repeat["body"]], state)
                    stage.passes.append(known[key])
                    state = known[key].after
        self.routines = list(known.values())

    def streamed_groups(self) -> list[tuple[int, ...]]:
        """The tensors of each upload that can happen again, the largest group first."""
        buffers = set(self.start.filled - self.resident_buffers)
        for routine in self.routines:
            buffers.update(each[1] for _, actions in routine.steps for each in actions if each[0] == "upload")
        groups = dict.fromkeys(tuple(self.buffers[buffer]["tensors"]) for buffer in sorted(buffers))
        return sorted(groups, key=len, reverse=True)

    def _find_homes(self, lowered: Json) -> dict[int, str]:
        """Where the set-up packs a tensor: "pinned" or "pageable". Others stay as they were loaded."""
        alive: set[int] = set()
        for name, *arguments in lowered["setup"]:
            if name == "allocate":
                alive.add(arguments[0])
            elif name == "free":
                alive.discard(arguments[0])
        homes: dict[int, str] = {}
        for place in "pageable", "pinned", "pinned_packed":
            for buffer in (self.buffers[each] for each in alive):
                if buffer["place"] == place:
                    homes |= dict.fromkeys(buffer["tensors"], place.removesuffix("_packed"))
        return homes

    def _steps(self, body: list[Action]) -> Iterator[tuple[Marker, list[Action], list[Any]]]:
        """Each marker, its operations, and the reads up to the next. A launch parts two markers' work."""
        marker, launched = BEGIN, False
        own: list[Action] = []
        reads: list[Any] = []
        coming: list[Action] = []
        for op in body:
            if op[0] in ("enter", "exit"):
                yield marker, own, reads
                marker, own, reads, coming, launched = (op[1], op[0] == "exit"), coming, [], [], False
            elif op[0] == "launch":
                reads += op[1:]
                launched = True
            elif action := self._action(op):
                (coming if launched else own).append(action)
        yield marker, own, reads
        yield END, coming, []

    def _action(self, op: Action) -> Action | None:
        """Weights keep their place on the host, so nothing is copied back or moved there."""
        name = op[0]
        if name == "allocate" and op[2] == self._reader:
            return "read", op[1]
        if self._is_readers_own(op):
            return None
        if name == "host_copy" or (
            name in ("allocate", "free", "record_stream") and not self._is_device(op[1])
        ):
            return None
        if name != "copy":
            return tuple(op)
        _, source, target, stream, blocking = op
        if not self._is_device(target):
            return ("host_wait_stream", stream) if blocking else None  # what follows may rely on the wait
        if self.buffers[source]["inside"] is not None:
            return "upload", target, stream, blocking, False, source
        is_pinned = all(self.homes.get(tensor) == "pinned" for tensor in self.buffers[target]["tensors"])
        return "upload", target, stream, blocking, self.buffers[source]["place"] == "pinned" and not is_pinned

    def _is_readers_own(self, op: Action) -> bool:
        """Reader orders its reads and their uploads in the same way, but also after a departure."""
        match op:
            case "stream_wait", stream, event:
                return stream == self._reader or event in self._read_events
            case ("record_event", event, _) | ("host_wait_event", event):
                return event in self._read_events
        return bool(op[0] == "read")

    def _is_device(self, buffer: int) -> bool:
        return bool(self.buffers[buffer]["place"] == "device")

    def _routine(self, entry: str, body: list[Action], before: State) -> Routine:
        allocated, filled, bound = dict(before.allocated), set(before.filled), dict(before.bound)
        steps: list[tuple[Marker, list[Action]]] = []
        last_reads: dict[int, int] = {}  # the step after which a tensor was last read
        last_busy = 0
        staged = dict.fromkeys(before.staged)
        for index, (marker, own, reads) in enumerate(self._steps(body)):
            steps.append((marker, own))
            last_busy = index if own else last_busy
            for name, buffer, *rest in [
                action for action in own if action[0] in ("allocate", "read", "upload", "free")
            ]:
                if name == "allocate":
                    allocated[buffer] = rest[0]
                elif name == "read":
                    staged[buffer] = None
                elif name == "upload":
                    filled.add(buffer)
                    for source in rest[3:]:
                        del staged[source]
                else:
                    del allocated[buffer]
                    filled.discard(buffer)
                    for tensor in (
                        each for each in self.buffers[buffer]["tensors"] if bound.get(each) == buffer
                    ):
                        del bound[tensor]
                        # Before any event that tells the copy stream that the readers are done.
                        later = steps[last_reads.get(tensor, -1) + 1 :]
                        next(actions for _, actions in later if actions).insert(0, ("unbind", tensor))
            for tensor, buffer in reads:
                if buffer not in filled:
                    raise InputError("the plan reads a weight that is not on the device; run `offsim check`")
                if bound.get(tensor) != buffer and tensor not in self.residents:
                    bound[tensor] = buffer
                    # Where there is a hook anyway. The wait for the upload is there or earlier.
                    steps[max(last_busy, min(last_reads.get(tensor, -1) + 1, index))][1].append(
                        ("bind", tensor, buffer)
                    )
                last_reads[tensor] = index
        after = State(tuple(allocated.items()), frozenset(filled), frozenset(bound.items()), tuple(staged))
        return Routine(entry, before, before if after == before else after, steps)


def without_wasted_uploads(actions: list[Action]) -> list[Action]:
    """For markers that the model has skipped: nothing reads a buffer that is also freed among them."""
    freed: set[int] = set()
    unused: set[int] = set()  # of the reader's buffers
    kept = []
    for action in reversed(actions):
        if action[0] == "free":
            freed.add(action[1])
        if action[0] == "upload" and action[1] in freed:
            unused.update(action[5:])
        elif action[0] == "read" and action[1] in unused:
            unused.remove(action[1])
        else:
            kept.append(action)
    return kept[::-1]
