"""The object that `offsim.record` returns."""

import itertools
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from offsim.errors import RecordingError
from offsim.files import Json, json_bytes, write_output
from offsim.recorder.compile_events import EventLog
from offsim.recorder.compiled_passes import watched
from offsim.recorder.component import Component
from offsim.recorder.generation import Generation
from offsim.recorder.interception import intercepted
from offsim.recorder.inventory import without_compile_wrapper
from offsim.recorder.kernels import Kernel
from offsim.recorder.pipeline_settings import StepCounter, offload_settings
from offsim.recorder.running_pass import RunningPass
from offsim.recorder.trace import Trace, collector_paused

FORMAT, VERSION = "offsim-workload", 1
OTHER_ENTRIES = "encode", "decode"
LIBRARIES = "torch", "diffusers", "transformers", "accelerate"

_recording_lock = threading.Lock()  # a recording patches process-wide state


class Recording:
    """Records while its `with` block runs. Each outermost call of a component is one pass."""

    def __init__(self, model: object, *, name: str | None, description: str) -> None:
        if isinstance(model, nn.Module):
            model = without_compile_wrapper(model)
            roots, self._pipeline = {"model": model}, ""
        else:
            roots, self._pipeline = pipeline_members(model), type(model).__name__
        self._name = name or type(model).__name__
        self._description = description
        self._model = model
        self._steps = StepCounter(model)
        self._components = [Component(key, root) for key, root in roots.items()]
        self._calls: list[tuple[Component, int]] = []  # with the id of the pass
        self.generation = None if self._pipeline else Generation(self._components[0])
        self._pass_times: list[tuple[Component, int]] = []  # on a GPU, the nanoseconds of each pass's kernels
        self._devices: list[torch.device] = []
        self._running: RunningPass | None = None
        self._attached = ExitStack()
        self._eager: ExitStack | None = None  # while calls are recorded
        self._compiled: EventLog | None = None

    def __enter__(self) -> Self:
        if not _recording_lock.acquire(blocking=False):
            raise RecordingError("another offsim.record block is open; record one model at a time")
        with ExitStack() as stack:
            stack.callback(_recording_lock.release)
            self._start_eager()
            stack.callback(self._stop_eager)
            self._attached = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._attached.close()

    @property
    def running_trace(self) -> Trace | None:
        return self._running.trace if self._running else None

    @contextmanager
    def compiled(self) -> Iterator[None]:
        """Lets compiled code run, and notes its breaks, recompiles, fallbacks and host syncs.

        Calls in this block add no passes. It may stand inside the recording's block, or after it.
        """
        was_eager = self._eager is not None
        if not was_eager and _recording_lock.locked():
            raise RecordingError("another offsim.record block is open, and it runs compiled code eagerly")
        self._stop_eager()
        self._compiled = self._compiled or EventLog()
        inventories = {component.name: component.inventory for component in self._components}
        on_cpu = all(component.device(()).type == "cpu" for component in self._components)
        try:
            with watched(self._compiled, inventories, on_cpu):
                yield
        finally:
            if was_eager:
                self._start_eager()

    def to_dict(self) -> Json:
        """The workload as `save` writes it; see docs/workload-format.md."""
        if not self._calls:
            raise RecordingError(
                f"no call of {self._name} was completed; call it inside the `with offsim.record(...)` block"
                + (", and outside `compiled()`" if self._compiled else "")
            )
        if self.generation:
            self._calls = [(self._components[0], each) for each in self.generation.pass_ids()]
        components = list(dict.fromkeys([*(component for component, _ in self._calls), *self._components]))
        workload = {
            "format": FORMAT,
            "version": VERSION,
            "name": self._name,
            "description": self._description,
            "pipeline": self._pipeline,
            "recorded_on": self._recorded_on(),
            "libraries": self._libraries(),
            "components": [component.row() for component in components],
            "stages": list(self._stages(components)),
        }
        if self._pipeline and (settings := self._pipeline_settings(components)):
            workload["settings"] = settings
        if transfers := [
            {"component": index, **row}
            for index, component in enumerate(components)
            for row in component.transfer_rows()
        ]:
            workload["transfers"] = transfers
        if self._pass_times:
            workload["pass_times"] = [
                {"component": components.index(component), "kernel_ns": time}
                for component, time in self._pass_times
            ]
        if self._compiled:
            # Like the rest of the work between passes, its syncs are not the model's.
            events = [each for each in self._compiled.events if each.layer or each.kind != "host_sync"]
            workload["compilation"] = {
                "passes": self._compiled.passes,
                "events": [each.row() for each in events],
            }
        with collector_paused():
            unshared: Json = json.loads(json.dumps(workload))
        if self.generation:
            self.generation.add_to(unshared)
        return unshared

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, gzipped if the name ends in `.gz`."""
        write_output(Path(path), json_bytes(self.to_dict()))

    def _start_eager(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code skips wrappers
            stack.enter_context(intercepted(self._methods(), self._on_call))
            self._eager = stack.pop_all()

    def _stop_eager(self) -> None:
        eager, self._eager = self._eager, None
        if eager:
            eager.close()

    def _methods(self) -> Iterator[tuple[nn.Module, str]]:
        for component in self._components:
            modules = component.inventory.modules
            yield from ((module, "forward") for module in modules)
            root = modules[0]
            yield from ((root, name) for name in OTHER_ENTRIES if callable(getattr(type(root), name, None)))

    def _on_call(
        self,
        module: nn.Module,
        name: str,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if self._running is not None:
            with self._running.inside(module, (args, kwargs)) if name == "forward" else nullcontext():
                return method(*args, **kwargs)

        component, module_id = self._owner(module)
        running = RunningPass(component, (args, kwargs))
        is_root = module_id == 0 and name == "forward"
        if self.generation:
            self.generation.begin(running.trace, args if is_root else (), kwargs if is_root else {})
        elif self._pipeline:
            self._steps.note_pass(component.name)
        self._running = running
        try:
            with running.observing():
                result = self._on_call(module, name, method, args, kwargs)
                if self.generation and is_root:
                    self.generation.note_cache(running.trace, [result, args, kwargs])
        finally:
            self._running = None
        entry = f"{component.inventory.module_rows[module_id]['name']}.{name}".lstrip(".")
        if self.generation:
            self._calls.append((component, self.generation.add_pass(entry, running.trace)))
        else:
            self._calls.append((component, component.add_pass(entry, running.trace.steps)))
        self._devices.append(running.trace.device)
        if running.timer:
            component.add_measurements(running.timer.measured)
            times = [work.time_ns for label, work in running.timer.measured if isinstance(label, Kernel)]
            self._pass_times.append((component, sum(times)))
        return result

    def _owner(self, module: nn.Module) -> tuple[Component, int]:
        """Of several components that hold the module, prefers the one whose root it is."""
        owners = [
            (component, module_id)
            for component in self._components
            if (module_id := component.inventory.module_id(module)) is not None
        ]
        return min(owners, key=lambda owner: owner[1] != 0)

    def _stages(self, components: list[Component]) -> Iterator[Json]:
        seen: Counter[str] = Counter()
        for component, calls in itertools.groupby(self._calls, key=lambda call: call[0]):
            seen[component.name] += 1
            suffix = f"#{seen[component.name]}" if seen[component.name] > 1 else ""
            runs = itertools.groupby(pass_id for _, pass_id in calls)
            yield {
                "name": component.name + suffix,
                "component": components.index(component),
                "passes": [[pass_id, len(list(run))] for pass_id, run in runs],
            }

    def _pipeline_settings(self, components: list[Component]) -> dict[str, str]:
        members, calls = [each.name for each in components], [each.name for each, _ in self._calls]
        return self._steps.settings() | offload_settings(self._model, members, calls)

    def _recorded_on(self) -> str:
        device = next((device for device in self._devices if device.type != "cpu"), self._devices[0])
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type

    def _libraries(self) -> dict[str, str]:
        """Those whose classes or hooks are in the model, not all that happen to be imported."""
        modules = [module for component in self._components for module in component.inventory.modules]
        hooks = [vars(module).get(name) for module in modules for name in ("_hf_hook", "_diffusers_hook")]
        classes = {base for each in (*modules, *hooks) for base in type(each).__mro__}
        used = {each.__module__.partition(".")[0] for each in classes}
        return {name: str(sys.modules[name].__version__) for name in LIBRARIES if name in used}


def pipeline_members(pipeline: object) -> dict[str, nn.Module]:
    members = getattr(pipeline, "components", None)
    if isinstance(members, Mapping):
        modules = {name: member for name, member in members.items() if isinstance(member, nn.Module)}
        if modules:
            return modules
    raise RecordingError(
        f"cannot record a {type(pipeline).__name__}; pass an nn.Module, or a pipeline with modules "
        "in its `components`"
    )
