"""The last blocks are uploaded, run and copied back in turn, as by `block.to(device)` and back."""

import offsim


class BlockSwap(offsim.Policy):
    def __init__(self, swapped: int = 20) -> None:
        self.swapped = swapped

    def is_swapped(self, unit: offsim.Unit) -> bool:
        return unit.index >= len(self.units) - self.swapped

    def set_up(self) -> None:
        for unit in self.units:
            if not self.is_swapped(unit):
                self.upload(unit, blocking=True)

    def enter(self, unit: offsim.Unit) -> None:
        self.upload(unit, blocking=True)

    def leave(self, unit: offsim.Unit) -> None:
        if self.is_swapped(unit):
            self.copy_back(unit, blocking=True)
