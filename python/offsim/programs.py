"""What a schedule makes the host do, as tables."""

from __future__ import annotations

from typing import ClassVar

from offsim.files import Json
from offsim.result import Record, Result

# What each cell of an operation names, in the order of `lower`'s result.
_CELLS = {
    "enter": ("module",),
    "exit": ("module",),
    "allocate": ("buffer", "stream"),
    "free": ("buffer",),
    "record_stream": ("buffer", "stream"),
    "copy": ("source", "buffer", "stream", "blocking"),
    "host_copy": ("source", "buffer"),
    "read": ("source", "buffer"),
    "record_event": ("event", "stream"),
    "stream_wait": ("stream", "event"),
    "host_wait_event": ("event",),
    "host_wait_stream": ("stream",),
}


class Program(Result):
    """Has the fields of `lower`. Its main table has the operations of the set-up and of each body."""

    bodies: list[list[list[object]]]  # the distinct passes
    buffers: list[Record]
    stages: list[Record]  # in which order the bodies run

    _main_table = "operations"
    _shown_fields = ("streams", "events")
    _shown_tables: ClassVar[dict[str, tuple[str, ...]]] = {"operations": ()}

    def _tables(self) -> dict[str, list[Json]]:
        bodies = [("set-up", self["setup"]), *((str(index), it) for index, it in enumerate(self["bodies"]))]
        rows = [
            {"body": body, **self._row(*operation)} for body, operations in bodies for operation in operations
        ]
        return {"operations": rows, "buffers": self["buffers"]}

    def _row(self, kind: str, *cells: int) -> Json:
        named = dict(zip(_CELLS.get(kind, ()), cells, strict=False))
        row: Json = {"operation": kind, "name": "", "stream": None, "bytes": 0, "event": named.get("event")}
        if "module" in named:
            row["name"] = self["modules"][named["module"]]
        if "stream" in named:
            row["stream"] = self["stream_names"][named["stream"]]
        if "buffer" in named:
            buffer = self["buffers"][named["buffer"]]
            name = self["tensors"][buffer["tensors"][0]]["name"] if buffer["tensors"] else "activation"
            row |= {"name": name, "bytes": buffer["bytes"], "place": buffer["place"]}
        return row | ({"blocking": named["blocking"]} if "blocking" in named else {})
