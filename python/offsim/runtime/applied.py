"""The object that `offsim.apply` returns."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from offsim.errors import InputError, PlanWarning
from offsim.options import Schedule, Source
from offsim.recorder.inventory import without_compile_wrapper
from offsim.runtime.device import MIB, choose_device
from offsim.runtime.hooks import refuse_copying, regions_below
from offsim.runtime.installation import Installation
from offsim.runtime.matching import APPLIED_ATTRIBUTE, match, members_of
from offsim.runtime.plan_source import PlanSource


class Applied:
    """A plan that runs on a model until `remove`, or until the end of a `with` block."""

    def __init__(
        self,
        model: object,
        plan: Schedule,
        device: torch.device | str | int | None,
        steps: int | None,
        workload: Source | None,
    ) -> None:
        members_of(model)
        self.device = choose_device(device)
        self._model = model
        self._source = PlanSource(plan, steps, workload)
        self._roots: list[nn.Module] = []
        self._installation: Installation | None = None
        self._install()

    @property
    def pinned_bytes(self) -> int:
        """The page-locked memory that holds weights. Staging blocks are PyTorch's, and not counted."""
        return self._installation.device.pinned_bytes if self._installation else 0

    @property
    def on_demand_bytes(self) -> int:
        """Uploaded outside the plan so far, because the model departed from the recording."""
        return self._installation.runner.loans.uploaded_bytes if self._installation else 0

    def remove(self) -> None:
        """Leaves the model with no hooks, and its weights in ordinary memory on the CPU."""
        if self._installation and self._installation.runner.is_in_call():
            raise InputError("the plan cannot be removed while the model runs; do that after its call")
        installation, self._installation = self._installation, None
        while self._roots:
            attributes = vars(self._roots.pop())
            del attributes[APPLIED_ATTRIBUTE], attributes["_apply"], attributes["__reduce_ex__"]
        if installation:
            installation.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        state = f"on {self.device}" if self._installation else "removed"
        return f"<a plan for {type(self._model).__name__}, {state}>"

    def _install(self) -> Installation:
        lowered = self._source.lowered(whole=[])
        found = match(self._model, lowered)
        regions = [region for root in found.roots for region in regions_below(root)]
        compiled = {id(region.module) for region in regions}
        whole = [
            f"{component['name']}/{lowered['modules'][module]}"
            for component in lowered["components"]
            for module in component["modules"]
            if id(found.modules.get(module)) in compiled
        ]
        if whole:
            lowered = self._source.lowered(whole)
        if growth := lowered["buffer_growth_bytes"]:
            _warn(
                f"the plan's buffer cannot hold a whole compiled block, so it grows by {growth / MIB:.1f} "
                f"MiB, and {lowered['newly_streamed_bytes'] / MIB:.1f} MiB more are streamed; the prediction "
                "no longer holds. Plan with compile='regional'"
            )
        if found.left_out:
            _warn(f"the plan does not cover {', '.join(found.left_out)}; move them to {self.device} yourself")
        installation = self._installation = Installation(
            lowered, found, regions, self.device, self._reinstall
        )
        self._roots = list(dict.fromkeys(map(without_compile_wrapper, found.roots)))
        for root in self._roots:
            guards = {"_apply": partial(self._convert, root), "__reduce_ex__": refuse_copying}
            vars(root).update({APPLIED_ATTRIBUTE: self, **guards})
        return installation

    def _reinstall(self) -> Installation:
        self.remove()
        try:
            return self._install()
        except InputError as error:
            raise InputError(
                f"the model's modules have changed, so its plan was removed and it is on the CPU: {error}"
            ) from None

    def _convert(self, root: nn.Module, convert: Callable[[Tensor], Tensor], **options: Any) -> nn.Module:
        """Stands in for Module._apply, behind `to`, `cpu` and `half`. It allows casts, not moves."""
        probe = torch.empty(0, device=self.device)
        if convert(probe).device != probe.device:
            raise InputError("a plan places this model's weights; call offsim.remove(model) to move it")
        type(root)._apply(root, convert, **options)
        if self._installation:
            self._installation.follow_cast(root)
        return root


def remove(model: object) -> None:
    roots = map(without_compile_wrapper, members_of(model).values())
    plans = [vars(root)[APPLIED_ATTRIBUTE] for root in roots if APPLIED_ATTRIBUTE in vars(root)]
    if not plans:
        raise InputError(f"this {type(model).__name__} runs no plan; pass what offsim.apply was given")
    for applied in plans:
        applied.remove()


def _warn(message: str) -> None:
    warnings.warn(message, PlanWarning, stacklevel=5)
