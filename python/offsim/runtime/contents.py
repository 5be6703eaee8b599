"""A live component's modules, and the plain tensors that hold its weights."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from offsim.errors import InputError, RecordingError
from offsim.files import Json
from offsim.recorder.inventory import Inventory, without_compile_wrapper
from offsim.recorder.recording import pipeline_members
from offsim.runtime.quantized import is_quantized, parts_of
from offsim.runtime.slots import overlapping


def library_of(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


@dataclass
class Held:
    """A parameter or buffer."""

    row: Json  # as in a workload file
    tensor: Tensor
    owner: nn.Module
    parts: dict[str, Tensor]  # by name. The first has the row's, and unless it is quantised, is the tensor


class Contents:
    """Take it while no plan is on the model."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root  # as the user holds it
        try:
            self.inventory = Inventory(root)
        except RecordingError as error:
            raise InputError(f"a plan cannot run on this model: {error}") from None
        self.held: dict[str, Held] = {}
        seen: set[int] = set()  # layers can share a table of codes
        for place in (it for places in self.inventory.places for it in places):
            row, tensor = self.inventory.tensor_rows[place.tensor_id], place.current()
            if tensor is not None and row["name"] not in self.held:
                parts = {}
                for suffix, part in parts_of(tensor, place.owner).items():
                    if not suffix or id(part) not in seen:
                        parts[row["name"] + suffix] = part
                    seen.add(id(part))
                self.held[row["name"]] = Held(row, tensor, place.owner, parts)
        self.parts = {name: part for held in self.held.values() for name, part in held.parts.items()}
        self.quantized = [held for held in self.held.values() if is_quantized(held.tensor)]

    def forget_tensors(self) -> None:
        """So that one that the user replaces can go."""
        self.held, self.parts = {}, {}

    def has_same_modules(self) -> bool:
        return [
            it for it in self.root.modules() if it is without_compile_wrapper(it)
        ] == self.inventory.modules


def members_of(model: object) -> dict[str, nn.Module]:
    if isinstance(model, nn.Module):
        return {"": model}
    try:
        return pipeline_members(model)
    except RecordingError:
        raise TypeError(
            f"model is a {type(model).__name__}; give an nn.Module or a diffusers pipeline"
        ) from None


def immovable(components: Iterable[Contents]) -> set[int]:
    """The ids of tensors that overlap or have two owners, and of the statistics of norms in training mode."""
    tensors: list[Tensor] = []
    found: set[int] = set()
    for contents in components:
        tensors += contents.parts.values()
        for module in contents.inventory.modules:
            if module.training and getattr(module, "track_running_stats", False):
                found.update(map(id, module.buffers(recurse=False)))
    found.update(key for key, owners in Counter(map(id, tensors)).items() if owners > 1)
    return found | {id(tensor) for group in overlapping(tensors) if len(group) > 1 for tensor in group}
