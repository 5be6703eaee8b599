"""CUDA's streams and events as vector clocks, so that order is known whatever the timing."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Clock = dict[int, int]  # how many of each stream's operations are known to be done
COMPUTE = 0


def merge(clock: Clock, other: Clock) -> None:
    clock.update({stream: max(time, clock.get(stream, 0)) for stream, time in other.items()})


class Access(NamedTuple):
    first: int
    end: int
    stream: int
    writes: bool
    weight: int | None = None


@dataclass(eq=False)
class Block:
    """One allocation."""

    addresses: range  # empty on the meta device
    pool: Stream | None  # None on the host
    is_pinned: bool = False
    weight: int | None = None  # the number of the last weight that was copied in; None in an activation
    is_filled: bool = True  # false in a placeholder, and in every copy made from one
    accesses: dict[Access, int] = field(default_factory=dict)  # with the time of the latest
    recorded: set[int] = field(default_factory=set)


class Copy(NamedTuple):
    is_upload: bool
    size: int
    stream: Stream
    is_blocking: bool
    is_pinned: bool
    weight: int | None


class Watcher:
    """Is told what happens on the device."""

    def allocated(self, block: Block) -> None: ...
    def freed(self, block: Block) -> None: ...
    def pinned(self, block: Block) -> None: ...
    def copied(self, copy: Copy) -> None: ...
    def read(self, block: Block) -> None: ...
    def multiplied(self, stream: Stream) -> None:
        """A matrix product, a convolution or an embedding has read a weight."""

    def waited(self, stream: Stream | None) -> None:
        """The host has waited for a stream, or else for an event or the whole device."""

    def recorded_stream(self, block: Block, stream: Stream) -> None: ...
    def emptied_cache(self) -> None: ...
    def flagged(self, hazard: str, weight: int | None) -> None: ...


@dataclass(eq=False)
class Stream:
    gpu: Streams
    number: int
    clock: Clock = field(default_factory=dict)
    retired: dict[Access, int] = field(default_factory=dict)  # to the blocks that its pool got back

    def now(self) -> Clock:
        merge(self.clock, self.gpu.host_clock)
        return self.clock

    def tick(self) -> None:
        self.now()[self.number] = self.clock.get(self.number, 0) + 1

    def wait_event(self, event: Event) -> None:
        self.gpu.log.append(("stream_wait", self.number))
        merge(self.clock, event.clock)

    def wait_stream(self, other: Stream) -> None:
        self.gpu.log.append(("join", self.number))
        merge(self.clock, other.now())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self.gpu)
        event.record(self)
        return event

    def query(self) -> bool:
        return self.gpu.has_ended(self.clock)

    def synchronize(self) -> None:
        self.gpu.log.append(("host_wait_stream", self.number))
        merge(self.gpu.host_clock, self.clock)
        self.gpu.watcher.waited(self)


class Event:
    def __init__(self, gpu: Streams) -> None:
        self.gpu = gpu
        self.clock: Clock = {}

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or self.gpu.current
        self.gpu.log.append(("record_event", stream.number))
        self.clock = dict(stream.now())

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self.gpu.current).wait_event(self)

    def query(self) -> bool:
        return self.gpu.has_ended(self.clock)

    def synchronize(self) -> None:
        self.gpu.log.append(("host_wait_event",))
        merge(self.gpu.host_clock, self.clock)
        self.gpu.watcher.waited(None)


class HostThread(threading.local):
    """What each of the host's threads has for itself."""

    def __init__(self, default_stream: Stream) -> None:
        self.clock: Clock = {}
        self.stream = default_stream
        self.is_watched = True


class Streams:
    """A device that is as slow as it may be: nothing has ended until the host has waited for it."""

    def __init__(self) -> None:
        self.log: list[tuple[Any, ...]] = []
        self.watcher = Watcher()
        self.streams = [Stream(self, COMPUTE)]
        self.thread = HostThread(self.streams[COMPUTE])

    @property
    def host_clock(self) -> Clock:
        return self.thread.clock

    @property
    def current(self) -> Stream:
        return self.thread.stream

    def take_log(self) -> list[tuple[Any, ...]]:
        log, self.log = self.log, []
        return log

    def new_stream(self) -> Stream:
        self.streams.append(Stream(self, len(self.streams)))
        return self.streams[-1]

    @contextlib.contextmanager
    def on_stream(self, stream: Stream | None) -> Iterator[None]:
        previous, self.thread.stream = self.current, stream or self.current
        try:
            yield
        finally:
            self.thread.stream = previous

    def has_ended(self, clock: Clock) -> bool:
        return all(time <= self.host_clock.get(stream, 0) for stream, time in clock.items())

    def synchronize(self) -> None:
        self.log.append(("host_wait_device",))
        for stream in self.streams:
            merge(self.host_clock, stream.clock)
        self.watcher.waited(None)
