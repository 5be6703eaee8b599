"""Runs a policy through one component's passes, and writes down its moves for the core."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from offsim.errors import InputError

if TYPE_CHECKING:
    from offsim.policies.policy import Policy

# As in schedules/policies/scripted.hpp.
UPLOAD, WAIT, DROP, COPY_BACK, RUN_ON_CPU = range(5)
MOST_STREAMS = 64
NO_STATE_KEY = object()
Move = tuple[int, int, int, int, bool]  # call, kind, unit, stream, blocking
Script = tuple[list[Move], list[tuple[Move, ...]], list[int], bool]


@dataclass(frozen=True, slots=True)
class Unit:
    """Weights that move together."""

    index: int
    name: str
    bytes: int
    layer: int = -1  # of an expert: which layer of experts it belongs to, and its number there
    expert: int = -1

    def __hash__(self) -> int:
        return self.index

    def __index__(self) -> int:
        return self.index


def checked_index(units: Sequence[Unit], unit: Unit) -> int:
    if type(unit) is not Unit or not 0 <= unit.index < len(units):
        raise TypeError(f"{unit!r} is not one of self.units")
    return unit.index


def check_stream(stream: int) -> None:
    if stream != 0 and stream not in range(MOST_STREAMS):
        raise ValueError(f"stream is {stream!r}; give a whole number below {MOST_STREAMS}")


class Turn:
    """`calls` has, for each distinct pass, u where unit u is entered and ~u where it is left.

    `choices` has, for each such pass and each call of a layer in it, the tokens of each expert entered.
    """

    def __init__(
        self,
        component: str,
        names: list[str],
        sizes: list[int],
        calls: list[list[int]],
        passes: list[int],
        experts: Sequence[tuple[int, int]] = (),
        choices: Sequence[list[list[int]]] = (),
    ) -> None:
        self.component = component
        self.units = tuple(
            Unit(index, name, size, *(experts[index] if experts else ()))
            for index, (name, size) in enumerate(zip(names, sizes, strict=True))
        )
        self._choices = choices
        self._chosen: Mapping[Unit, int] = {}  # only during `route`
        self.present: set[int] = set()
        self._calls = calls
        self._passes = passes
        self._pass, self._call = 0, -1
        self._moves: list[Move] = []
        self._looked_ahead = False

    def index_of(self, unit: Unit) -> int:
        return checked_index(self.units, unit)

    def move(self, kind: int, unit: Unit, stream: int = 0, blocking: bool = False) -> int:
        index = self.index_of(unit)
        check_stream(stream)
        if kind == RUN_ON_CPU and unit not in self._chosen:
            raise ValueError(f"run_on_cpu({unit.name}): call it in route, with one of the chosen experts")
        self._moves.append((self._call, kind, index, int(stream), bool(blocking)))
        return index

    def upcoming(self) -> Iterator[Unit]:
        self._looked_ahead = True
        rest = self._calls[self._passes[self._pass]][self._call + (not self._chosen) :]
        later = (self._calls[self._passes[index]] for index in range(self._pass + 1, len(self._passes)))
        calls = itertools.chain(rest, itertools.chain.from_iterable(later))
        return (self.units[call] for call in calls if call >= 0)

    def play(self, original: Policy, is_stopped: Callable[[], bool]) -> Script | None:
        policy = copy.deepcopy(original)
        object.__setattr__(policy, "_offsim_turn", self)  # a frozen dataclass is a policy too
        policy.set_up()
        set_up = self._moves
        hooks = [
            [
                (policy.enter, self.units[call]) if call >= 0 else (policy.leave, self.units[~call])
                for call in calls
            ]
            for calls in self._calls
        ]
        distinct: dict[tuple[Move, ...], int] = {}
        played: list[int] = []
        starts: dict[Hashable, int] = {}
        has_skipped = False
        while len(played) < len(self._passes):
            if is_stopped():
                return None
            if repeats := self._repeats(policy, starts, played):
                played += repeats
                has_skipped = True
                continue
            self._pass, self._moves = len(played), []
            routed = self._routed(self._passes[self._pass])
            for call, (hook, unit) in enumerate(hooks[self._passes[self._pass]]):
                self._call = call
                if call in routed:
                    self._chosen = routed[call]
                    policy.route(dict(self._chosen))
                    self._chosen = {}
                hook(unit)
            played.append(distinct.setdefault(tuple(self._moves), len(distinct)))
        if has_skipped and self._looked_ahead:
            raise InputError(
                f"{type(policy).__name__} looks ahead, so its passes differ; remove its state_key"
            )
        return set_up, list(distinct), played, self._looked_ahead

    def _routed(self, distinct_pass: int) -> dict[int, dict[Unit, int]]:
        """Each router's choice, by the position of the call that follows it."""
        routed, first = {}, 0
        for tokens in self._choices[distinct_pass] if self._choices else ():
            entered = self._calls[distinct_pass][first : first + 2 * len(tokens) : 2]
            routed[first] = {self.units[call]: count for call, count in zip(entered, tokens, strict=True)}
            first += 2 * len(tokens)
        return routed

    def _repeats(self, policy: Policy, starts: dict[Hashable, int], played: list[int]) -> list[int]:
        """The whole cycles from here on that repeat the passes since the policy was last in this state."""
        if self._looked_ahead or (key := policy.state_key()) is NO_STATE_KEY:
            return []
        now, passes = len(played), self._passes
        state = (key, passes[now], frozenset(self.present))
        earlier, starts[state] = starts.get(state), now
        if earlier is None:
            return []
        end, period = now, now - earlier
        while end < len(passes) and passes[end] == passes[end - period]:
            end += 1
        return played[earlier:] * ((end - now) // period)
