"""Puts a lowered plan on a model, and takes it off."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from offsim.files import Json
from offsim.recorder.inventory import without_compile_wrapper
from offsim.runtime import quantized
from offsim.runtime.casting import cast_copies
from offsim.runtime.device import COMPUTE, empty_bytes, open_device
from offsim.runtime.earlier_views import find_earlier_views
from offsim.runtime.fetching.fetcher import Fetcher, Fetching, fetching_of_plan
from offsim.runtime.fetching.pool import PinnedHomes
from offsim.runtime.gradients import refusing_backward
from offsim.runtime.hooks import Hook, Outline, region_of
from offsim.runtime.matching import Match
from offsim.runtime.pass_runner import PassRunner
from offsim.runtime.program import Program
from offsim.runtime.sites import Site, Sites
from offsim.runtime.slots import is_movable, is_shared, move_together, storage_key, tensors_on
from offsim.runtime.tensor_classes import make_ordinary
from offsim.runtime.weights import Weight


@dataclass
class Invocation:
    """A call that has reached a hook."""

    site: Site
    method: Callable[..., Any]  # what the hook wraps
    args: tuple[Any, ...]
    kwargs: Json


@dataclass
class Handover:
    """What one installation leaves to the next, so that the user notices no change of plan."""

    is_first: bool = True
    lent: set[int] = field(default_factory=set)  # see Weight.is_lent; by the ids of their tensors
    staying: set[str] = field(default_factory=set)  # weights that must not move again
    forget_address: set[str] = field(default_factory=set)  # see Weight.forgets_address
    pinned: PinnedHomes | None = None  # of the weights that are fetched


class Installation:
    """`start_pass` gets each outermost call. If it `plans_again`, any module with children can be that."""

    def __init__(
        self,
        lowered: Json,
        found: Match,
        device: torch.device,
        start_pass: Callable[[Invocation], Any],
        handover: Handover,
        plans_again: bool = False,
        fetching: Fetching | None = None,
    ) -> None:
        self.found, self._start_pass, self._handover = found, start_pass, handover
        program = Program(lowered)
        self.device = open_device(device, lowered["streams"], lowered["events"])
        self.runner = PassRunner(program, found, self.device, lowered)
        self.runner.plans_again = plans_again
        fetching = fetching or fetching_of_plan(lowered, found)
        self.fetcher = Fetcher(fetching, self.runner.interpreter, self.device)
        self._sites: dict[tuple[int, int, str], Site] = {}
        self._hooks: list[Hook] = []
        self.weights_by_name: list[dict[str, list[Weight]]] = []  # by component; a quantised one has several
        # A model that is dropped must not free memory that is still registered, or that a copy still uses.
        self._close = weakref.finalize(self, self.device.close)
        self._close.atexit = False
        try:
            self._place_weights()
            self._start_fetching(fetching.pins)
            self._add_hooks(lowered, program)
            self.outlines = [Outline(without_compile_wrapper(root)) for root in found.roots]
        except BaseException:
            self.remove(is_final=handover.is_first or not plans_again)
            raise
        handover.is_first = False

    def remove(self, is_final: bool = True, to_file: Callable[[Weight], bool] = lambda _: False) -> None:
        """Unless it `is_final`, only planned weights leave the device. `to_file` may find one a place."""
        while self._hooks:
            self._hooks.pop().remove()
        runner, weights, handover = self.runner, self.found.weights, self._handover
        with runner.lock:
            self._close()
            if is_final and handover.pinned:
                handover.pinned.close()
                handover.pinned = None
            runner.watch_wrappers(False)
            if runner.plans_again:
                handover.staying.update(weight.name for weight in runner.interpreter.kept)
            handover.forget_address.update(weight.name for weight in weights if weight.forgets_address)
            on_device = [weight for weight in weights if not weight.restore()]
            held = [it for root in self.found.roots for it in (*root.parameters(), *root.buffers())]
            leaving = [it for it in on_device if is_final or it.name not in handover.staying]
            sharing = _tensors_sharing_memory(leaving)
            others = sharing + (self._unplanned(held) if is_final else [])
            for view in filter(runner.classes.is_own, held + others):
                make_ordinary(view)
            shared = set(map(storage_key, sharing))
            alone = [it.tensor for it in leaving if storage_key(it.tensor) not in shared and not to_file(it)]
            if self.device.device.type != "cpu":
                move_together([*alone, *others], empty_bytes)
            elif not is_final:  # or they would keep the plan's buffers
                move_together(alone, empty_bytes)
            for contents in self.found.components:
                for each in contents.quantized:
                    quantized.put_back(each.tensor, each.owner)
            for weight in weights:
                weight.slot = weight.packed = weight.snapshot = None
            runner.interpreter.clear()
            self.device.empty_cache()

    def follow_cast(self, root: nn.Module) -> None:
        """A component that stays on the device has no pass at whose start this could be done."""
        with self.runner.lock:
            if not self.runner.is_in_call():
                roots = list(map(without_compile_wrapper, self.found.roots))
                self.runner.replacements.follow(roots.index(root))

    def has_quantized(self, root: nn.Module) -> bool:
        return any(it.quantized for it in self.found.components if without_compile_wrapper(it.root) is root)

    def own_site(self, site: Site) -> Site | None:
        """The one for the method that a site of an earlier installation has."""
        found = (self._sites.get((it, id(site.module), site.method)) for it in range(len(self.found.roots)))
        return self._sites.get((site.component, id(site.module), site.method)) or next(
            filter(None, found), None
        )

    def run(
        self, call: Invocation, entry: str, around: Callable[[Callable[[], Any]], Any] | None = None
    ) -> Any:
        """One pass."""
        site = self.own_site(call.site)
        if site is None:
            return call.method(*call.args, **call.kwargs)
        proceed = partial(self._inside_pass, site, call.method, call.args, call.kwargs)
        if call.site.regions and not site.regions:  # its hook has moved inside the compiled code
            proceed = partial(call.method, *call.args, **call.kwargs)
        return self.runner.run_pass(site.component, entry, partial(around, proceed) if around else proceed)

    def _unplanned(self, held: list[Tensor]) -> list[Tensor]:
        """With those that have come since."""
        planned = {id(weight.tensor) for weight in self.found.weights}
        tensors = [*self.found.unplanned, *filter(is_movable, held)]
        for root in self.found.roots:
            for module in root.modules():
                for weight in filter(quantized.is_quantized, module.parameters(recurse=False)):
                    tensors += quantized.parts_of(weight, module).values()
        return [it for it in tensors if id(it) not in planned]

    def _place_weights(self) -> None:
        handover, found = self._handover, self.found
        for contents in found.components:
            for held in contents.quantized:
                quantized.place(held.tensor, held.owner, self.device.device)
        own = {id(it) for contents in found.components for it in contents.parts.values()}
        elsewhere = [tensor for tensor in found.unplanned if not self.device.holds(tensor)]
        earlier = find_earlier_views([*(weight.tensor for weight in found.weights), *elsewhere], own)
        # As `to(device)` does, the first move to a GPU parts a weight from its views.
        follows = self.device.device.type == "cpu" or not handover.is_first
        for weight in found.weights:
            views, strides = earlier.get(id(weight.tensor)), weight.tensor.stride()
            weight.adopt()
            weight.forgets_address = weight.name in handover.forget_address
            if views and follows and strides == weight.layout.strides:
                self.runner.homes.take_views(weight, views)
            if views and (views.has_others or not follows):
                handover.lent.add(id(weight.tensor))
            weight.is_lent = id(weight.tensor) in handover.lent
        self.device.empty_cache()  # the model may have been on the device
        self.runner.interpreter.set_up()
        along = [
            view for it in elsewhere if follows and id(it) in earlier for view in earlier[id(it)].movable
        ]
        move_together(elsewhere + along, partial(self.device.allocate, stream=COMPUTE))
        self.runner.watch_wrappers(True)
        self.runner.replacements.watch(found.roots)
        owners = self.runner.owners.by_tensor
        for contents in found.components:
            parts = ((name, map(id, held.parts.values())) for name, held in contents.held.items())
            self.weights_by_name.append(
                {name: [owners[it] for it in ids if it in owners] for name, ids in parts}
            )
            contents.forget_tensors()

    def _start_fetching(self, pins: bool) -> None:
        handover = self._handover
        if handover.pinned:
            self.device.wait_until_idle()
            handover.pinned.keep_for(self.found.weights)
        for layer in self.fetcher.layers if pins else ():
            handover.pinned = handover.pinned or PinnedHomes(self.device.device)
            handover.pinned.pin(layer.all_weights())
        self.runner.interpreter.pool = self.fetcher.pool
        self.fetcher.mover.set_up()

    def _add_hooks(self, lowered: Json, program: Program) -> None:
        followed: set[int] = set()
        for index, root in enumerate(self.found.roots):
            sites, whole = (
                Sites(index, lowered, program, self.found, self.runner.owners, self.fetcher),
                region_of(root),
            )
            if sites.is_resident and not self.runner.plans_again:
                for site in sites.by_method.values():
                    handler = partial(self._on_resident_call, site)
                    self._hooks.append(
                        Hook(site.module, site.method, handler, only_with_grad=not site.casting)
                    )
                continue
            followed.add(index)
            if self.runner.plans_again:
                sites.add_containers()
            if whole and sites.is_resident:
                sites.by_method[id(whole.module), "forward"].regions = [whole]
            elif whole and program.stages:
                name = lowered["components"][index]["name"]
                self.runner.warn(
                    f"compiled {name}",
                    f"{name} is compiled as a whole and its weights move, so it runs eagerly; compile "
                    "its blocks, as compile_repeated_blocks() does",
                )
            for key, site in sites.by_method.items():
                if whole and sites.is_resident and site.casting:
                    continue
                self._sites[index, *key] = site
                places = [(it.holder, it.attribute) for it in site.regions] or [(site.module, site.method)]
                self._hooks += [Hook(*place, partial(self._on_call, site)) for place in places]
        self.runner.expect(followed, {it.marker for it in self._sites.values() if it.marker is not None})

    def _on_call(self, site: Site, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Json) -> Any:
        if self.runner.is_in_call():
            return self._inside_pass(site, method, args, kwargs)
        return self._start_pass(Invocation(site, method, args, kwargs))

    def _on_resident_call(
        self, site: Site, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Json
    ) -> Any:
        """What `backward` does must not depend on how much memory the plan had."""
        with refusing_backward():
            return self._call(site, method, args, kwargs)

    def _inside_pass(
        self, site: Site, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Json
    ) -> Any:
        if site.marker is None:
            return self._call(site, method, args, kwargs)
        self.runner.reach((site.marker, False))
        result = self._call(site, method, args, kwargs)
        self.runner.reach((site.marker, True))
        return result

    def _call(self, site: Site, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Json) -> Any:
        if site.fetches:
            return self._fetch(site, 0, method, *args, **kwargs)
        return self._run(site, method, args, kwargs)

    def _fetch(self, site: Site, done: int, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if done == len(site.fetches):
            return self._run(site, method, args, kwargs)
        return site.fetches[done](partial(self._fetch, site, done + 1, method), args, kwargs)

    def _run(self, site: Site, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Json) -> Any:
        if site.compared:
            with self.runner.interpreter.comparing(site.compared):
                return self._run_module(site, method, args, kwargs)
        return self._run_module(site, method, args, kwargs)

    def _run_module(self, site: Site, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Json) -> Any:
        if site.ordinary is not None:
            return self.runner.run_compiled(site.ordinary, method, args, kwargs)
        if site.casting:
            with cast_copies(site.module, site.casting):
                return method(*args, **kwargs)
        if site.unseen:
            with self.runner.loans.holding(site.unseen):
                return method(*args, **kwargs)
        return method(*args, **kwargs)


def _tensors_sharing_memory(weights: list[Weight]) -> list[Tensor]:
    """Those of the weights that have views, as `state_dict` gives them of residents, and the views."""

    def has_views(weight: Weight) -> bool:
        slot = weight.slot
        return slot.users() > 1 if slot and slot.holds(weight.tensor) else is_shared(weight.tensor)

    viewed = [weight.tensor for weight in weights if has_views(weight)]
    slots = {id(weight.slot.tensor) for weight in weights if weight.slot}
    views = tensors_on(set(map(storage_key, viewed))) if viewed else []
    return viewed + [it for it in views if id(it) not in slots]
