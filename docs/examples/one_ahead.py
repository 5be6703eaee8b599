"""While a block runs, the next one arrives."""

import offsim


class OneAhead(offsim.Policy):
    def enter(self, unit: offsim.Unit) -> None:
        self.upload(unit)  # does nothing if it is on the device or on its way
        self.wait(unit)
        if unit.index + 1 < len(self.units):
            self.upload(self.units[unit.index + 1])

    def leave(self, unit: offsim.Unit) -> None:
        self.drop(unit)
