"""With the real diffusers and accelerate hooks on, a recording equals that of the plain model."""

import accelerate
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from diffusers.hooks import HookRegistry, ModelHook, apply_group_offloading, group_offloading
from torch import nn

import offsim
from record_helpers import Stack, attributes, recorded, tiny_flux, tiny_flux_inputs

CPU, META = torch.device("cpu"), torch.device("meta")


def copying_group_offload(model, monkeypatch, **options):
    """From CPU to CPU nothing would move, so each upload is made a real copy into a new storage."""

    def upload(_, tensor, source, stream):
        tensor.data = source.clone()

    monkeypatch.setattr(group_offloading.ModuleGroup, "_transfer_tensor_to_device", upload)
    apply_group_offloading(model, CPU, CPU, **options)


@pytest.mark.parametrize(
    "options", [{"offload_type": "leaf_level"}, {"offload_type": "block_level", "num_blocks_per_group": 2}]
)
def test_group_offloading_does_not_show_in_a_flux_transformer(options, monkeypatch):
    model, inputs = tiny_flux(), tiny_flux_inputs(CPU)
    expected = recorded(model, *inputs)
    copying_group_offload(model, monkeypatch, **options)
    assert recorded(model, *inputs, calls=2) == expected


def test_offloading_to_disk_does_not_show(tmp_path):
    model, x = Stack(), torch.ones(2, 8)
    expected = recorded(model, x)
    apply_group_offloading(model, CPU, CPU, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    assert recorded(model, x, calls=2) == expected


def test_hooks_that_remove_themselves_after_one_pass_stay_removed(monkeypatch):
    model, x = Stack(), torch.ones(2, 8)
    expected = recorded(model, x)
    copying_group_offload(model, monkeypatch, offload_type="leaf_level")
    untraced = [vars(module).get("forward") for module in model.modules()]
    tracing = group_offloading.LazyPrefetchGroupOffloadingHook()  # what use_stream adds
    model._diffusers_hook.register_hook(tracing, group_offloading._LAZY_PREFETCH_GROUP_OFFLOADING)
    assert recorded(model, x, calls=3) == expected
    assert [vars(module).get("forward") for module in model.modules()] == untraced


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_sequential_offloading_shows_neither_in_the_steps_nor_in_ties(offload_buffers):
    model, x = Stack(), torch.ones(2, 8)
    model.last.weight = model.first.weight
    expected = recorded(model, x)
    accelerate.cpu_offload(model, CPU, offload_buffers=offload_buffers)
    onload = AlignDevicesHook.pre_forward
    assert recorded(model, x, calls=2) == expected
    assert AlignDevicesHook.pre_forward is onload


def test_weights_and_inputs_that_a_hook_moves_count_as_if_they_had_been_there():
    expected = recorded(Stack().to(META), torch.ones(2, 8, device=META))
    model, _ = accelerate.cpu_offload_with_hook(Stack(), META)
    assert recorded(model, torch.ones(2, 8)) == expected


def test_hooks_replaced_between_calls_lose_no_pass():
    model, x = Stack(), torch.ones(2, 8)
    expected = recorded(model, x)
    accelerate.cpu_offload_with_hook(model, CPU)
    with offsim.record(model) as recording:
        for _ in range(3):
            model(x)
            remove_hook_from_module(model)  # as a pipeline does at the end of each call
            accelerate.cpu_offload_with_hook(model, CPU)
    assert recording.to_dict()["components"][0] == expected
    assert recording.to_dict()["stages"][0]["passes"] == [[0, 3]]
    assert model._old_forward.__func__ is Stack.forward


def test_a_hook_added_in_the_block_stays_and_holds_no_trace_of_the_recorder():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.ones(2, 8)
    expected = recorded(model, x)
    with offsim.record(model) as recording:
        HookRegistry.check_if_exists_or_initialize(model[0]).register_hook(ModelHook(), "mine")
        add_hook_to_module(model[1], accelerate.hooks.ModelHook())
        model(x)
    assert recording.to_dict()["components"][0] == expected
    assert [layer.forward.__wrapped__.__func__ for layer in model] == [nn.Linear.forward] * 2
    model[0]._diffusers_hook.remove_hook("mine")
    remove_hook_from_module(model[1])
    assert [each["forward"].__func__ for each in attributes(model)[1:]] == [nn.Linear.forward] * 2
