"""Each assertion of offsim.testing fails on what it forbids, names the place, and passes otherwise."""

import sys

import pytest
import torch

from compile_helpers import Branches, Breaks, Tower, line_of
from offsim.testing import assert_clean, assert_no_graph_breaks, assert_no_host_syncs, assert_no_recompiles

X = torch.ones(2, 4)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_clean_model_passes_cold_and_warm():
    model = torch.compile(Tower(), backend="eager")
    for _ in range(2):
        with assert_clean(model):
            model(X)


@pytest.mark.parametrize("assertion", [assert_no_graph_breaks, assert_clean])
def test_a_graph_break_fails_even_if_it_was_compiled_earlier(assertion):
    model = torch.compile(Tower({0: Breaks()}), backend="eager")
    for _ in range(2):
        message = f"graph break in model.blocks.0.extra at .*{line_of(Breaks, 2)}"
        with pytest.raises(AssertionError, match=message), assertion(model):
            model(X)


def test_a_break_in_a_loop_of_a_plain_function_fails_cold_and_warm():
    @torch.compile(backend="eager")
    def looping(x):
        for _ in range(2):
            x = x.sin()
            torch._dynamo.graph_break()
        return x

    for kind in "graph break", "eager fallback":
        with pytest.raises(AssertionError, match=f"{kind} at .*test_testing.py:"), assert_no_graph_breaks():
            looping(X)


@pytest.mark.parametrize("assertion", [assert_no_recompiles, assert_clean])
def test_a_recompile_fails_with_its_guard(assertion):
    model = torch.compile(Tower(), backend="eager")
    model(X)
    message = f"recompile in model at .*{line_of(Tower, 0)}: .*size mismatch"
    with pytest.raises(AssertionError, match=message), assertion(model):
        model(torch.ones(3, 4))


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.sum()),
        lambda x: float(x.sum()),
        lambda x: x.tolist(),
        lambda x: x.cpu().numpy(),
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: x[x > 0],
        lambda x: torch.Stream("cpu").synchronize(),
    ],
)
def test_each_kind_of_host_sync_fails_once_with_its_line(read, grad_mode):
    line = f"test_testing.py:{read.__code__.co_firstlineno}"
    with (
        pytest.raises(AssertionError, match=f"^host sync at .*{line}: .*$"),
        grad_mode(),
        assert_no_host_syncs(),
    ):
        read(torch.ones(3))


def test_a_host_sync_in_compiled_code_fails_with_its_layer():
    model = torch.compile(Tower({1: Branches()}), backend="eager")
    message = f"host sync in model.blocks.1.extra at .*{line_of(Branches, 1)}"
    with pytest.raises(AssertionError, match=message), assert_clean(model):
        model(X)


def test_reading_a_host_tensor_is_no_sync_when_the_device_is_another():
    with assert_no_host_syncs(device="cuda"):
        assert X.sum().item() == len(X.flatten().tolist())


def test_assertions_nest_and_each_minds_its_own_kind():
    model = torch.compile(Breaks(), backend="eager")
    with (
        pytest.raises(AssertionError, match=r"^graph break at [^\n]*$"),
        assert_no_graph_breaks(),
        assert_no_host_syncs(),
        assert_no_recompiles(),
    ):
        model(X)


def test_an_error_in_the_block_passes_through_and_leaves_nothing_attached():
    with pytest.raises(KeyError), assert_clean():
        raise KeyError(X.tolist())
    assert sys.getprofile() is None
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
