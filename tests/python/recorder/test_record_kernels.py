"""Kernels, activations and host syncs. Expected values are worked out from the shapes."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import offsim
from record_helpers import DEVICES, Lambda, kernels, peak_bytes, recorded, steps, weights_read


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


def test_one_linear_gives_the_example_in_the_format_page(device):
    component = recorded(nn.Linear(8, 8, bias=False, device=device), torch.ones(2, 8, device=device))
    assert component == {
        "name": "model",
        "modules": [{"name": "", "class": "Linear", "kind": "linear", "children": [], "tensors": [0]}],
        "tensors": [
            {"name": "weight", "kind": "parameter", "dtype": "float32", "elements": 64, "bytes": 256}
        ],
        "kernels": [
            {"op": "mm", "kind": "matmul", "dtype": "float32", "shape": [1, 2, 8, 8], "flops": 256,
             "bytes": 384}
        ],
        "passes": [{"entry": "forward", "steps": [
            ["alloc", 0, 64], ["enter", 0], ["alloc", 1, 64], ["kernel", 0, [0]], ["exit", 0],
            ["free", 0], ["free", 1],
        ]}],
    }  # fmt: skip


def test_attention_is_one_kernel_without_a_score_matrix(device):
    query, key = torch.ones(2, 4, 256, 8, device=device), torch.ones(2, 4, 128, 8, device=device)
    component = recorded(Lambda(lambda _, q, k: functional.scaled_dot_product_attention(q, k, k)), query, key)
    [kernel] = kernels(component)
    assert (kernel["kind"], kernel["shape"]) == ("attention", [2, 4, 256, 128, 8])
    assert kernel["flops"] == 4 * 2 * 4 * 256 * 128 * 8
    assert peak_bytes(component) == 2 * query.nbytes + key.nbytes


@pytest.mark.parametrize("training", [True, False], ids=["python-path", "fast-path"])
def test_multi_head_attention_has_one_attention_kernel_and_reads_out_proj(device, training):
    model = nn.MultiheadAttention(16, 2, batch_first=True, device=device).train(training)
    x = torch.ones(1, 512, 16, device=device)
    component = recorded(model, x, x, x, need_weights=False)
    heavy = [kernel for kernel in kernels(component) if kernel["flops"]]
    assert [kernel["shape"] for kernel in heavy] == [[1, 512, 48, 16], [1, 2, 512, 512, 8], [1, 512, 16, 16]]
    assert ["out_proj.weight", "out_proj.bias"] in weights_read(component)
    assert peak_bytes(component) < 512 * 512 * 4


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoder_layer_is_split_into_its_kernels(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first).eval()
    component = recorded(layer, torch.ones(1, 10, 16))
    assert steps(component, "enter") == [["enter", 0]]  # so the fused path did run
    linear, attention = 2 * 10 * (4 * 16 * 16 + 2 * 16 * 32), 4 * 10 * 10 * 16
    assert sum(kernel["flops"] for kernel in kernels(component)) == linear + attention
    assert {name for names in weights_read(component) for name in names} == set(layer.state_dict())


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.RMSNorm(8), [24, 8]),
        (nn.LayerNorm([6, 8]), [4, 48]),
        (nn.GroupNorm(3, 6), [12, 16]),
        (nn.BatchNorm1d(6).eval(), [6, 32]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_norm_is_one_kernel(norm, shape, device):
    component = recorded(norm.to_empty(device=device), torch.ones(4, 6, 8, device=device))
    assert [(kernel["kind"], kernel["shape"]) for kernel in kernels(component)] == [("norm", shape)]


@pytest.mark.parametrize(
    ("convolution", "shape"),
    [
        (nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), [2, 2, 6, 16, 9]),
        (nn.ConvTranspose2d(4, 6, 2, stride=2), [2, 4, 6, 256, 4]),
    ],
    ids=["grouped", "transposed"],
)
def test_convolution_flops_equal_those_of_torchs_counter(convolution, shape):
    image = torch.ones(2, 4, 8, 8)
    with FlopCounterMode(display=False) as counter:
        convolution(image)
    [kernel] = kernels(recorded(convolution, image))
    assert (kernel["shape"], kernel["flops"]) == (shape, counter.get_total_flops())


def test_views_and_empty_launch_nothing(device):
    def reshuffle(_, x):
        return x.t().unsqueeze(0).chunk(2, -1)[0].detach().squeeze_(0), x.reshape(-1), torch.empty_like(x)

    component = recorded(Lambda(reshuffle), torch.ones(4, 4, device=device))
    assert kernels(component) == []
    assert peak_bytes(component) == 2 * 64


def test_an_embedding_touches_only_its_rows(device):
    ids = torch.zeros(5, dtype=torch.long, device=device)
    [kernel] = kernels(recorded(nn.Embedding(1000, 16, device=device), ids))
    assert kernel["bytes"] == 5 * 8 + 2 * 5 * 16 * 4


@pytest.mark.parametrize(
    ("function", "strided", "bytes_touched"),
    [
        (lambda x: x + x, False, 3 * 64),
        (lambda x: x.t() * 2, False, 2 * 64),
        (lambda x: x + x.t(), True, 3 * 64),
        (lambda x: x + x[0].expand(4, 4), True, 2 * 64 + 16),
        (lambda x: x.half(), True, 64 + 32),
        (lambda x: x.mul_(2), False, 2 * 64),
        (torch.zeros_like, False, 64),
    ],
)
def test_an_elementwise_kernel_has_its_traffic_and_layout(function, strided, bytes_touched, device):
    [kernel] = kernels(recorded(Lambda(lambda _, x: function(x)), torch.ones(4, 4, device=device)))
    assert (kernel.get("strided", False), kernel["bytes"], kernel["shape"]) == (strided, bytes_touched, [16])


def test_an_activation_dies_with_its_last_reference(device):
    model = nn.Sequential(*(nn.Linear(8, 8, device=device) for _ in range(6)))
    assert peak_bytes(recorded(model, torch.ones(2, 8, device=device))) == 3 * 64  # the input and two more


def test_a_view_keeps_its_whole_storage_alive(device):
    def double_a_row(_, x):
        row = (x * 2)[0]
        return row * 2

    assert peak_bytes(recorded(Lambda(double_a_row), torch.ones(4, 4, device=device))) == 64 + 64 + 16


def test_a_resized_output_is_counted_at_its_new_size():
    model = Lambda(lambda _, x: torch.add(x, x, out=x.new_empty(0)))
    assert peak_bytes(recorded(model, torch.ones(4, 4))) == 2 * 64


READS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "bool": lambda x: bool(x[0]),
    "cpu": lambda x: x.cpu(),
    "to-cpu": lambda x: x.to("cpu"),
    "numpy": lambda x: x.numpy(),
    "cpu-then-more": lambda x: (x.cpu() * 2).numpy().tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "equal": lambda x: torch.equal(x, x),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_device_values_is_one_sync(read):
    assert len(steps(recorded(Lambda(lambda _, x: read(x)), torch.ones(4)), "sync")) == 1


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_meta_values_is_an_error_that_names_the_module(read):
    model = nn.Sequential(nn.Identity(), Lambda(lambda _, x: read(x)))
    with pytest.raises(offsim.RecordingError, match=r"model\.1 \(Lambda\): .* meta device"):
        recorded(model, torch.ones(4, device="meta"))


def test_work_on_host_tensors_is_neither_a_kernel_nor_a_sync(device):
    model = Lambda(lambda _, x: x * (torch.arange(4) + 1).sum().item())
    component = recorded(model, torch.ones(4, device=device))
    assert [kernel["op"] for kernel in kernels(component)] == ["mul"]
    assert steps(component, "sync") == []


def test_indexing_by_position_is_no_sync(device):
    model = Lambda(lambda _, x: x[torch.arange(2, device=x.device)])
    assert steps(recorded(model, torch.ones(4, device=device)), "sync") == []


@pytest.mark.parametrize(
    "upload", [lambda x: torch.ones(4).to(x.device), lambda x: torch.tensor([1.0] * 4, device=x.device)]
)
def test_a_blocking_upload_is_an_allocation_and_a_sync(upload, device):
    component = recorded(Lambda(lambda _, x: upload(x)), torch.ones(4, device=device))
    assert component["passes"][0]["steps"][1:5] == [["enter", 0], ["alloc", 1, 16], ["sync"], ["exit", 0]]


def test_a_sparse_tensor_is_refused():
    with pytest.raises(offsim.RecordingError, match="sparse"):
        recorded(nn.Identity(), torch.eye(2).to_sparse())
