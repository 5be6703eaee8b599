"""Decides for each call whether to record it, to plan anew, or to follow the plan that is on the model."""

import warnings
from typing import Any

import torch

from offsim.errors import InputError, PlanWarning
from offsim.files import Json
from offsim.options import File, Size
from offsim.recorder.inventory import without_compile_wrapper
from offsim.results import Plan
from offsim.runtime.applied import Applied
from offsim.runtime.automatic import plan_cache
from offsim.runtime.automatic.call_shapes import CallShape, Switches, fingerprint, shape_of, tensors_of
from offsim.runtime.automatic.decisions import Decider, Decision
from offsim.runtime.automatic.first_pass import FirstPass
from offsim.runtime.automatic.limits import Limits
from offsim.runtime.automatic.live_workload import LiveWorkload, Tables, with_numbered_entries
from offsim.runtime.automatic.mapped_weights import MappedWeights
from offsim.runtime.automatic.recordings import Form, RecordedPass, Recordings
from offsim.runtime.contents import Contents, members_of
from offsim.runtime.device import describe_size, kernel_family
from offsim.runtime.fetching.fetcher import fetching_on_demand
from offsim.runtime.hooks import regions_below
from offsim.runtime.installation import Installation, Invocation
from offsim.runtime.matching import find_weights, refuse_offloaded, refuse_unmovable
from offsim.runtime.plan_source import PlanSource
from offsim.runtime.slots import storage_key, storage_of

ASSUMED_STEPS = 24  # of a repeated call, until a longer run of it has been seen
NOTHING_LEFT = (
    "Only the running layer's weights were on the device, so pass a smaller input or free other memory"
)


