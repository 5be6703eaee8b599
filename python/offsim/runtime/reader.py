"""The thread that stages weights in a ring of pinned memory while kernels run."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from offsim.errors import UnavailableError
from offsim.runtime.device import COMPUTE, Device


@dataclass
class Mark:
    """A point in a stream. It has its event once the read of that number has ended."""

    read: int = 0
    event: torch.cuda.Event | None = None


@dataclass
class Staged:
    """A group's bytes. They may go on round the end of the ring."""

    start: int
    size: int
    read: int = 0
    uploaded: Mark | None = None


@dataclass
class Read:
    number: int
    after: Mark | None = None  # the last upload of what it overwrites
    targets: list[Tensor] = field(default_factory=list)
    sources: list[Tensor] = field(default_factory=list)


class Reader:
    """Does a program's reads, and takes over its events and its copy stream.

    A CUDA stream cannot wait for a thread. So an upload whose read has not ended is held back, with all that
    follows it, and the thread issues them when it has. The caller waits only for a group that it needs now.
    The thread waits only for uploads that have been issued, so neither can wait for ever.
    """

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self._ring = device.pin(size, _touch)
        self._in_ring: deque[Staged] = deque()  # the oldest first
        self._head, self._room = 0, size
        self._to_upload: dict[int, Staged] = {}  # by the program's buffers
        self._marks: dict[int, Mark] = {}  # by its events
        self._last_upload: Mark | None = None
        self._queued = 0  # the number of the latest read
        self._awaited = 0  # and of the latest that the copy stream follows
        self._reads: SimpleQueue[Read | None] = SimpleQueue()
        self._lock = threading.RLock()  # for the rest
        self._changed = threading.Condition(self._lock)
        self._ended = 0
        self._held: deque[tuple[int, Callable[[], None]]] = deque()
        self._error: BaseException | None = None
        self._is_closed = False
        # Python joins any thread but a daemon before `atexit` could stop it.
        self._thread = threading.Thread(target=self._serve, name="offsim reader", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def read(self, buffer: int, size: int, parts: list[tuple[int, Tensor]]) -> None:
        """Queues the copy of a group's `parts`, each of which has its offset."""
        read = self._next_read()
        while self._room < size:
            oldest = self._in_ring.popleft()
            self._room += oldest.size
            read.after = oldest.uploaded or read.after
        for offset, part in parts:
            for within, target in self._pieces(self._head + offset, len(part)):
                read.targets.append(target)
                read.sources.append(part[within])
        self._reads.put(read)
        self._to_upload[buffer] = staged = Staged(self._head, size, read.number)
        self._in_ring.append(staged)
        self._head, self._room = (self._head + size) % len(self._ring), self._room - size

    def upload_staged(self, target: Tensor, buffer: int, stream: int) -> None:
        staged = self._to_upload.pop(buffer)
        self._awaited = staged.read
        for within, source in self._pieces(staged.start, staged.size):
            self.upload(target[within], source, stream)
        self._last_upload = staged.uploaded = self._mark(stream)

    def upload(self, target: Tensor, source: Tensor, stream: int) -> None:
        self._device.uploaded_bytes += source.nbytes
        self._in_order(partial(self._device.transfer, target, source, stream, blocking=False))

    def record_event(self, event: int, stream: int) -> None:
        is_direct = stream == COMPUTE
        self._marks[event] = Mark(event=self._device.mark(stream)) if is_direct else self._mark(stream)

    def stream_wait(self, stream: int, event: int) -> None:
        """Raises what the thread has met, before any kernel can read what it left."""
        mark = self._marks.get(event, Mark())
        if stream != COMPUTE:
            self._in_order(lambda: self._device.wait_for_mark(stream, mark.event))
            return
        self._wait_for(mark.read)
        if self._error:
            raise self._error
        self._device.wait_for_mark(stream, mark.event)

    def host_wait_event(self, event: int) -> None:
        mark = self._marks.get(event, Mark())
        self._wait_for(mark.read)
        if mark.event:
            mark.event.synchronize()

    def host_wait_stream(self, stream: int) -> None:
        if stream != COMPUTE:
            self.finish()
        self._device.host_wait_stream(stream)

    def finish(self) -> None:
        """Waits until every read has ended and every upload has been issued."""
        self._reads.put(read := self._next_read())
        self._wait_for(read.number)

    def restart(self) -> bool:
        """Forgets what the ring holds, from any state. Tells whether a read or an upload has failed."""
        self.finish()
        self._held.clear()  # those behind one that failed
        self._in_ring = deque([Staged(0, len(self._ring), uploaded=self._last_upload)])
        self._head = self._room = 0
        self._to_upload.clear()
        has_failed = self._error is not None
        if not self._is_closed:
            self._error = None
        return has_failed

    def close(self) -> None:
        """Drops the reads that have not begun, and the uploads that are held back."""
        with self._lock:
            self._error = UnavailableError("the plan's reader has been stopped, as it is when Python exits")
            self._is_closed = True
            self._held.clear()
            self._changed.notify_all()
        self._reads.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector runs on any thread
            self._thread.join()
        atexit.unregister(self.close)

    def _next_read(self) -> Read:
        self._queued += 1
        return Read(self._queued)

    def _pieces(self, start: int, size: int) -> Iterator[tuple[slice, Tensor]]:
        """Each part of `size` bytes, with its place in the ring."""
        start %= len(self._ring)
        first = min(size, len(self._ring) - start)
        yield slice(first), self._ring[start : start + first]
        if first < size:
            yield slice(first, size), self._ring[: size - first]

    def _mark(self, stream: int) -> Mark:
        def record() -> None:
            mark.event = self._device.mark(stream)

        mark = Mark(self._awaited)
        self._in_order(record)
        return mark

    def _in_order(self, call: Callable[[], None]) -> None:
        with self._lock:
            self._held.append((self._awaited, call))
            self._issue_held()

    def _issue_held(self) -> None:
        while self._held and self._held[0][0] <= self._ended:
            self._held.popleft()[1]()

    def _wait_for(self, read: int) -> None:
        if not self._thread.is_alive() and not self._is_closed:
            raise UnavailableError("a plan's reader thread does not survive a fork; apply the plan after it")
        with self._lock:
            self._changed.wait_for(lambda: self._ended >= read or self._is_closed)

    def _serve(self) -> None:
        while (read := self._reads.get()) and not self._is_closed:
            self._attempt(partial(self._copy, read))
            with self._lock:
                self._ended = read.number
                del read  # or it would keep weights' old memory until the next
                self._attempt(self._issue_held)
                self._changed.notify_all()

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            with self._device.as_current():
                work()
        except BaseException as error:
            self._error = self._error or error

    def _copy(self, read: Read) -> None:
        if read.after and read.after.event:
            read.after.event.synchronize()
        if read.targets:  # in one call, which releases the GIL once
            torch._foreach_copy_(read.targets, read.sources)


def _touch(block: Tensor) -> None:
    block.zero_()
