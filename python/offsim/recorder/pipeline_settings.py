"""What a schedule needs to know of a diffusers pipeline, beyond the passes of its components."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

DENOISERS = "transformer", "unet"  # how their names start


class StepCounter:
    """Tells from the scheduler's position how often a step calls the denoiser, as guidance does twice."""

    def __init__(self, pipeline: object) -> None:
        self._pipeline = pipeline
        self._passes: list[tuple[object, bool]] = []  # the position, and whether a denoiser ran

    def note_pass(self, component: str) -> None:
        self._passes.append((self._position(), component.startswith(DENOISERS)))

    def settings(self) -> dict[str, str]:
        runs = itertools.groupby([*self._passes, (self._position(), False)], key=lambda each: each[0])
        counts = [sum(is_denoiser for _, is_denoiser in run) for _, run in runs]
        steps = [count for count in counts[:-1] if count]  # the scheduler never moved on from the last run
        # A solver of the second order moves twice in a step.
        passes = statistics.mode(steps) * getattr(self._scheduler(), "order", 1) if steps else 1
        return {"passes_per_step": str(passes)} if passes > 1 else {}

    def _scheduler(self) -> object:
        return getattr(self._pipeline, "scheduler", None)

    def _position(self) -> int | None:
        position = getattr(self._scheduler(), "step_index", None)
        return position if isinstance(position, int) else None


def offload_settings(pipeline: Any, members: Sequence[str], calls: Sequence[str]) -> dict[str, str]:
    """The class's chain for `enable_model_cpu_offload`, unless that is all members in order of last use."""
    settings = {}
    declared = getattr(pipeline, "model_cpu_offload_seq", None)
    method = getattr(pipeline, "enable_model_cpu_offload", None)
    # A combined pipeline has a method of its own, which leaves the chains to its parts.
    if declared and getattr(method, "__qualname__", "").startswith("DiffusionPipeline."):
        chain = [name for name in dict.fromkeys(declared.split("->")) if name in members]
        last_use = {name: number for number, name in enumerate(calls)}
        if chain != sorted(members, key=lambda name: last_use.get(name, -1)):
            settings["model_cpu_offload_seq"] = ",".join(chain)
    if excluded := [name for name in getattr(pipeline, "_exclude_from_cpu_offload", ()) if name in members]:
        settings["exclude_from_cpu_offload"] = ",".join(excluded)
    return settings
