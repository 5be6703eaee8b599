"""Puts a lowered plan on a model, and takes it off."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from offsim.errors import InputError
from offsim.files import Json
from offsim.recorder.inventory import without_compile_wrapper
from offsim.recorder.recording import OTHER_ENTRIES
from offsim.runtime.device import COMPUTE, empty_bytes, open_device
from offsim.runtime.hooks import Hook, Outline, Region, region_of
from offsim.runtime.matching import Match
from offsim.runtime.pass_runner import PassRunner
from offsim.runtime.program import Program
from offsim.runtime.slots import is_movable, move_together
from offsim.runtime.tensor_classes import make_ordinary
from offsim.runtime.weights import Weight


@dataclass
class Site:
    """A method that has a hook."""

    component: int
    module: int
    method: str
    entry: str  # as the recorder names a pass that starts here
    compiled_weights: list[Weight] | None = None  # the streamed ones of a compiled block


class Installation:
    def __init__(
        self,
        lowered: Json,
        found: Match,
        regions: list[Region],
        device: torch.device,
        reinstall: Callable[[], Installation],
    ) -> None:
        self._lowered, self._found, self._reinstall = lowered, found, reinstall
        self._program = Program(lowered)
        self.device = open_device(device, lowered["streams"], lowered["events"])
        self.runner = PassRunner(self._program, found, self.device, lowered)
        self._sites: dict[tuple[int, str], Site] = {}
        self._hooks: list[Hook] = []
        self._outlines: dict[int, Outline] = {}  # by the id of a component's root
        # A model that is dropped must not free memory that is still registered, or that a copy still uses.
        self._close = weakref.finalize(self, self.device.close)
        self._close.atexit = False
        try:
            self._find_sites()
            self._place_weights()
            self._add_hooks(regions)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        with self.runner.lock:
            self._close()
            at_home = {id(weight.tensor) for weight in self._found.weights if weight.restore()}
            held = [it for root in self._found.roots for it in (*root.parameters(), *root.buffers())]
            for view in filter(self.runner.classes.is_own, held):
                make_ordinary(view)
            if self.device.device.type != "cpu":
                tensors = (*(weight.tensor for weight in self._found.weights), *filter(is_movable, held))
                move_together((it for it in tensors if id(it) not in at_home), empty_bytes)
            for weight in self._found.weights:
                weight.slot = weight.packed = weight.snapshot = None
            self.runner.interpreter.clear()
            self.device.empty_cache()

    def follow_cast(self, root: nn.Module) -> None:
        """A component that stays on the device has no pass at whose start this could be done."""
        with self.runner.lock:
            if not self.runner.is_in_call():
                roots = list(map(without_compile_wrapper, self._found.roots))
                self.runner.replacements.follow(roots.index(root))

    def _place_weights(self) -> None:
        for weight in self._found.weights:
            weight.adopt()
        self.device.empty_cache()  # the model may have been on the device
        self.runner.interpreter.set_up()
        elsewhere = [tensor for tensor in self._found.unplanned if not self.device.holds(tensor)]
        move_together(elsewhere, partial(self.device.allocate, stream=COMPUTE))
        self.runner.replacements.watch(self._found.roots)

    def _find_sites(self) -> None:
        """Only modules with actions get hooks, and a component that stays on the device gets none."""
        names, program = self._lowered["modules"], self._program
        for index, component in enumerate(self._lowered["components"]):
            routines = {it for stage in program.stages if stage.component == index for it in stage.passes}
            if all(it.is_idle() for it in routines) and program.residents.keys() >= set(component["tensors"]):
                continue
            root = component["modules"][0]
            entries = {it.entry for it in routines} | {"forward"}
            entries |= {
                it for it in OTHER_ENTRIES if callable(getattr(type(self._found.modules[root]), it, None))
            }
            ids = {names[module]: module for module in component["modules"]}
            methods = {(ids[path], method) for path, _, method in (it.rpartition(".") for it in entries)}
            busy = {marker[0] for it in routines for marker, actions in it.steps if actions}
            whole = {
                it for it in ids.values() if f"{component['name']}/{names[it]}" in self._lowered["whole"]
            }
            methods |= {(module, "forward") for module in (busy & set(ids.values())) | whole}
            for module, method in sorted(methods):
                entry = f"{names[module]}.{method}".lstrip(".")
                if not callable(getattr(self._found.modules.get(module), method, None)):
                    raise InputError(
                        f"the plan is for {self._lowered['workload']}, another model: this one has no {entry}"
                    )
                self._sites[module, method] = Site(index, module, method, entry)

    def _add_hooks(self, regions: list[Region]) -> None:
        components = {site.component for site in self._sites.values()}
        self.runner.expect(components, {module for module, method in self._sites if method == "forward"})
        for index in components:
            if region_of(self._found.roots[index]):
                name = self._lowered["components"][index]["name"]
                self.runner.warn(
                    f"compiled {name}",
                    f"{name} is compiled as a whole and its weights move, so it runs eagerly; compile "
                    "its blocks, as compile_repeated_blocks() does",
                )
        weights = {id(weight.tensor): weight for weight in self._found.weights}
        for site in self._sites.values():
            module = self._found.modules[site.module]
            own = [it for it in regions if it.module is module and site.method == "forward"]
            if own:
                held = (weights.get(id(tensor)) for tensor in (*module.parameters(), *module.buffers()))
                site.compiled_weights = [weight for weight in held if weight and not weight.is_fixed]
            for holder, attribute in [(it.holder, it.attribute) for it in own] or [(module, site.method)]:
                self._hooks.append(Hook(holder, attribute, partial(self._on_call, site)))
        for index in components:
            root = self._lowered["components"][index]["modules"][0]
            self._outlines[root] = Outline(self._found.modules[root])

    def _on_call(self, site: Site, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Json) -> Any:
        runner = self.runner
        if not runner.is_in_call():
            if site.module in self._outlines and self._outlines[site.module].has_changed():
                return self._reinstall()._on_call(site, method, args, kwargs)
            call = partial(self._on_call, site, method, args, kwargs)
            return runner.run_pass(site.component, site.entry, call)
        if site.method != "forward":
            return method(*args, **kwargs)
        runner.reach((site.module, False))
        if site.compiled_weights is not None:
            result = runner.run_compiled(site.compiled_weights, method, args, kwargs)
        else:
            result = method(*args, **kwargs)
        runner.reach((site.module, True))
        return result
