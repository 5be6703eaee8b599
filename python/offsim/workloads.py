"""A workload that is loaded once, for any number of calls."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from offsim.calls import Loaded, call
from offsim.options import Source, WorkloadOptions
from offsim.results import Description

if TYPE_CHECKING:
    from collections.abc import Callable


class Workload(Description, Loaded):
    """It has the fields of `show`, and every function takes it as a workload."""

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _load_with, (self._source, self._options)


def load(workload: Source | Workload, **options: Unpack[WorkloadOptions]) -> Workload:
    """A catalog name, a file, a config, a trace or a recording, with the options that shape it."""
    answer = call("show", {"workload": workload, **options}, requests=["load"])
    loaded = Workload(*answer)
    loaded._value, loaded._options = answer.values.workload(), dict(options)
    loaded._options.pop("progress", None)
    loaded._source = workload
    if isinstance(workload, Workload):
        loaded._source, loaded._options = workload._source, workload._options | loaded._options
    elif isinstance(workload, str | os.PathLike) and any(path.exists() for path in answer.inputs):
        is_on_hub = os.fsdecode(workload).startswith("hf:")
        loaded._source = workload if is_on_hub else Path(workload).absolute()
    return loaded


def _load_with(source: Source, options: Any) -> Workload:
    return load(source, **options)
