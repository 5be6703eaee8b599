"""Finds the weights that a C++ extension may write to, with no operator to show it."""

from torch import nn

from offsim.recorder.fused_experts import find_expert_layers
from offsim.recorder.inventory import TensorPlace
from offsim.runtime.contents import Contents, library_of
from offsim.runtime.hooks import regions_below

# Their layers write to weights only through PyTorch's operators.
KNOWN_LIBRARIES = "torch", "diffusers", "transformers", "peft", "bitsandbytes", "torchao"


def is_custom(module: nn.Module) -> bool:
    return library_of(module) not in KNOWN_LIBRARIES


def compared_places(contents: Contents) -> dict[int, list[TensorPlace]]:
    """Custom modules' own weights, by the id of the module or of the compiled block that it lies in.

    Fused experts are left out: only the chosen ones are on the device.
    """
    inventory = contents.inventory
    blocks = {
        inventory.module_id(inner): inventory.module_id(region.module)
        for region in regions_below(contents.root)
        for inner in region.module.modules()
    }
    fused = {tensor for layer in find_expert_layers(inventory).values() for tensor in layer.elements}
    places: dict[int, list[TensorPlace]] = {}
    for index, module in enumerate(inventory.modules):
        if is_custom(module) and (own := [it for it in inventory.places[index] if it.tensor_id not in fused]):
            places.setdefault(blocks.get(index) or index, []).extend(own)
    return places
