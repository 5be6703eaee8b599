"""A cache of experts that evicts the one whose next use is furthest away, which gives the fewest uploads."""

import offsim


class Belady(offsim.Policy):
    granularity = "expert"

    def __init__(self, slots: int = 8) -> None:
        self.slots = slots
        self.cached: set[offsim.Unit] = set()

    def enter(self, unit: offsim.Unit) -> None:
        if unit not in self.cached and len(self.cached) == self.slots:
            candidates = set(self.cached)
            for later in self.upcoming():
                if len(candidates) == 1:
                    break
                candidates.discard(later)
            victim = min(candidates, key=lambda candidate: candidate.index)
            self.cached.remove(victim)
            self.drop(victim)
        self.cached.add(unit)
        self.upload(unit)
        self.wait(unit)
