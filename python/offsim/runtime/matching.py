"""Finds the plan's modules and tensors in a live model, or says why they are not there."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from offsim.errors import InputError, RecordingError
from offsim.files import Json
from offsim.recorder.inventory import Inventory, without_compile_wrapper
from offsim.recorder.recording import pipeline_members
from offsim.runtime.slots import overlapping
from offsim.runtime.weights import Weight

APPLIED_ATTRIBUTE = "_offsim_applied"
MOVING_DIFFUSERS_HOOKS = "group_offloading", "layerwise_casting"


@dataclass
class Match:
    roots: list[nn.Module]  # by the plan's components, as the user holds them
    modules: dict[int, nn.Module]  # by the plan's ids
    weights: list[Weight]  # likewise
    unplanned: list[Tensor]  # those that the plan cannot move, and that stay on the device
    left_out: list[str]  # components of the pipeline that the plan does not have


def members_of(model: object) -> dict[str, nn.Module]:
    if isinstance(model, nn.Module):
        return {"": model}
    try:
        return pipeline_members(model)
    except RecordingError:
        raise TypeError(
            f"model is a {type(model).__name__}; give an nn.Module or a diffusers pipeline"
        ) from None


def match(model: object, lowered: Json) -> Match:
    members = members_of(model)
    names = _choose_members(members, lowered)
    modules: dict[int, nn.Module] = {}
    tensors: dict[int, Tensor] = {}
    labels: dict[int, str] = {}
    live: list[tuple[str, Tensor]] = []
    for name, component in zip(names, lowered["components"], strict=True):
        refuse_offloaded(name or "the model", members[name])
        inventory = _inventory(members[name])
        found = _tensors_of(inventory)
        if difference := _difference(inventory, component, lowered):
            raise InputError(
                f"the plan is for {lowered['workload']}, and {name or 'this model'} is another model: "
                f"{difference}. Record this one with offsim.record, and plan for that"
            )
        by_name = {row["name"]: it for row, it in zip(inventory.module_rows, inventory.modules, strict=True)}
        modules |= {
            it: by_name[path] for it in component["modules"] if (path := lowered["modules"][it]) in by_name
        }
        for index in component["tensors"]:
            row = lowered["tensors"][index]
            labels[index] = f"{name}.{row['name']}".lstrip(".")
            if row["name"] in found and found[row["name"]].nbytes == row["bytes"]:
                tensors[index] = found[row["name"]]
        live += [(f"{name}.{key}".lstrip("."), tensor) for key, tensor in found.items()]
    for name, tensor in live:
        _refuse_unmovable(name, tensor)

    roots = [members[name] for name in names]
    owners = Counter(id(tensor) for _, tensor in live)
    movable = {id(it) for it in tensors.values() if owners[id(it)] == 1} - set(map(id, _statistics(roots)))
    groups = overlapping(tensor for _, tensor in live)
    movable -= {id(tensor) for group in groups if len(group) > 1 for tensor in group}
    weights = [
        Weight(labels[index], tensors[index] if id(tensors.get(index)) in movable else _stand_in(row))
        for index, row in enumerate(lowered["tensors"])
    ]
    unplanned = {id(tensor): tensor for _, tensor in live if id(tensor) not in movable}
    return Match(roots, modules, weights, list(unplanned.values()), sorted(members.keys() - set(names)))


def refuse_offloaded(name: str, root: nn.Module) -> None:
    for module in root.modules():
        attributes = vars(module)
        hooks = getattr(attributes.get("_diffusers_hook"), "hooks", {})
        if APPLIED_ATTRIBUTE in attributes:
            raise InputError(f"{name} already runs a plan; call offsim.remove(model) first")
        if "_hf_hook" in attributes:
            raise InputError(
                f"{name} already has accelerate's offload hooks; load it again without them, or call "
                "accelerate.hooks.remove_hook_from_module(model, recurse=True)"
            )
        for hook in MOVING_DIFFUSERS_HOOKS:
            if hook in hooks:
                raise InputError(f"{name} already has diffusers' {hook} hooks; load it again without them")


def _choose_members(members: dict[str, nn.Module], lowered: Json) -> list[str]:
    components = lowered["components"]
    names = [component["name"] for component in components]
    if members.keys() >= set(names):
        return names
    if len(components) == 1:
        if len(members) == 1:
            return list(members)
        alike = [
            key for key, it in members.items() if not _difference(_inventory(it), components[0], lowered)
        ]
        if len(alike) == 1:
            return alike
        raise InputError(
            f"the plan is for {lowered['workload']}, and {len(alike)} of this pipeline's components are that "
            "model; pass the component itself"
        )
    if "" in members:
        raise InputError(
            f"the plan is for a whole pipeline ({', '.join(names)}); pass the pipeline, or plan one "
            f"component, as {lowered['workload']}/COMPONENT"
        )
    missing = ", ".join(name for name in names if name not in members)
    raise InputError(f"the plan is for {lowered['workload']}, another model: this pipeline has no {missing}")


def _inventory(root: nn.Module) -> Inventory:
    try:
        return Inventory(root)
    except RecordingError as error:
        raise InputError(f"a plan cannot run on this model: {error}") from None


def _tensors_of(inventory: Inventory) -> dict[str, Tensor]:
    found = ((place.tensor_id, place.current()) for places in inventory.places for place in places)
    return {inventory.tensor_rows[index]["name"]: tensor for index, tensor in found if tensor is not None}


def _difference(inventory: Inventory, component: Json, lowered: Json) -> str | None:
    """Buffers that no checkpoint holds come and go with a library's releases, so they may differ."""
    planned = {row["name"]: row for row in (lowered["tensors"][each] for each in component["tensors"])}
    live = {row["name"]: row for row in inventory.tensor_rows}
    for name, row in planned.items():
        if row["saved"] and name not in live:
            return f"it has no {name}"
        if row["saved"] and live[name]["bytes"] != row["bytes"]:
            return (
                f"its {name} is {live[name]['bytes']} bytes of {live[name]['dtype']}, "
                f"not {row['bytes']} of {row['dtype']}"
            )
    extra = (name for name, row in live.items() if name not in planned and row["kind"] != "transient_buffer")
    return next((f"it also has {name}" for name in extra), None)


def _refuse_unmovable(name: str, tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_quantized:
        raise InputError(f"{name} is a {type(tensor).__name__}; a plan moves only plain tensors")
    if tensor.is_meta:
        raise InputError(f"{name} is on the meta device and has no values; load the model's weights first")


def _statistics(roots: list[nn.Module]) -> Iterator[Tensor]:
    """Those that a norm in training mode updates without PyTorch counting it as a write."""
    for root in roots:
        for module in without_compile_wrapper(root).modules():
            if module.training and getattr(module, "track_running_stats", False):
                yield from module.buffers(recurse=False)


def _stand_in(row: Json) -> Tensor:
    """Keeps the place of a tensor that the plan has and does not get."""
    return torch.zeros(row["bytes"], dtype=torch.uint8, device="cpu")
