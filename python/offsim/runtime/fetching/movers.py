"""What decides which units the pool holds: nothing, the core's cache, or a policy's own code."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from offsim.errors import InputError
from offsim.policies.policy import Policy
from offsim.policies.turn import COPY_BACK, DROP, RUN_ON_CPU, UPLOAD, WAIT, Unit, check_stream, checked_index
from offsim.runtime.fetching.pool import Key, Pool

Loads = Mapping[int, int]  # the tokens of each chosen expert, the lowest expert first


class Mover:
    """This one keeps nothing, so each unit is uploaded for its call."""

    is_planned = False  # such an upload is part of a plan
    follows_idle_calls = False  # of an expert that is given no token

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.on_cpu: set[Key] = set()  # for their next call
        self.is_in_prompt = False

    def set_up(self) -> None: ...
    def route(self, layer: int, loads: Loads, tokens: int) -> None: ...
    def enter(self, key: Key) -> None: ...
    def leave(self, key: Key) -> None: ...


class CacheMover(Mover):
    """The simulator's own cache decides, so the same routing moves the same bytes."""

    is_planned = True

    def __init__(self, schedule: str, pool: Pool) -> None:
        from offsim.native import core

        super().__init__(pool)
        sizes = [[sum(layer.sizes(unit)) for unit in range(len(layer.weights))] for layer in pool.layers]
        self._new_cache = partial(core.ExpertCache, os.fsencode(schedule), sizes)
        self._cache = self._new_cache()
        self._is_in_step = True  # the pool holds what the cache takes it to

    def set_up(self) -> None:
        self.pool.reserve(self._cache.capacity_bytes)

    def route(self, layer: int, loads: Loads, tokens: int) -> None:
        if not self._is_in_step:  # after an interrupt, or an upload that failed
            self.pool.drop_all()
            self._cache = self._new_cache()
        self._is_in_step = False
        evicted, admitted, on_cpu = self._cache.look_up(layer, list(loads.items()), tokens, self.is_in_prompt)
        for key in evicted:
            self.pool.drop(key)
        for expert in admitted:
            self.pool.upload((layer, expert))
        self._is_in_step = True
        self.on_cpu.update((layer, expert) for expert in on_cpu)


class PolicyMover(Mover):
    """It is the policy's `Turn`. A unit that the policy forgets to upload or to wait for still runs right."""

    follows_idle_calls = True

    def __init__(self, policy: Policy, warn: Callable[[str, str], None], pool: Pool) -> None:
        super().__init__(pool)
        self._policy, self._warn, self.component = copy.deepcopy(policy), warn, "model"
        self._units: dict[Key, Unit] = {}
        for layer in pool.layers:
            names = list(layer.members) or [f"{layer.name}.{it}" for it in range(len(layer.weights))]
            for number, name in enumerate(names):
                place = (-1, -1) if layer.module is None else (layer.index, number)
                self._units[layer.index, number] = Unit(
                    len(self._units), name, sum(layer.sizes(number)), *place
                )
        self.units, self._keys = tuple(self._units.values()), list(self._units)
        self.present: set[int] = set()
        self._chosen: dict[Unit, int] = {}  # only during `route`
        object.__setattr__(self._policy, "_offsim_turn", self)

    def set_up(self) -> None:
        self._policy.set_up()

    def route(self, layer: int, loads: Loads, tokens: int) -> None:
        self._chosen = {self._units[layer, expert]: count for expert, count in loads.items()}
        try:
            self._policy.route(dict(self._chosen))
        finally:
            self._chosen = {}

    def enter(self, key: Key) -> None:
        unit = self._units[key]
        self._policy.enter(unit)
        place = self.pool.held.get(key)
        if key not in self.on_cpu and (place is None or place.arrival):
            mistake = "upload" if place is None else "wait for"
            name = type(self._policy).__name__
            self._warn(
                mistake, f"{name} does not {mistake} {unit.name} before it runs, so that was done for it"
            )

    def leave(self, key: Key) -> None:
        self._policy.leave(self._units[key])

    def index_of(self, unit: Unit) -> int:
        return checked_index(self.units, unit)

    def move(self, kind: int, unit: Unit, stream: int = 0, blocking: bool = False) -> int:
        key = self._keys[self.index_of(unit)]
        check_stream(stream)
        if kind == UPLOAD:
            self.pool.upload_beside(key, int(stream), blocking)
        elif kind == WAIT:
            self.pool.ready(key)
        elif kind in (DROP, COPY_BACK):  # the host keeps its copy
            self.pool.drop(key)
        elif kind == RUN_ON_CPU:
            if unit not in self._chosen:
                raise ValueError(f"run_on_cpu({unit.name}): call it in route, with one of the chosen experts")
            self.on_cpu.add(key)
        return unit.index

    def upcoming(self) -> Iterator[Unit]:
        raise InputError(
            f"{type(self._policy).__name__} looks ahead, and a running model does not know its later calls; "
            "give offsim.apply a recording of them as the workload"
        )
