"""Chooses the methods that get hooks."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from offsim.errors import InputError
from offsim.files import Json
from offsim.recorder.recording import OTHER_ENTRIES
from offsim.runtime.casting import casting_hook
from offsim.runtime.contents import Contents
from offsim.runtime.custom_layers import compared_places, is_custom
from offsim.runtime.fetching.fetcher import Fetcher
from offsim.runtime.hooks import Handler, Region, region_of, regions_below
from offsim.runtime.matching import ADAPTER, Match
from offsim.runtime.program import Program
from offsim.runtime.quantized import is_quantized
from offsim.runtime.weights import Owners, Weight


@dataclass
class Site:
    """A method that has a hook."""

    component: int
    module: nn.Module
    method: str
    entry: str  # as the recorder names a pass that starts here
    marker: int | None = None  # the module's id, if the program follows its calls
    regions: list[Region] = field(default_factory=list)  # through which its compiled code is entered
    ordinary: list[Tensor] | None = None  # what compiled or quantised code must find on the device
    unseen: list[Weight] = field(default_factory=list)  # no operator reads them, but an extension may
    compared: list[Weight] = field(default_factory=list)  # an extension may write to them
    casting: Any | None = None  # diffusers' hook
    fetches: list[Handler] = field(default_factory=list)  # what brings it, or its experts, to the device


def entries_of(root: nn.Module) -> list[str]:
    return ["forward", *(it for it in OTHER_ENTRIES if callable(getattr(type(root), it, None)))]


class Sites:
    """Those of one component. If it stays on the device, it has none but its entries."""

    def __init__(
        self, index: int, lowered: Json, program: Program, found: Match, owners: Owners, fetcher: Fetcher
    ) -> None:
        self._index, self._found, self._owners = index, found, owners
        self._contents: Contents = found.components[index]
        component, names = lowered["components"][index], lowered["modules"]
        self._ids = {names[module]: module for module in component["modules"]}
        self._paths = {id(found.modules[it]): names[it] for it in component["modules"] if it in found.modules}
        self._regions = list(regions_below(self._contents.root))
        self._compiled = {id(it) for region in self._regions for it in region.module.modules()}
        self._compiled -= {id(region.module) for region in self._regions}
        self.by_method: dict[tuple[int, str], Site] = {}

        routines = {it for stage in program.stages if stage.component == index for it in stage.passes}
        self.is_resident = all(it.is_idle() for it in routines) and program.residents.keys() >= set(
            component["tensors"]
        )
        root = found.modules[component["modules"][0]]
        entries = {it.entry.partition("#")[0] for it in routines} | set(entries_of(root))
        methods = {(self._ids[path], method) for path, _, method in (it.rpartition(".") for it in entries)}
        busy = {marker[0] for it in routines for marker, actions in it.steps if actions}
        whole = {it for path, it in self._ids.items() if f"{component['name']}/{path}" in lowered["whole"]}
        if not self.is_resident:
            methods |= {(module, "forward") for module in (busy & set(self._ids.values())) | whole}
        for module, method in sorted(methods):
            if callable(getattr(found.modules.get(module), method, None)):
                site = self._site(found.modules[module], method)
                site.marker = module if method == "forward" else None
            elif not ADAPTER.search(names[module]):
                entry = f"{names[module]}.{method}".lstrip(".")
                raise InputError(
                    f"the plan is for {lowered['workload']}, another model: this one has no {entry}"
                )
        self._add_special_modules()
        called = {marker[0] for it in routines for marker, _ in it.steps}
        fetched = {weight for layer in fetcher.layers for weight in layer.all_weights()}
        self._add_unread_modules(called, fetched | {found.weights[tensor] for tensor in program.read})
        self._add_custom_modules()
        for module, handler in fetcher.handlers(index):
            if id(module) not in self._compiled:
                self._site(module, "forward").fetches.append(handler)

    def add_containers(self) -> None:
        """Any of them may be what the user calls, as generate() calls an encoder."""
        if self.is_resident and region_of(self._contents.root):
            return  # a hook would break its graph
        for module in self._contents.inventory.modules:
            is_callable = type(module).forward is not nn.Module.forward
            if module._modules and is_callable and id(module) not in self._compiled:
                self._site(module, "forward")

    def _site(self, module: nn.Module, method: str) -> Site:
        if (id(module), method) not in self.by_method:
            entry = f"{self._paths.get(id(module), type(module).__name__)}.{method}".lstrip(".")
            site = self.by_method[id(module), method] = Site(self._index, module, method, entry)
            site.regions = [it for it in self._regions if it.module is module and method == "forward"]
        return self.by_method[id(module), method]

    def _add_special_modules(self) -> None:
        parts = {id(held.tensor): list(held.parts.values()) for held in self._contents.quantized}
        regions = {id(region.module) for region in self._regions}
        for module in self._contents.inventory.modules:
            if id(module) in self._compiled:
                continue
            is_region = id(module) in regions
            if not is_region and (hook := casting_hook(module)):
                self._site(module, "forward").casting = hook
            own = [*module.parameters(is_region), *module.buffers(is_region)]
            if is_region or any(map(is_quantized, own)):
                own += [part for tensor in own for part in parts.get(id(tensor), ())]
                if not all(weight.is_fixed for weight in self._weights_among(own)):
                    self._site(module, "forward").ordinary = own

    def _add_unread_modules(self, called: set[int], used: set[Weight]) -> None:
        """A custom layer may be called where the plan has no calls, as when it all runs on demand."""
        planned = {id(module) for index, module in self._found.modules.items() if index in called}
        for module in self._contents.inventory.modules:
            if module._modules or id(module) in self._compiled:
                continue
            weights = self._weights_among(list(module.parameters(recurse=False)))
            if is_custom(module):
                weights += self._weights_among(list(module.buffers(recurse=False)))
                weights = [weight for weight in weights if weight not in used]
            elif id(module) not in planned or not used.isdisjoint(weights):
                continue
            if not all(weight.is_fixed for weight in weights):
                site = self._site(module, "forward")
                site.unseen = site.compared = weights

    def _add_custom_modules(self) -> None:
        for index, places in compared_places(self._contents).items():
            module = self._contents.inventory.modules[index]
            weights = self._weights_among([it for place in places if (it := place.current()) is not None])
            if not all(weight.is_fixed for weight in weights):
                for method in ["forward"] if index else entries_of(module):
                    self._site(module, method).compared = weights

    def _weights_among(self, tensors: list[Tensor]) -> list[Weight]:
        return [weight for tensor in tensors if (weight := self._owners.by_tensor.get(id(tensor)))]
