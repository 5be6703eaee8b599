"""Follows the model's calls through the Program, and keeps them right when they leave it."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from offsim.errors import PlanWarning
from offsim.files import Json
from offsim.recorder.tensors import tensors_in
from offsim.runtime.addresses import Token
from offsim.runtime.casting import without_cached_casts
from offsim.runtime.data_attribute import watching_data
from offsim.runtime.device import Device
from offsim.runtime.functions import Call
from offsim.runtime.gradients import refusing_backward
from offsim.runtime.homes import Homes
from offsim.runtime.interpreter import Interpreter
from offsim.runtime.loans import Loans
from offsim.runtime.matching import Match
from offsim.runtime.pass_selector import PassSelector
from offsim.runtime.program import BEGIN, END, Action, Marker, Program, Routine, without_wasted_uploads
from offsim.runtime.quantized import class_of, is_wrapper
from offsim.runtime.replacements import Replacements
from offsim.runtime.slots import have_same_bytes, is_same_view, set_data
from offsim.runtime.tensor_classes import TensorClasses, make_ordinary
from offsim.runtime.weights import Owners, Weight

ON_DEMAND = "The result is right, but weights are uploaded on demand, which is slower than predicted"
CASTS = "cast", "resized"  # kinds of warning


class PassRunner:
    """A routine always runs whole and in order, so the hazard check holds whatever the model calls."""

    def __init__(self, program: Program, found: Match, device: Device, lowered: Json) -> None:
        self.lock = threading.RLock()
        self.classes, self.owners = TensorClasses(device.device, self), Owners()
        for weight in found.weights:
            weight.register(self.classes, self.owners)
        self.interpreter = Interpreter(program, found.weights, device, self.warn)
        self.loans = Loans(self.interpreter, self.owners, self._note_loan)
        self.homes = Homes(self.interpreter, device, self.classes, self.owners)
        self.replacements = Replacements(self.interpreter, self.homes, device, self.classes, self.owners)
        self.is_silent = False  # there is no prediction to depart from
        self.plans_again = False  # after a cast or another kind of call, so those need no warning
        self._wrapped = [
            it for contents in found.components for it in contents.quantized if is_wrapper(it.tensor)
        ]
        self._inner = {id(it.tensor): self._weights_among(list(it.parts.values())) for it in self._wrapped}
        self._program = program
        self._module_names: list[str] = lowered["modules"]
        self._component_names: list[str] = [component["name"] for component in lowered["components"]]
        self._selector = PassSelector([])
        self._steps_of: dict[Routine, list[tuple[Marker, list[Action]]]] = {}
        self._warned: set[str] = set()
        self._caller: int | None = None  # the thread that is in a call
        self._previous: Routine | None = None
        self._is_fresh = True  # nothing has run since the set-up
        self._is_stale = False  # what was uploaded cannot be trusted
        self._steps: list[tuple[Marker, list[Action]]] = []
        self._done = 0
        self._is_unplanned = False  # the plan has no such call

    def expect(self, components: set[int], modules: set[int]) -> None:
        """Names what has hooks. Other markers have no actions, unless the model has lost their module."""
        self._selector = PassSelector([it for it in self._program.stages if it.component in components])
        for routine in self._program.routines:
            steps = [it for it in routine.steps if it[1] or it[0][0] in modules or it[0] in (BEGIN, END)]
            self._steps_of[routine] = steps

    def watch_wrappers(self, watches: bool) -> None:
        for held in self._wrapped:
            kind = class_of(held.tensor)
            is_streamed = watches and not all(weight.is_fixed for weight in self._inner[id(held.tensor)])
            held.tensor.__class__ = self.classes.wrapper_class(kind) if is_streamed else kind

    def is_in_call(self) -> bool:
        return self._caller == threading.get_ident()

    def warn(self, kind: str, message: str) -> None:
        if kind not in self._warned and not self.is_silent and not (self.plans_again and kind in CASTS):
            self._warned.add(kind)
            warnings.warn(message, PlanWarning, stacklevel=2)

    def run_pass(self, component: int, entry: str, call: Callable[[], Any]) -> Any:
        with self.lock, refusing_backward(), watching_data(self), without_cached_casts():
            try:
                self.interpreter.follow_current_stream()
                self.replacements.follow(component)
                self.homes.review()
                self._set_caller(threading.get_ident())
                routine = self._begin(component, entry)
                result = call()
                if routine:
                    self.reach(END)
                    self._previous = routine
                self.loans.end_all()
                return result
            except BaseException:
                self._is_stale = True
                self._selector.restart()
                raise
            finally:
                self._set_caller(None)
                self._steps, self._is_unplanned = [], False

    def _set_caller(self, thread: int | None) -> None:
        self._caller = thread
        for weight in self.interpreter.bound:
            weight.set_in_pass(thread is not None)

    def _begin(self, component: int, entry: str) -> Routine | None:
        self.loans.end_all()  # of a pass that failed
        routine, in_order = self._selector.advance(component, entry)
        name = self._component_names[component]
        if routine is None:
            self._is_unplanned = True
            # An inner module with no hook starts a pass at each of its children that has one.
            kind = f"inside {name}" if "." in entry else f"{name}.{entry}"
            if not self.plans_again:
                self.warn(kind, f"the plan has no call of {name}.{entry}. {ON_DEMAND}")
            if self._is_stale:
                self.interpreter.release_all()
            return None
        if not in_order and not self.plans_again:
            label = f"{name}.{entry}"
            self.warn(label, f"{label} is called out of the recorded order of stages, which costs uploads")
        if self._previous is None:
            follows = self._is_fresh and routine.before == self._program.start
        else:
            follows = self._selector.are_neighbours(self._previous, routine)
        if self._is_stale or not follows or not self.interpreter.is_in_step:
            self.interpreter.reach(routine.before, reload=self._is_stale)
        self._is_fresh = self._is_stale = False
        self._steps, self._done = self._steps_of[routine], 0
        self.reach(BEGIN)
        return routine

    def reach(self, marker: Marker) -> None:
        if self.loans.holders:
            self.loans.end_finished()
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

    def run_compiled(
        self, held: list[Tensor], method: Callable[..., Any], args: tuple[Any, ...], kwargs: Json
    ) -> Any:
        """Compiled code must find ordinary tensors on the device, or a guard fails."""
        tensors = held + tensors_in([args, kwargs])
        with self.loans.holding(self._weights_among(tensors)), self._as_ordinary(tensors):
            return method(*args, **kwargs)

    def find_unseen_writes(self, weights: list[Weight]) -> None:
        for weight in weights:
            if weight in self.interpreter.bound and weight.snapshot is None and weight.slot and weight.home:
                with self.interpreter.unobserved():
                    if not have_same_bytes(weight.slot.bytes(), weight.home.bytes()):
                        torch.autograd.graph.increment_version(weight.tensor)

    @contextmanager
    def _as_ordinary(self, tensors: list[Tensor]) -> Iterator[None]:
        own = {*self.classes.ordinary, *self.classes.wrappers.values()}
        classes = [(tensor, type(tensor)) for tensor in tensors if type(tensor) in own]
        for tensor, _ in classes:
            tensor.__class__ = class_of(tensor)
        try:
            yield
        finally:
            for tensor, own_class in classes:
                owner = self.owners.by_tensor.get(id(tensor))
                if owner is None or owner in self.interpreter.bound:
                    tensor.__class__ = own_class

    def use_wrapper(self, call: Call, is_metadata: bool) -> Any:
        wrappers = [it for it in call.tensors() if type(it) in self.classes.wrappers.values()]
        weights = [weight for it in wrappers for weight in self._inner.get(id(it), ())]
        with self.lock, self._as_ordinary(wrappers):
            if is_metadata:
                return call.run()
            if not self.is_in_call():
                return self.homes.lend(weights, call)
            with self.loans.holding(weights):
                for weight in (it for tensor in call.written() for it in self._inner.get(id(tensor), ())):
                    torch.autograd.graph.increment_version(weight.tensor)
                return call.run()

    def is_streamed_memory(self, key: int | None) -> bool:
        return key in self.owners.by_slot

    def is_bound(self, tensor: Tensor) -> bool:
        return self.owners.by_tensor.get(id(tensor)) in self.interpreter.bound

    def use_away(self, call: Call) -> Any:
        if self.is_in_call():
            away = [tensor for tensor in call.tensors() if type(tensor) in self.classes.on_host]
            if len(weights := self._weights_among(away)) == len(away):
                return self.loans.run(call, weights)
        with self.lock:  # between passes, or through a view that was made then
            return self.homes.run(call)

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        with self.lock, torch._C.DisableTorchFunctionSubclass(), self.interpreter.unobserved():
            if is_same_view(tensor, value):  # how `weight.data += x` ends
                return
            if weight := self.owners.by_tensor.get(id(tensor)):
                self.replacements.assign(weight, value)
                return
            owner = self.owners.of(tensor)
            set_data(tensor, value)
            if owner:
                owner.views.pop(id(tensor), None)
            make_ordinary(tensor)

    def give_address(self, tensor: Tensor, method: str) -> Token | None:
        with self.interpreter.unobserved():
            given = self.is_in_call() and self.loans.give_address(tensor, method)
        if not given:
            return None
        self.warn(
            "address",
            f"the model takes the address of {given[0].name}, so the host waits to see whether such "
            "weights are written. The result is right, but slower than predicted; make them resident",
        )
        return given[1]

    def _weights_among(self, tensors: list[Tensor]) -> list[Weight]:
        return [weight for tensor in tensors if (weight := self.owners.by_tensor.get(id(tensor)))]

    def _note_loan(self, weight: Weight) -> None:
        if not weight.fits():
            self.warn("cast", f"{weight.name} no longer has the size that was planned for it. {ON_DEMAND}")
        elif weight.is_off_plan:
            self.warn("shared", f"{weight.name} can be written through memory that it shares. {ON_DEMAND}")
        else:
            self._note_departure(f"{weight.name} is read where the plan does not have it")

    def _note_departure(self, how: str) -> None:
        if not self._is_unplanned:
            self.warn("order", f"the call order departs from the recording: {how}. {ON_DEMAND}")

    def _describe(self, marker: Marker) -> str:
        module, is_exit = marker
        if marker == END:
            return "the end of the pass"
        return f"the {'end' if is_exit else 'call'} of {self._module_names[module] or 'the model'}"
