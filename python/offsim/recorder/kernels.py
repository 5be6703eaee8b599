"""Describes one call of an ATen operator as the kernel that CUDA would run."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from offsim.files import Json
from offsim.recorder.tensors import distinct_bytes, dtype_name

GROUPED_PRODUCTS = {"_grouped_mm", "transformers::grouped_mm_fallback"}
# The position of the left factor among each operator's arguments.
MATMULS = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm", *GROUPED_PRODUCTS], 0),
    **dict.fromkeys(["_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"], 0),
    **dict.fromkeys(["addmm", "addmv", "baddbmm", "addbmm", "_addmm_activation"], 1),
}
MATRIX_VECTOR = {"mv", "addmv", "dot", "vdot"}
ATTENTIONS = {
    "scaled_dot_product_attention",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
}
ROW_NORMS = {"native_layer_norm", "rms_norm", "_fused_rms_norm"}
BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit"}
NORMS = ROW_NORMS | BATCH_NORMS | {"native_group_norm"}
COPIES = {"copy_", "_to_copy", "clone"}
# These read only as much of their first operand as they write.
LOOK_UPS = {"embedding", "index_select", "index", "gather", "take"}
# These write only as much of their first operand as the last one holds.
SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_add_", "scatter_reduce_"}
# These work out an address for each element, however their operands are laid out.
NEVER_VECTORISED = SCATTERS | {"gather", "repeat"}


@dataclass(frozen=True)
class Kernel:
    op: str
    kind: str
    dtype: str
    shape: tuple[int, ...]
    flops: int
    bytes: int
    strided: bool
    variant: Hashable  # keeps apart calls whose rows are equal but whose times may not be
    experts: int = 0  # that it reads of each fused tensor
    causal: bool = False

    def row(self) -> Json:
        row = {"op": self.op, "kind": self.kind, "dtype": self.dtype, "shape": list(self.shape)}
        optional = {"strided": self.strided, "experts": self.experts, "causal": self.causal}
        return row | {"flops": self.flops, "bytes": self.bytes} | {k: v for k, v in optional.items() if v}


def operator_name(operator: OpOverload) -> str:
    return operator._schema.name.removeprefix("aten::")


def describe(
    operator: OpOverload, args: Sequence[Any], read: Sequence[Tensor], written: Sequence[Tensor]
) -> Kernel:
    name = operator_name(operator)
    family = name.removesuffix("_")
    dtype, flops, strided = (read[0] if read else written[0]).dtype, 0, False
    if family in MATMULS:
        left = args[MATMULS[family]]
        kind, shape, dtype = "matmul", _matmul_shape(family, left, written[0]), left.dtype
        flops = 2 * math.prod(shape)
    elif name in ATTENTIONS:
        kind, shape = "attention", _attention_shape(args[0], args[1])
        flops = 2 * math.prod(shape[:4]) * (args[0].shape[-1] + args[2].shape[-1])
    elif name in ("convolution", "_convolution"):
        kind, (shape, flops) = "convolution", _convolution(args, written[0])
    elif name in NORMS:
        kind, shape, strided = "norm", _norm_shape(name, args), not args[0].is_contiguous()
    else:
        kind, shape = "elementwise", (_elements_written(name, read, written),)
        strided = name in NEVER_VECTORISED or _is_strided(operator, read, written[0])
        dtype = dtype if written[0].dtype == torch.bool else written[0].dtype
    layouts = tuple((tuple(each.shape), _steps(each), each.dtype) for each in (*read, *written))
    switches = tuple(argument for argument in args if isinstance(argument, bool))
    moved = _bytes_touched(name, read, written)
    causal = name in ATTENTIONS and _is_causal(operator, args)
    return Kernel(
        name, kind, dtype_name(dtype), shape, flops, moved, strided, (layouts, switches), causal=causal
    )


def _is_causal(operator: OpOverload, args: Sequence[Any]) -> bool:
    given = zip(operator._schema.arguments, args, strict=False)
    return any(argument.name == "is_causal" and value for argument, value in given)


def _matmul_shape(family: str, left: Tensor, output: Tensor) -> tuple[int, ...]:
    rows = left.shape[-2] if left.dim() > 1 else 1
    columns = 1 if family in MATRIX_VECTOR else output.shape[-1]
    return math.prod(left.shape[:-2]), rows, columns, left.shape[-1]


def _attention_shape(query: Tensor, key: Tensor) -> tuple[int, ...]:
    heads = query.shape[-3] if query.dim() > 2 else 1
    return math.prod(query.shape[:-3]), heads, query.shape[-2], key.shape[-2], query.shape[-1]


def _convolution(args: Sequence[Any], output: Tensor) -> tuple[tuple[int, ...], int]:
    image, weight, transposed, groups = args[0], args[1], args[6], args[8]
    batch, positions = image.shape[0], math.prod(output.shape[2:])
    shape = batch, image.shape[1] // groups, output.shape[1], positions, math.prod(weight.shape[2:])
    applications = math.prod(image.shape[2:]) if transposed else positions
    return shape, 2 * batch * applications * weight.numel()


def _norm_shape(name: str, args: Sequence[Any]) -> tuple[int, ...]:
    value = args[0]
    if name in ROW_NORMS:
        rows = math.prod(value.shape[: -len(args[1])])
    elif name in BATCH_NORMS:
        rows = value.shape[1]
    else:
        rows = value.shape[0] * args[6]  # batch x groups
    return rows, value.numel() // rows


def _elements_written(name: str, read: Sequence[Tensor], written: Sequence[Tensor]) -> int:
    return sum(tensor.numel() for tensor in (read[-1:] if name in SCATTERS else written))


def _bytes_touched(name: str, read: Sequence[Tensor], written: Sequence[Tensor]) -> int:
    sizes = [distinct_bytes(tensor) for tensor in read]
    output = sum(distinct_bytes(tensor) for tensor in written)
    if name in LOOK_UPS:
        sizes[0] = min(sizes[0], output)
    elif name in SCATTERS:
        sizes[0], output = 0, sizes[-1]
    return sum(sizes) + output


def _steps(tensor: Tensor) -> tuple[int, ...]:
    """Strides, without those of length-1 dimensions, which are arbitrary."""
    return tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size != 1)


def _is_strided(operator: OpOverload, read: Sequence[Tensor], output: Tensor) -> bool:
    is_copy = operator_name(operator) in COPIES
    if not is_copy and torch.Tag.pointwise not in operator.tags:
        return not all(tensor.is_contiguous() for tensor in read)
    # TensorIterator vectorises when all operands fill their memory in one order and none needs a cast.
    operands = [*read, output]
    types = {tensor.dtype for tensor in operands if is_copy or tensor.dtype != torch.bool}
    layouts = {(tensor.numel(), _steps(tensor)) for tensor in operands}
    span = 1 + sum((size - 1) * step for size, step in zip(output.shape, output.stride(), strict=True))
    return len(types) > 1 or len(layouts) > 1 or span != output.numel()