class AutomaticPlan(Applied):
    def __init__(
        self,
        model: object,
        device: torch.device | str | int | None,
        steps: int | None,
        memory: Size | None,
        ram: Size | None,
        machine: File | None = None,
    ) -> None:
        super().__init__(model, device)
        if steps is not None and (type(steps) is not int or steps < 1):
            raise InputError(f"steps is {steps!r}; give a whole number above zero")
        self._limits = Limits(self.device, memory, ram, machine)
        self._look_at_model()
        name, size = self._tables.largest_weight()
        self._limits.require(size + self._tables.staying_bytes, name)
        self._files = MappedWeights(None if self._limits.given_ram is None else plan_cache.plans_folder())
        self._recordings = Recordings(self._limits.memory())
        self._key = [kernel_family(self.device), self._tables.fingerprints]
        plan_cache.load_recordings(self._key, self._recordings)
        self._inherited = set(self._recordings.passes)  # the model's code may have changed since
        self._outdated: set[RecordedPass] = set()
        self._numbers: dict[Form, int] = {}
        self._decider = Decider(self._limits, self._recordings, steps or ASSUMED_STEPS)
        self._has_unplanned_recording = False
        self._last_component: str | None = None
        try:
            self._install_on_demand()
        except BaseException:
            self._take_off()
            raise

    @property
    def plan(self) -> Plan | None:
        with self._lock:
            is_idle = self._installation is not None and not self._installation.runner.is_in_call()
            if is_idle and self._has_unplanned_recording:
                self._decider.decide(self._tables)
                self._has_unplanned_recording = False
            return self._decider.latest.plan

    def as_recorded(self) -> tuple[LiveWorkload, Json]:
        """What the plan was made for, without its room for growth, and the options of its machine."""
        latest = self._decider.latest
        assert latest.plan is not None
        workload = self._tables.workload(latest.runs, dict.fromkeys(latest.growth, 1))
        return workload, self._limits.options(latest.plan["memory_bytes"]) | self._tables.routing(
            latest.growth
        )

    def device_blocks(self) -> list[torch.Tensor]:
        """What the plan has allocated just now."""
        return self._installation.runner.interpreter.blocks() if self._installation else []

    def remove(self) -> None:
        if self._installation and self._last_component is not None:
            plan_cache.store_recordings(self._key, self._recordings)
        super().remove()

    def _take_off(self, **options: Any) -> None:
        super()._take_off(to_file=self._files.take_from_device, **options)

    def _run(self, call: Invocation, installation: Installation) -> Any:
        site = installation.own_site(call.site)
        if site is None or ("." in site.entry and not site.module._modules):  # a lone layer needs no plan
            return installation.run(call, call.site.entry)
        component = list(self._components)[site.component]
        if self._has_changed(site.component, component, installation):
            return self._run(call, self._go_on_demand())
        self._last_component = component
        shape = shape_of(call.args, call.kwargs, self.device)
        by_size = self._switches[site.component].chosen_by_size(call.args, call.kwargs)
        form = Form(component, site.entry, shape.form + by_size)
        root = without_compile_wrapper(self._components[component].root)
        self._recordings.note_call(form, shape.sizes, generates=shape.has_cache or hasattr(root, "generate"))
        while True:
            recorded = self._recordings.find(form, self._tables.fingerprints[component], shape.sizes)
            if recorded is None or recorded in self._outdated:
                return self._record(call, form, shape, recorded)
            has_started = False
            try:
                if self._decision.growth.get(recorded, 0) < max(recorded.growth_to(shape.sizes), 1):
                    self._follow_new_plan(recorded, call)
                    continue  # it may have no room for growth
                has_started = True
                return self._run_planned(call, recorded)
            except torch.OutOfMemoryError as error:
                self._lower_limit(
                    error, not has_started or (recorded.is_repeatable and not shape.has_objects)
                )

    def _has_changed(self, index: int, component: str, installation: Installation) -> bool:
        if component != self._last_component:
            roots = {name: contents.root for name, contents in self._components.items()}
            if members_of(self._model) != roots:
                return True
        if installation.outlines[index].has_changed() or self._switches[index].has_changed():
            return True
        replacements = installation.runner.replacements
        with installation.runner.lock:
            replacements.follow(index)
        if replacements.changes == self._changes_seen[index]:
            return False
        self._changes_seen[index] = replacements.changes
        return fingerprint(self._components[component].root) != self._tables.fingerprints[component]

    def _record(self, call: Invocation, form: Form, shape: CallShape, outdated: RecordedPass | None) -> Any:
        installation = self._installation
        if installation is None or self._decision.plan:
            installation = self._go_on_demand()
        contents = self._components[form.component]
        first = FirstPass(contents, installation, call, self._limits, self._tables.staying_bytes)
        try:
            result = installation.run(call, form.entry, around=first.run)
        except torch.OutOfMemoryError as error:
            raise _out_of_memory(error, NOTHING_LEFT) from error
        # A first call may cast or repack weights, and later ones find them so.
        recorded = first.recording(form, fingerprint(contents.root), shape)
        self._handover.staying |= first.unfollowed
        is_new_kind = all(it.form != form for it in self._recordings.passes)
        if outdated:
            self._outdated.remove(outdated)
        is_partial = outdated and recorded.reads < outdated.reads  # as a step cache's hit is
        if not is_partial and contents.has_same_modules():
            self._recordings.add(recorded)
        if recorded.fingerprint != self._tables.fingerprints[form.component] or first.unfollowed:
            self._go_on_demand()
        if is_new_kind:
            plan_cache.store_recordings(self._key, self._recordings)
        self._has_unplanned_recording = True
        return result

    def _run_planned(self, call: Invocation, recorded: RecordedPass) -> Any:
        installation = self._installation
        assert installation is not None
        before = installation.device.on_demand_bytes
        result = installation.run(call, f"{recorded.form.entry}#{self._numbers.get(recorded.form)}")
        if self._decision.plan:
            if installation.runner.interpreter.kept:
                self._decision.growth.clear()  # the next plan counts them
            if recorded in self._inherited and installation.device.on_demand_bytes > before:
                self._inherited.remove(recorded)
                self._outdated.add(recorded)
        return result

    def _go_on_demand(self) -> Installation:
        """Takes every weight off the device, and looks at the model afresh."""
        self._take_off(is_final=False)
        return self._set_up()

    def _set_up(self) -> Installation:
        self._look_at_model()
        return self._install_on_demand()

    def _look_at_model(self) -> None:
        self._decision = Decision()
        self._components: dict[str, Contents] = {}
        for name, root in members_of(self._model).items():
            refuse_offloaded(name or "the model", root)
            self._components[name] = Contents(root)
            refuse_unmovable(name, self._components[name], self.device)
        self._tables = Tables(self._model, self._components, self._handover.staying)

    def _install_on_demand(self) -> Installation:
        installation = self._install(self._tables.on_demand(), is_on_demand=True)
        installation.runner.is_silent = True
        self._files.is_ram_short |= self._limits.is_ram_short(self._tables.movable_bytes)
        self._files.take_from_host(installation.found.weights)
        return installation

    def _install(self, lowered: Json, is_on_demand: bool = False) -> Installation:
        found = find_weights(self._components, lowered)
        fetching = fetching_on_demand(found) if is_on_demand else None
        self._switches = [Switches(root) for root in found.roots]
        self._changes_seen = [0] * len(found.roots)
        installation = Installation(
            lowered, found, self.device, self._start_pass, self._handover, True, fetching
        )
        return self._put_on(installation)

    def _follow_new_plan(self, recorded: RecordedPass, call: Invocation) -> None:
        self._go_on_demand()
        # By their storages, as in the recording: an expanded mask takes far less than its elements.
        inputs = (it for it in tensors_of(call.args, call.kwargs) if it.get_device() >= 0)
        sizes = {key: storage_of(it).nbytes() for it in inputs if (key := storage_key(it))}
        decision = self._decider.decide(self._tables, recorded, sum(sizes.values()))
        self._has_unplanned_recording = False
        plan_cache.store_recordings(self._key, self._recordings)
        if decision.plan and decision.workload:
            for each in decision.growth:
                self._numbers.setdefault(each.form, len(self._numbers))
            lowered = PlanSource(decision.plan, None, None).lowered(self._compiled_blocks())
            self._take_off(is_final=False)
            try:
                self._look_at_model()
                self._install(with_numbered_entries(lowered, decision.workload, self._numbers))
            except BaseException:
                self._go_on_demand()
                raise
        self._decision = decision

    def _compiled_blocks(self) -> list[str]:
        return [
            f"{name or 'model'}/{contents.inventory.module_rows[index]['name']}"
            for name, contents in self._components.items()
            for region in regions_below(contents.root)
            if (index := contents.inventory.module_id(region.module)) is not None
        ]

    def _lower_limit(self, error: torch.OutOfMemoryError, is_safe: bool) -> None:
        """Raises, unless the call can be made again."""
        if (plan := self._decider.latest.plan) is None or self._installation is None:
            raise _out_of_memory(error, NOTHING_LEFT) from error
        used = plan["peak_device_bytes"] + plan["margin_bytes"]
        ceiling = self._limits.lower(min(used, plan["memory_bytes"] or used) + self._tables.staying_bytes)
        self._decision.growth.clear()
        advice = f"to start with that, pass memory='{describe_size(ceiling)}' to offsim.apply"
        if not is_safe:
            raise _out_of_memory(
                error,
                "This call changes its arguments or the model, so it was not repeated. The next one gets a "
                f"plan for less; {advice}",
            ) from error
        message = f"the device ran out of memory, so the call is repeated with a plan for less; {advice}"
        warnings.warn(message, PlanWarning, stacklevel=2)


def _out_of_memory(error: torch.OutOfMemoryError, advice: str) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(f"{str(error).rstrip('. ')}. {advice}")
