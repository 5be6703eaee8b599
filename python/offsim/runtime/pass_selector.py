"""Chooses the routine for each call, also where the calls are not those that were planned."""

from itertools import pairwise

from offsim.runtime.program import Routine, Stage


class PassSelector:
    def __init__(self, stages: list[Stage]) -> None:
        self._stages = stages
        self._entries = [{each.entry: each for each in reversed(stage.passes)} for stage in stages]
        self._lengths = [len(stage.passes) for stage in stages]  # as last seen
        self._neighbours = set(pairwise(each for stage in stages for each in stage.passes))
        self._at: int | None = None
        self._done = 0  # passes of that stage

    def restart(self) -> None:
        self._at = None

    def are_neighbours(self, first: Routine, second: Routine) -> bool:
        """Whether the hazard check has seen the one follow the other."""
        return (first, second) in self._neighbours

    def advance(self, component: int, entry: str) -> tuple[Routine | None, bool]:
        """The routine, if the plan has one for such a call, and whether the stages came in order."""
        count = len(self._stages)
        following = 0 if self._at is None else (self._at + 1) % count
        serving = [
            index % count
            for index in range(following, following + count)
            if self._stages[index % count].component == component and entry in self._entries[index % count]
        ]
        if not serving:
            return None, False
        in_order = True
        if self._at is None or self._at not in serving or self._gives_way(self._at, following, serving):
            if self._at is not None:
                self._lengths[self._at] = self._done
            self._at, self._done, in_order = serving[0], 0, serving[0] == following
        routine, first = self._routine(self._at, self._done), self._stages[self._at].passes[0]
        if routine.entry != entry == first.entry:  # as a second generate() starts with the encoder again
            self._lengths[self._at], self._done, routine = self._done, 0, first
        self._done += 1
        return routine if routine.entry == entry else self._entries[self._at][entry], in_order

    def _gives_way(self, at: int, following: int, serving: list[int]) -> bool:
        return following != at and following in serving and self._done >= self._lengths[at]

    def _routine(self, stage: int, index: int) -> Routine:
        """The last pass makes way for the next stage. Further ones continue the steady cycle before it."""
        passes = self._stages[stage].passes
        routine, length = self._continuing(passes, index), self._lengths[stage]
        if index == length - 1 and (length == len(passes) or routine.calls == passes[-1].calls):
            return passes[-1]
        return routine

    def _continuing(self, passes: list[Routine], index: int) -> Routine:
        last = len(passes) - 1
        if index < last:
            return passes[index]
        for period in range(1, last):
            first = last - period
            if self.are_neighbours(passes[last - 1], passes[first]):
                return passes[first + (index - last) % period]
        steady = passes[last - 1]
        if last < 2 or steady.calls != passes[last].calls:
            return passes[last]
        if steady.before != steady.after and steady.calls == passes[0].calls:
            return passes[index % len(passes)]  # the stage is too short to show its layers' turns twice
        return steady
