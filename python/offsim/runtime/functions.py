"""What PyTorch's functions do to the tensors that they are given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offsim.recorder.tensors import tensors_in

VIEW_ATTRIBUTES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
METADATA_METHODS = frozenset(
    {"__len__", "dim", "element_size", "is_complex", "is_contiguous", "is_floating_point", "is_inference"}
    | {"ndimension", "nelement", "numel", "requires_grad_", "size", "stride", "storage_offset"}
    | {"__dir__", "_has_compatible_shallow_copy_type", "_is_view", "register_hook"}
)
# What is done with their results, PyTorch does not see.
RAW_METHODS = frozenset(
    {"data_ptr", "untyped_storage", "storage", "_typed_storage", "numpy", "__array__", "__dlpack__"}
)
# They change a tensor's shape or storage, not its values.
RESHAPING_METHODS = frozenset(
    {"as_strided_", "resize_", "resize_as_", "set_", "share_memory_", "squeeze_", "swapaxes_", "swapdims_"}
    | {"t_", "transpose_", "unsqueeze_"}
)
CONVERSIONS = frozenset({"to", "cpu", "cuda", "bfloat16", "double", "float", "half"})
IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
) | {"__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__setitem__"}
NORMS = frozenset({"batch_norm", "instance_norm", "native_batch_norm", "cudnn_batch_norm"})


@dataclass
class Call:
    """As `__torch_function__` gets it. `name` is the function's, or that of the attribute that is read."""

    name: str
    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        return tensors_in([self.args, self.kwargs])

    def may_return_view(self) -> bool:
        return self.name in VIEW_ATTRIBUTES or self.name == "__getitem__" or _is_view_operator(self.name)

    def written(self) -> list[Tensor]:
        """As far as the name tells. PyTorch does not count those of norms or fused optimisers."""
        name = self.name.partition(".")[0]
        if name.startswith("_fused_"):
            return self.tensors()
        if name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            return tensors_in(self.args[:1]) or self.tensors()[:1]  # nn.init passes it by keyword
        return tensors_in(self.kwargs.get("out")) + self.updated_statistics()

    def updated_statistics(self) -> list[Tensor]:
        if self.name not in NORMS:
            return []
        if self.func in (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm):
            is_training = self.kwargs.get("training") or self.kwargs.get("use_input_stats")
            given = self.args[1:3]
        else:
            is_training, given = (self.args[5] if len(self.args) > 5 else True), self.args[3:5]
        named = [self.kwargs.get("running_mean"), self.kwargs.get("running_var")]
        return tensors_in([given, named]) if is_training else []


@functools.cache
def _is_view_operator(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return isinstance(packet, torch._ops.OpOverloadPacket) and any(
        getattr(packet, overload).is_view for overload in packet.overloads()
    )
