"""Points a model's tensors at host or device memory. The tensor objects stay, so ties do too."""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from offsim.runtime.addresses import AddressUse
from offsim.runtime.device import empty_bytes
from offsim.runtime.quantized import PLAIN
from offsim.runtime.slots import Layout, Slot, bytes_of, repoint, set_data, storage_key
from offsim.runtime.tensor_classes import TensorClasses, make_ordinary


class Owners:
    """Finds the weight that a tensor is, or whose home it views."""

    def __init__(self) -> None:
        self.by_tensor: dict[int, Weight] = {}
        self.by_home: dict[int | None, Weight] = {}
        self.by_slot: dict[int | None, Weight] = {}  # those that are bound

    def of(self, tensor: Tensor) -> Weight | None:
        return self.by_tensor.get(id(tensor)) or self.by_home.get(storage_key(tensor))


class Weight:
    """A parameter or buffer: away on the host, bound to a slot for a while, or fixed on the device.

    Its values are in one place. While it is fixed, it is an ordinary tensor, and that place is its own
    memory. Otherwise it is its home, unless the weight was written since it was bound.
    """

    def __init__(self, name: str, tensor: Tensor, planned_bytes: int) -> None:
        self.name = name
        self.tensor = tensor
        self.layout = Layout.dense(tensor)
        self.planned_bytes = planned_bytes  # of its place in a buffer, which a quantised one may not fill
        self._matched_bytes = tensor.nbytes
        self.home: Slot | None = None
        self.packed: Slot | None = None  # its place in the host block that its group is uploaded from
        self.slot: Slot | None = None
        self.is_fixed = True
        self.stays = False  # on the device, also once it is given other memory
        self.is_off_plan = False  # the plan's buffers may not have its values, so it is uploaded on demand
        self.views: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # of its home
        self.snapshot: Tensor | None = None  # of its slot, from before a write that would leave no sign
        self.address_uses: list[AddressUse] = []  # since it was bound
        self.forgets_address = False  # the model has been seen to take it and not to keep it
        self.is_lent = False  # tensors from before the plan, which are no longer the weight, have its home
        self._bound_version = 0

    def register(self, classes: TensorClasses, owners: Owners) -> None:
        self._classes, self._owners = classes, owners
        owners.by_tensor[id(self.tensor)] = self

    def replace_tensor(self, tensor: Tensor) -> None:
        """After `let_go`."""
        del self._owners.by_tensor[id(self.tensor)]
        self.tensor = tensor
        self._owners.by_tensor[id(tensor)] = self

    def adopt(self, copies: bool = False) -> None:
        """Sends an ordinary tensor away. Its own memory can be its home, if dense and on the host."""
        tensor = self.tensor
        if (layout := Layout.dense(tensor)) != self.layout:
            self.layout = layout
        if not copies and tensor.get_device() < 0 and tensor.stride() == layout.strides:
            home = Slot(self.layout, bytes_of(tensor))
        else:
            home = Slot(self.layout, empty_bytes(layout.nbytes))
            with torch._C.DisableTorchFunctionSubclass():
                home.tensor.copy_(tensor.detach())
        repoint(tensor, home.tensor)
        self._own_class = type(tensor)
        self._away_class = self._classes.away_class(self._own_class)
        self._bound_class = self._classes.bound_class(tensor)
        self.is_fixed, self.slot = False, None
        self.move_home(home)

    def let_go(self) -> None:
        """Makes a weight that is away an ordinary tensor. It and its views get memory that no plan reads."""
        assert self.home is not None
        if self.home is self.packed:
            self.move_home(Slot(self.layout, empty_bytes(self.layout.nbytes).copy_(self.home.bytes())))
        if self._classes.device.type != "cpu":
            self.views.clear()  # they keep their class, so they still work beside the device's tensors
        self.restore()

    def restore(self) -> bool:
        """Leaves an ordinary tensor with its latest values. Tells whether that is at its home."""
        if not self.is_fixed:
            if self.slot and (self.was_written() or self.slot.has_views()):
                self.fix(self.slot)
            else:
                self.send_home()
                self.tensor.__class__ = self._own_class
                self._give_up_views(None)
        self.forget_home()
        is_home, self.is_fixed = not self.is_fixed, True
        return is_home

    def move_home(self, home: Slot) -> None:
        """To memory that has the same values."""
        self.forget_home()
        self.home, self._owners.by_home[home.key] = home, self
        with torch._C.DisableTorchFunctionSubclass():
            for view in list(self.views.values()):
                home.take_over(view)
        if self.is_away():
            self.send_home()

    def own_home(self) -> None:
        """Before a write, which those tensors must not see, as they would not after `to(device)`."""
        if self.is_lent and self.home and self.home is not self.packed and not self.is_exposed():
            self.move_home(Slot(self.layout, empty_bytes(self.layout.nbytes).copy_(self.home.bytes())))
            self.is_lent = False

    def forget_home(self) -> None:
        if self.home:
            del self._owners.by_home[self.home.key]
        self.home = None

    def fits(self) -> bool:
        return self.layout.nbytes == self._matched_bytes

    def is_plain(self) -> bool:
        """Of one that is not fixed: no library gives its bytes a meaning."""
        return self._own_class in PLAIN

    def is_away(self) -> bool:
        return self.slot is None and not self.is_fixed

    def is_exposed(self) -> bool:
        """Whether something that reports no write, such as a NumPy array, has its home."""
        return self.home is not None and self.home.users() > len(self.views) + self.is_away()

    def was_written(self) -> bool:
        assert self.slot is not None
        self.tensor.__class__ = self._own_class
        is_written = self.tensor._version != self._bound_version
        self.tensor.__class__ = self._bound_class
        snapshot, self.snapshot = self.snapshot, None
        # In place, since torch.equal takes as much memory again on a GPU.
        return is_written or (snapshot is not None and bool(snapshot.ne_(self.slot.bytes()).any()))

    def bind(self, slot: Slot) -> None:
        self._leave_slot()
        self.slot, tensor = slot, self.tensor
        self._owners.by_slot[slot.key] = self
        tensor.__class__ = self._own_class
        set_data(tensor, slot.tensor)
        self._bound_version = tensor._version
        tensor.__class__ = self._bound_class

    def set_in_pass(self, is_in_pass: bool) -> None:
        """Between passes, a weight that stays bound reports any use, as if it were away."""
        self.tensor.__class__ = self._bound_class if is_in_pass else self._away_class

    def fix(self, slot: Slot) -> None:
        self.bind(slot)
        self._leave_slot()
        self.tensor.__class__ = self._own_class
        self.is_fixed = self.stays = True
        self._give_up_views(slot)

    def send_home(self) -> None:
        assert self.home is not None
        self._leave_slot()
        self.slot, tensor = None, self.tensor
        tensor.__class__ = self._own_class
        set_data(tensor, self.home.tensor)
        tensor.__class__ = self._away_class

    def _leave_slot(self) -> None:
        if self.slot:
            self._owners.by_slot.pop(self.slot.key, None)

    def _give_up_views(self, target: Slot | None) -> None:
        while self.views:
            make_ordinary(view := self.views.popitem()[1])
            if target:
                target.take_over(view)
