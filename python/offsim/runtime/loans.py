"""Weights that a pass needs where the plan does not have them, and how long they stay on the device."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from offsim.recorder.tensors import tensors_in
from offsim.runtime.addresses import AddressUse, Token
from offsim.runtime.functions import Call
from offsim.runtime.interpreter import Interpreter
from offsim.runtime.slots import storage_key
from offsim.runtime.tensor_classes import run_on_bound
from offsim.runtime.weights import Owners, Weight

_MODULE_CALL = nn.Module._call_impl.__code__
_PASS = nn.Module()  # stands for a pass that was not started by calling a module, as `vae.decode` is


class Loans:
    """A loan ends at the next operation, unless the model may have the weight's address.

    Then it lasts until the module that was running returns, and for as long as the model has the address. A
    kernel such as Triton's takes the addresses of all its arguments before it starts, and nothing tells when
    it does.
    """

    def __init__(
        self, interpreter: Interpreter, owners: Owners, note_departure: Callable[[Weight], None]
    ) -> None:
        self._interpreter, self._owners, self._note_departure = interpreter, owners, note_departure
        self.holders: dict[Weight, list[nn.Module]] = {}  # the calls that each loan must outlast
        self._in_use: list[Weight] = []  # see `holding`

    def borrow(self, weight: Weight) -> None:
        self._note_departure(weight)
        self._interpreter.borrow(weight)
        self.holders[weight] = []

    @contextmanager
    def holding(self, weights: list[Weight]) -> Iterator[None]:
        """For code that uses these weights with no report."""
        count = len(self._in_use)
        self._in_use += weights
        try:
            if self.holders:
                self.end_finished()
            for weight in weights:
                if weight.is_away():
                    self.borrow(weight)
            yield
        finally:
            del self._in_use[count:]

    def run(self, call: Call, weights: list[Weight]) -> Any:
        self.end_finished(besides=weights)
        for weight in weights:
            if weight.is_away():
                self.borrow(weight)
        result = run_on_bound(call)
        # Other views have a class that reports when their address is taken.
        plain = [tensor for tensor in tensors_in(result) if type(tensor) is Tensor]
        for weight in weights:
            if weight in self.holders and weight.slot and any(map(weight.slot.holds, plain)):
                self._hold(weight)
        return result

    def give_address(self, tensor: Tensor, method: str) -> tuple[Weight, Token] | None:
        """The weight that `tensor` is or views, if that may now be written without a sign."""
        module, weight = next(_running_modules()), self._owners.by_slot.get(storage_key(tensor))
        if weight is None or weight.slot is None or _is_in_operator():
            return None
        # The plan reuses a slot only where a module is entered or left.
        is_brief = weight.forgets_address and method == "data_ptr" and not module._modules
        if not weight.slot.is_private and (module is _PASS or not is_brief):
            self._interpreter.take_back(weight)
            if weight.is_fixed:
                return None
            self.borrow(weight)
        if weight.slot.is_private:
            self._hold(weight)
        self._interpreter.take_snapshot(weight)
        weight.address_uses.append(AddressUse(token := Token(), module))
        return weight, token

    def end_finished(self, besides: Sequence[Weight] = ()) -> None:
        running = set(_running_modules()) if any(self.holders.values()) else set()
        for weight, holders in list(self.holders.items()):
            is_viewed = weight.slot is not None and weight.slot.users() > 1
            is_used = weight in besides or weight in self._in_use or not running.isdisjoint(holders)
            if not (is_used or is_viewed or any(use.is_held() for use in weight.address_uses)):
                self._end(weight)

    def end_all(self) -> None:
        for weight in list(self.holders):
            self._end(weight)

    def _end(self, weight: Weight) -> None:
        del self.holders[weight]
        self._interpreter.release(weight)

    def _hold(self, weight: Weight) -> None:
        self.holders.setdefault(weight, []).append(next(_running_modules()))


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _running_modules() -> Iterator[nn.Module]:
    """The innermost first. The stack tells, since a hook on every module would slow every pass."""
    yield from (frame.f_locals["self"] for frame in _frames() if frame.f_code is _MODULE_CALL)
    yield _PASS


def _is_in_operator() -> bool:
    """A registered operator declares what it writes, and is done with an address when it returns."""
    for frame in _frames():
        if frame.f_code is _MODULE_CALL:
            break
        if frame.f_code.co_name == "__torch_dispatch__" or frame.f_globals is vars(torch._ops):
            return True
    return False
