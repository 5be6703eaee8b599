"""Makes a plan for the recorded passes, with as much room for their growth as the memory allows."""

import warnings
from dataclasses import dataclass, field

from offsim.calls import call
from offsim.errors import NoPlanError, PlanWarning
from offsim.files import Json
from offsim.options import Source
from offsim.results import Plan
from offsim.runtime.automatic import plan_cache
from offsim.runtime.automatic.limits import Limits
from offsim.runtime.automatic.live_workload import LiveWorkload, Tables
from offsim.runtime.automatic.recordings import GROWTH_SHARES, RecordedPass, Recordings


@dataclass
class Decision:
    """What was decided for some recorded passes. With no plan, they run on demand."""

    growth: dict[RecordedPass, float] = field(default_factory=dict)  # what it allows their activations
    plan: Plan | None = None
    workload: LiveWorkload | None = None
    request: Json | None = None  # all that the plan depends on
    runs: list[tuple[RecordedPass, int]] = field(default_factory=list)  # the passes that it expects


class Decider:
    def __init__(self, limits: Limits, recordings: Recordings, steps: int) -> None:
        self._limits, self._recordings, self._steps = limits, recordings, steps
        self.latest = Decision()

    def decide(self, tables: Tables, needed: RecordedPass | None = None, input_bytes: int = 0) -> Decision:
        """While no plan is on the model. `needed` is about to run, and its inputs are on the device."""
        memory = self._limits.memory(tables.staying_bytes, input_bytes)
        self._recordings.on_demand_bytes = None
        # With no room for its cache, each token would be recorded and planned for.
        for share in GROWTH_SHARES[:-1] if needed and needed.has_cache else GROWTH_SHARES:
            self._recordings.growth_share = share
            runs = self._recordings.expected(tables.fingerprints, self._steps, repeats_last=needed is None)
            growth = {recorded: self._recordings.growth_allowed(recorded) for recorded, _ in runs}
            try:
                self.latest = self._plan(tables, runs, growth, memory)
                return self.latest
            except NoPlanError as error:
                reason = str(error)
            if needed:
                self._recordings.forget_others(needed)
        if needed:
            self._limits.require(needed.least_bytes + tables.staying_bytes, "this call")
            warnings.warn(
                f"{reason}. Weights are uploaded on demand, which is slow", PlanWarning, stacklevel=2
            )
        self._recordings.growth_share = GROWTH_SHARES[0]
        if given := self._limits.given_memory:  # a call that may exceed it is recorded, which checks it
            self._recordings.on_demand_bytes = given - self._limits.context_bytes - tables.staying_bytes
        self.latest = Decision({it: self._recordings.growth_allowed(it) for it in growth})
        return self.latest

    def _plan(
        self,
        tables: Tables,
        runs: list[tuple[RecordedPass, int]],
        growth: dict[RecordedPass, float],
        memory: int | None,
    ) -> Decision:
        if not runs:
            return Decision()
        if memory is not None:
            memory -= max(*map(tables.unchosen_bytes, growth), *map(tables.passing_bytes, growth))
            memory -= max(tables.snapshot_bytes[it.form.component] for it in growth)
            if memory <= self._limits.context_bytes:
                raise NoPlanError("the device has no memory to spare")
        workload, options = (
            tables.workload(runs, growth),
            self._limits.options(memory) | tables.routing(growth),
        )
        request = {"workload": workload.document, **options, "machine": self._limits.machine}
        plan = self.latest.plan if request == self.latest.request else plan_cache.load_plan(request)
        if plan is None:
            plan = own_plan(workload, options)
            plan_cache.store_plan(request, plan)
        return Decision(growth, plan, workload, request, runs)


def own_plan(workload: Source, options: Json) -> Plan:
    """Never another runtime's policy, under which `apply` would not take the RAM that was predicted."""
    answer = call("plan", {"workload": workload, "frontier": 0, "progress": False, **options}, ["own"])
    if not answer.passed:
        raise NoPlanError(answer.fields["reason"])
    plan = Plan(*answer)
    plan.text = answer.values.plan_file().decode()
    return plan
