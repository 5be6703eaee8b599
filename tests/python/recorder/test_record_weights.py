"""The module tree, the tensors, and which of them each kernel reads."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import offsim
from record_helpers import DEVICES, Lambda, entered, kernels, recorded, weights_read


class Quantised(torch.Tensor):
    """Looks like float32, and holds int8 values with one scale a row."""

    @staticmethod
    def __new__(cls, codes, scales):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scales):
        self.codes, self.scales = codes, scales

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return cls(func(args[0].codes), func(args[0].scales))
        return func(*tree_map_only(cls, lambda each: each.codes * each.scales, args), **(kwargs or {}))


@pytest.mark.parametrize("device", DEVICES)
def test_chunks_of_a_packed_weight_count_as_reads_of_it(device):
    query, memory = torch.ones(3, 8, device=device), torch.ones(5, 8, device=device)
    component = recorded(nn.MultiheadAttention(8, 2, device=device), query, memory, memory)
    assert weights_read(component).count(["in_proj_weight", "in_proj_bias"]) == 3
    assert weights_read(component).count(["out_proj.weight", "out_proj.bias"]) == 1
    assert entered(component) == [""]


@pytest.mark.parametrize("device", DEVICES)
def test_a_tied_parameter_is_one_tensor_with_two_owners(device):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)).to(device)
    model[1].weight = model[0].weight
    component = recorded(model, torch.zeros(3, dtype=torch.long, device=device))
    assert [module["tensors"] for module in component["modules"]] == [[], [0], [0]]
    assert [module["kind"] for module in component["modules"]] == ["sequential", "embedding", "linear"]
    assert weights_read(component) == [["0.weight"], ["0.weight"]]


@pytest.mark.parametrize("device", DEVICES)
def test_parameters_in_one_storage_are_told_apart_by_their_bytes(device):
    flat = torch.ones(12, device=device)
    low, high, tail = nn.Parameter(flat[:4]), nn.Parameter(flat[4:]), nn.Parameter(flat[10:])
    model = Lambda(
        lambda self: (self.high[:2] * 2, self.low * 2, self.tail * 2), low=low, high=high, tail=tail
    )
    component = recorded(model)
    rows = [(tensor["bytes"], tensor.get("shares")) for tensor in component["tensors"]]
    assert rows == [(16, None), (32, None), (8, 1)]
    assert weights_read(component) == [["high"], ["low"], ["high", "tail"]]


def test_a_module_with_two_names_is_listed_once_under_the_first():
    layer = nn.Linear(2, 2)
    component = recorded(Lambda(lambda self, x: self.b(x), a=layer, b=layer), torch.ones(2))
    assert [module["children"] for module in component["modules"]] == [[1, 1], []]
    assert entered(component) == ["", "a"]


def test_buffers_follow_parameters_and_say_whether_they_are_saved():
    model = Lambda(lambda self, x: x * self.table)
    model.register_buffer("mean", torch.ones(2))
    model.register_buffer("table", torch.ones(2), persistent=False)
    model.register_buffer("absent", None)
    model.weight = nn.Parameter(torch.ones(2))
    component = recorded(model, torch.ones(2))
    assert [tensor["kind"] for tensor in component["tensors"]] == ["parameter", "buffer", "transient_buffer"]
    assert weights_read(component) == [["table"]]


def test_a_quantised_weight_counts_its_codes_and_scales():
    model = nn.Linear(8, 4, bias=False)
    weight = Quantised(torch.ones(4, 8, dtype=torch.int8), torch.ones(4, 1))
    model.weight = nn.Parameter(weight, requires_grad=False)
    component = recorded(model, torch.ones(2, 8))
    assert (component["tensors"][0]["elements"], component["tensors"][0]["bytes"]) == (32, 32 + 4 * 4)
    assert weights_read(component) == [["weight"]]
    assert kernels(component)[0]["bytes"] == 64 + 48 + 32


def test_a_lazy_module_is_refused_until_it_has_shapes():
    with pytest.raises(offsim.RecordingError, match="weight has no shape yet"):
        offsim.record(nn.LazyLinear(4))
