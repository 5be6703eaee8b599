"""The passes that have been recorded, which of them a call can use, and the order in which calls come."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from offsim.files import Json

# All assumed. A form of call whose size has changed this often is planned for its largest, with room to grow,
# until it has kept one size for STEADY_CALLS.
CHANGES_UNTIL_VARYING = 3
STEADY_CALLS = 256
# Of the device's memory, for activations beyond the recorded ones. The first with which a plan fits is taken.
GROWTH_SHARES = 1 / 16, 1 / 128, 0
CACHE_SHARES = 8  # a call with a cache may also have that many such shares of its own activations
MOST_GROWTH = 64.0  # a factor on those activations
REPEATS = 4  # of a cycle of several calls: enough for a plan to see what residents gain
LONGEST_RUN = 1000  # of calls; a plan for more would be the same
MOST_RUNS = 256
MOST_RECORDINGS = 32


class Form(NamedTuple):
    """Calls that differ only in their sizes."""

    component: str
    entry: str
    arguments: str


@dataclass(eq=False)
class RecordedPass:
    form: Form
    fingerprint: str  # of its component
    sizes: tuple[int, ...]
    has_cache: bool
    is_repeatable: bool  # it leaves nothing behind but its result
    least_bytes: int  # of activations and weights, when it runs on demand
    kernels: list[Json]
    steps: list[list[Any]]
    expert_layers: list[Json]  # those with fused tensors
    of_context: list[bool]  # see CallShape
    cache_lengths: list[int]  # before and after the call

    @cached_property
    def peak_bytes(self) -> int:
        """Of its activations."""
        return self._peak([1])

    @cached_property
    def _context_share(self) -> float:
        """Of that peak. A block can grow with the context only if its size is a multiple of that length."""
        return self._peak(self.cache_lengths or [1]) / max(self.peak_bytes, 1)

    def _peak(self, divisors: list[int]) -> int:
        """Of the blocks whose size one of these divides."""
        sizes: dict[int, int] = {}
        level = peak = 0
        for name, *values in self.steps:
            if name == "alloc":
                sizes[values[0]] = values[1] if any(values[1] % it == 0 for it in divisors) else 0
                level += sizes[values[0]]
            elif name == "free":
                level -= sizes.pop(values[0])
            peak = max(peak, level)
        return peak

    @cached_property
    def reads(self) -> set[str]:
        return {name for step in self.steps if step[0] == "kernel" for name in step[2]}

    @cached_property
    def _is_quadratic(self) -> bool:
        """Attention that stores its scores. With a cache, only the keys grow."""
        return not self.has_cache and any("softmax" in kernel["op"] for kernel in self.kernels)

    def growth_to(self, sizes: tuple[int, ...]) -> float:
        """The most by which a call of these sizes multiplies the activations."""
        ratios = [now / then for now, then in zip(sizes, self.sizes, strict=True)]
        ratio = max(ratios, default=1)
        if self.has_cache and ratio > 1:
            rest = max([1, *(it for it, grows in zip(ratios, self.of_context, strict=True) if not grows)])
            return rest + (ratio - rest) * self._context_share
        return ratio * ratio if self._is_quadratic and ratio > 1 else ratio


@dataclass
class _Series:
    """The calls of one form."""

    in_use: list[RecordedPass] = field(default_factory=list)
    sizes: tuple[int, ...] | None = None  # of the latest
    changes: int = 0
    steady: int = 0
    generates: bool = False

    def varies(self) -> bool:
        return self.generates or self.changes >= CHANGES_UNTIL_VARYING


class Recordings:
    def __init__(self, memory: int | None) -> None:
        self.passes: list[RecordedPass] = []  # the oldest first
        self.runs: list[tuple[Form, int]] = []  # each with how many calls in a row had it
        self.growth_share: float = GROWTH_SHARES[0]
        self.on_demand_bytes: int | None = None  # what a call may take while no plan fits
        self._memory = memory
        self._series: dict[Form, _Series] = {}

    def note_call(self, form: Form, sizes: tuple[int, ...], generates: bool) -> None:
        series = self._series.setdefault(form, _Series())
        series.generates = generates
        if series.sizes in (None, sizes):
            series.steady += 1
            series.changes *= series.steady < STEADY_CALLS
        else:
            series.changes, series.steady = series.changes + 1, 0
        series.sizes = sizes
        count = self.runs.pop()[1] if self.runs and self.runs[-1][0] == form else 0
        self.runs.append((form, min(count + 1, LONGEST_RUN)))
        if len(self.runs) > MOST_RUNS:
            rounds = _rounds(self.runs)
            del self.runs[: len(rounds[0]) if len(rounds) > 1 else 1]

    def growth_allowed(self, recorded: RecordedPass) -> float:
        if not self._series.get(recorded.form, _Series()).varies():
            return 1
        if self._memory is None:
            return MOST_GROWTH if self.growth_share else 1
        # The second term keeps the number of plans logarithmic in the length of the text.
        room = self.growth_share * max(self._memory, CACHE_SHARES * recorded.peak_bytes * recorded.has_cache)
        if self.on_demand_bytes is not None:
            room = max(self.on_demand_bytes - recorded.least_bytes, 0)
        return min(1 + room / max(recorded.peak_bytes, 1), MOST_GROWTH)

    def find(self, form: Form, fingerprint: str, sizes: tuple[int, ...]) -> RecordedPass | None:
        """The one that describes this call, which is then in use."""
        series = self._series[form]

        def describes(it: RecordedPass) -> bool:
            fits = it.growth_to(sizes) <= self.growth_allowed(it) if series.varies() else it.sizes == sizes
            return fits and it.fingerprint == fingerprint

        found = next(filter(describes, series.in_use), None)
        if found is None:
            others = [it for it in self.passes if it.form == form and describes(it)]
            if found := min(others, key=lambda it: it.peak_bytes, default=None):
                self._use(found)
        return found

    def add(self, recorded: RecordedPass) -> None:
        def is_same(it: RecordedPass) -> bool:
            return (it.form, it.fingerprint, it.sizes) == (
                recorded.form,
                recorded.fingerprint,
                recorded.sizes,
            )

        self.passes = [it for it in self.passes if not is_same(it)][1 - MOST_RECORDINGS :]
        self.passes.append(recorded)
        self._use(recorded)

    def forget_others(self, recorded: RecordedPass) -> None:
        """A call that no longer comes must not keep this one from having a plan."""
        self._series[recorded.form].in_use = [recorded]

    def expected(
        self, fingerprints: dict[str, str], steps: int, repeats_last: bool = False
    ) -> list[tuple[RecordedPass, int]]:
        """A run for a plan to be made for: the calls so far, and as many more as are likely to follow."""
        known = {form: found for form, _ in self.runs if (found := self._current(form, fingerprints))}
        runs = [run for run in self.runs if run[0] in known]
        if not runs:
            return []
        last, is_repeating = runs[-1][0], repeats_last or runs[-1][1] > 1 or len(known) == 1
        longest = {form: max(count for other, count in runs if other == form) for form in known}
        if is_repeating:
            longest[last] = max(longest[last], steps)
        forms = _one_round([[form for form, _ in each] for each in _rounds(runs)])
        if max(longest[form] * count for form, count in Counter(forms).items()) < REPEATS:
            start = forms.index(last)
            end = forms.index(last, start + 1) if forms.count(last) > 1 else len(forms)
            forms = forms[:start] + forms[start:end] * REPEATS + forms[end + 1 :]
        return [(it, longest[form] if it is known[form][-1] else 1) for form in forms for it in known[form]]

    def _use(self, recorded: RecordedPass) -> None:
        series = self._series[recorded.form]
        alike = (it for it in series.in_use if it.fingerprint == recorded.fingerprint and series.varies())
        series.in_use = [it for it in alike if recorded.growth_to(it.sizes) > 1][-REPEATS:]
        series.in_use.append(recorded)

    def _current(self, form: Form, fingerprints: dict[str, str]) -> list[RecordedPass]:
        fingerprint = fingerprints.get(form.component)
        in_use = [it for it in self._series.get(form, _Series()).in_use if it.fingerprint == fingerprint]
        return in_use or [it for it in self.passes if (it.form, it.fingerprint) == (form, fingerprint)][-1:]


def _rounds(runs: list[tuple[Form, int]]) -> list[list[tuple[Form, int]]]:
    """Each starts as the first did, like a pipeline's calls with its text encoder."""
    rounds: list[list[tuple[Form, int]]] = []
    for run in runs:
        if run[0] == runs[0][0]:
            rounds.append([])
        rounds[-1].append(run)
    return rounds


def _one_round(rounds: list[list[Form]]) -> list[Form]:
    """The latest rounds that together have every form, with no form more than REPEATS times."""
    taken: list[list[Form]] = []
    for each in reversed(rounds):
        if set(each).difference(*taken):
            taken = [each, *(it for it in taken if not set(it) <= set(each))]
    forms: list[Form] = []
    for form in (form for each in taken for form in each):
        if forms.count(form) < REPEATS:
            forms.append(form)
    return forms
