"""Keeps weights in mapped files, whose pages the system can take back, while RAM is short."""

import bisect
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from offsim.errors import UnavailableError
from offsim.runtime.matching import WRAPPING
from offsim.runtime.slots import Layout, Slot, bytes_of, have_same_bytes, host_chunks, is_shared, repoint
from offsim.runtime.weights import Weight


class MappedWeights:
    def __init__(self, folder: Path | None) -> None:
        """`folder` takes the weights that no checkpoint holds. Without one, those stay in RAM."""
        self.is_ram_short = False
        self._folder = folder
        self._files: dict[str, Tensor] = {}  # the bytes that each weight had in one

    def take_from_host(self, weights: list[Weight]) -> None:
        """Notes which of them lie in a checkpoint that their loader mapped, and finds the others a file."""
        spans = _mapped_spans()
        for weight in weights:
            if weight.home is None or weight.is_exposed():
                continue
            memory, key = weight.home.bytes(), WRAPPING.sub("", weight.name)
            index = bisect.bisect_right(spans, memory.data_ptr(), key=lambda span: span.start) - 1
            file = self._files.get(key)
            if index < 0 or memory.data_ptr() not in spans[index]:
                file = self._file_for(key, memory)
            elif file is None or file.data_ptr() != memory.data_ptr():
                file = self._files[key] = bytes_of(Slot(weight.layout, memory).tensor)
            else:
                continue
            if file is not None:
                weight.move_home(Slot(weight.layout, file))

    def take_from_device(self, weight: Weight) -> bool:
        """Whether this ordinary tensor, which has no views, now lies in a file."""
        tensor, layout = weight.tensor, Layout.dense(weight.tensor)
        if tensor.stride() != layout.strides:
            return False
        file = self._file_for(WRAPPING.sub("", weight.name), bytes_of(tensor))
        if file is not None:
            repoint(tensor, Slot(layout, file).tensor)
        return file is not None

    def _file_for(self, key: str, memory: Tensor) -> Tensor | None:
        """The weight's own, if that has the same values and nothing else uses it."""
        if not self.is_ram_short or not len(memory):
            return None
        file = self._files.get(key)
        if file is None or is_shared(file) or not have_same_bytes(file, memory):
            if self._folder is None:
                return None
            file = self._files[key] = self._written(memory, self._folder)
        return file

    def _written(self, memory: Tensor, folder: Path) -> Tensor:
        """To a file with no name, which goes when its mapping does."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                file.writelines(host_chunks(memory))
                file.flush()
                path = f"/proc/self/fd/{file.fileno()}"
                with torch.inference_mode(False):
                    return torch.from_file(path, shared=True, size=len(memory), dtype=torch.uint8)
        except OSError as error:
            raise UnavailableError(
                f"{folder}: {error.strerror}; the weights that exceed `ram` would wait there. Pass more RAM, "
                "or set XDG_CACHE_HOME to a disk with room"
            ) from None


def _mapped_spans() -> list[range]:
    """Linux's list has the addresses first, and fifth the file's inode, or 0."""
    try:
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return []
    files = (row for row in rows if row[4] != b"0" and not row[-2].startswith(b"/dev/zero"))
    return [range(*(int(address, 16) for address in row[0].split(b"-"))) for row in files]
