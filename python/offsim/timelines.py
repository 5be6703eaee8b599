"""A run's spans and memory over time, as tables and as a figure."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from offsim import plots
from offsim.result import Record, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from offsim._core import TimelineTables

_SPAN_COLUMNS = ("track", "kind", "name", "layer", "start_s", "end_s", "bytes")
_MEMORY_COLUMNS = ("counter", "time_s", "bytes")


class Timeline(Result):
    source: str
    spans: list[Record]
    memory: list[Record]

    _main_table = "spans"
    _shown_tables: ClassVar[dict[str, tuple[str, ...]]] = {"spans": ()}

    def plot(self, start_s: float | None = None, end_s: float | None = None) -> Figure:
        """The host and the streams, with memory below them."""
        return plots.timeline(self.to_pandas(), self.to_pandas("memory"), start_s=start_s, end_s=end_s)


def timeline_from(tables: TimelineTables, result: Result) -> Timeline:
    """It shares the notes and the inputs of `result`."""
    source, spans, memory = tables
    fields = {
        "source": source,
        "spans": [dict(zip(_SPAN_COLUMNS, row, strict=True)) for row in spans],
        "memory": [dict(zip(_MEMORY_COLUMNS, row, strict=True)) for row in memory],
    }
    return Timeline(fields, result.notes, inputs=result._inputs)
