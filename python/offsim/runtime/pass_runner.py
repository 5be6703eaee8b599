"""Follows the model's calls through the Program, and keeps them right when they leave it."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from offsim.errors import PlanWarning
from offsim.runtime.device import Device
from offsim.runtime.interpreter import Interpreter
from offsim.runtime.pass_selector import PassSelector
from offsim.runtime.program import BEGIN, END, Action, Marker, Program, Routine, without_wasted_uploads
from offsim.runtime.weights import Weight

ON_DEMAND = "The result is right, but weights are uploaded on demand, which is slower than predicted"


class PassRunner:
    """A routine always runs whole and in order, so the hazard check holds whatever the model calls."""

    def __init__(
        self, program: Program, weights: list[Weight], device: Device, module_names: list[str]
    ) -> None:
        self.interpreter = Interpreter(program, weights, device, self.warn)
        self.on_demand_bytes = 0
        self._program = program
        self._weights = {id(weight.tensor): weight for weight in weights}
        self._module_names = module_names
        self._selector = PassSelector([])
        self._steps_of: dict[Routine, list[tuple[Marker, list[Action]]]] = {}
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        self._caller: int | None = None  # the thread that is in a call
        self._previous: Routine | None = None
        self._is_fresh = True  # nothing has run since the set-up
        self._is_stale = False  # what was uploaded cannot be trusted
        self._steps: list[tuple[Marker, list[Action]]] = []
        self._done = 0
        self._is_unplanned = False  # the plan has no such call
        self._borrowed: list[Weight] = []

    def expect(self, components: set[int], modules: set[int]) -> None:
        """Names what has hooks. The markers of other modules have no actions."""
        self._selector = PassSelector([it for it in self._program.stages if it.component in components])
        for routine in self._program.routines:
            steps = [it for it in routine.steps if it[0][0] in modules or it[0] in (BEGIN, END)]
            self._steps_of[routine] = steps

    def is_in_call(self) -> bool:
        return self._caller == threading.get_ident()

    def warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, PlanWarning, stacklevel=2)

    def run_pass(self, component: int, entry: str, label: str, call: Callable[[], Any]) -> Any:
        # A graph would save weights whose memory is overwritten before the backward pass reads it.
        with self._lock, torch.no_grad():
            try:
                self._caller = threading.get_ident()
                routine = self._begin(component, entry, label)
                result = call()
                if routine:
                    self.reach(END)
                    self._previous = routine
                self._give_back()
                return result
            except BaseException:
                self._is_stale = True
                self._selector.restart()
                raise
            finally:
                self._caller, self._steps, self._is_unplanned = None, [], False

    def _begin(self, component: int, entry: str, label: str) -> Routine | None:
        self.interpreter.follow_current_stream()
        routine, in_order = self._selector.advance(component, entry)
        if routine is None:
            self._is_unplanned = True
            self.warn(label, f"the plan has no call of {label}. {ON_DEMAND}")
            if self._is_stale:
                self.interpreter.release_all()
            return None
        if not in_order:
            self.warn(label, f"{label} is called out of the recorded order of stages, which costs uploads")
        if self._previous is None:
            follows = self._is_fresh and routine.before == self._program.start
        else:
            follows = self._selector.are_neighbours(self._previous, routine)
        if self._is_stale or not follows:
            self.interpreter.reach(routine.before, reload=self._is_stale)
        self._is_fresh = self._is_stale = False
        self._steps, self._done = self._steps_of[routine], 0
        self.reach(BEGIN)
        return routine

    def reach(self, marker: Marker) -> None:
        if self._borrowed:
            self._give_back()
        steps, done = self._steps, self._done
        if not steps:
            return
        if steps[done][0] == marker:
            self._done += 1
            self.interpreter.run(steps[done][1])
            return
        self._note_departure(f"{self._describe(marker)} came in place of {self._describe(steps[done][0])}")
        ahead = next((index for index in range(done, len(steps)) if steps[index][0] == marker), None)
        if ahead is not None:
            self._done = ahead + 1
            skipped = [action for _, actions in steps[done : ahead + 1] for action in actions]
            self.interpreter.run(without_wasted_uploads(skipped))

    def run_whole(self, weights: list[Weight], call: Callable[[], Any]) -> Any:
        """Compiled code must find all its weights on the device, or a guard fails."""
        away = [weight for weight in weights if weight.is_away()]
        self._borrow(away)
        result = call()
        for weight in away:
            self.interpreter.release(weight)
        return result

    def trap(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs a PyTorch function on weights that are away."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        weights = [self._weights[key] for key in dict.fromkeys(map(id, tensors)) if key in self._weights]
        if self.is_in_call():
            self._give_back()
            self._borrowed = [weight for weight in weights if weight.is_away()]
            self._borrow(self._borrowed)
            return func(*args, **kwargs)
        with self._lock:
            away = [weight for weight in weights if weight.is_away()]
            others = [it for it in tensors if not any(it is weight.tensor for weight in away)]
            if not all(tensor.is_cpu for tensor in others):
                self.interpreter.follow_current_stream()
                return self.run_whole(away, lambda: func(*args, **kwargs))
            versions = [weight.version() for weight in away]
            result = func(*args, **kwargs)  # as state_dict() does: the host's copy serves
            self._is_stale |= versions != [weight.version() for weight in away]
            return result

    def _borrow(self, weights: list[Weight]) -> None:
        for weight in weights:
            self._note_departure(f"{weight.name} is read where the plan does not have it")
            self.interpreter.borrow(weight)
            self.on_demand_bytes += weight.nbytes

    def _note_departure(self, how: str) -> None:
        if not self._is_unplanned:
            self.warn("order", f"the call order departs from the recording: {how}. {ON_DEMAND}")

    def _give_back(self) -> None:
        borrowed, self._borrowed = self._borrowed, []
        for weight in borrowed:
            self.interpreter.release(weight)

    def _describe(self, marker: Marker) -> str:
        module, is_exit = marker
        if marker == END:
            return "the end of the pass"
        return f"the {'end' if is_exit else 'call'} of {self._module_names[module] or 'the model'}"
