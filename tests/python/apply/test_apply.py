"""offsim.apply behind a fake GPU: the outputs, the hazards, and the operations that were simulated."""

import gc
import json
import mmap
from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch import nn

import offsim
from apply_helpers import CASES, PASSES, FakeCuda, Subject, expected_logs, host_waits, subject_of, uploads
from offsim.runtime import custom_layers
from offsim.runtime.automatic.decisions import own_plan
from offsim.runtime.device import CudaDevice

pytestmark = pytest.mark.filterwarnings("error::offsim.PlanWarning")


@pytest.fixture(autouse=True)
def known_models(monkeypatch):
    """They call no extension, and comparing their weights would add operations to the program's."""
    monkeypatch.setattr(custom_layers, "KNOWN_LIBRARIES", (*custom_layers.KNOWN_LIBRARIES, "observe_offload"))


def run_and_compare(subject, plan, workload=None, **machine):
    """Returns each pass's log."""
    simulated = offsim.simulate(subject.workload, plan, **({"gpu": "rtx-4090"} | machine))
    expected = expected_logs(offsim.lower(plan, workload=workload).to_dict())
    logs = []
    with subject.on_fake_gpu() as gpu:
        applied = offsim.apply(subject.model, plan, workload=workload)
        gpu.take_log()
        for call in subject.calls:
            subject.check(call)
            logs.append(gpu.take_log())
        assert applied.on_demand_bytes == 0
        applied.remove()
        assert (gpu.device_bytes, gpu.registered) == (0, {})
    assert logs == expected
    counts = [(sum(uploads(log)), len(uploads(log)), len(host_waits(log))) for log in logs]
    predicted = [(it.h2d_bytes, it.h2d_copies, it.copy_waits + it.compute_waits) for it in simulated.passes]
    if type(subject.reference).__name__.startswith("HiDream"):
        # A prediction may not know the routing, so it also uploads experts that then stay idle.
        assert all(
            done[0] <= most[0] and done[2] == most[2] for done, most in zip(counts, predicted, strict=True)
        )
    else:
        assert counts == predicted
    return logs


@pytest.mark.parametrize("name", ["b_flux", "h_wan", "c_unet", "d_hidream"])
def test_a_planned_model_gives_the_same_output_by_exactly_the_simulated_operations(name, tmp_path):
    subject = subject_of(name, tmp_path, passes=3)
    resident = offsim.simulate(subject.workload, "resident", gpu="ideal")
    weights = offsim.show(subject.workload).weight_bytes
    machine = {"gpu": "ideal", "link": "1MB/s", "memory": resident.peak_device_bytes - weights // 2}
    plan = own_plan(subject.workload, machine)  # on so slow a link, a policy with blocking copies can win
    for log in run_and_compare(subject, plan, **machine):
        assert sum(uploads(log)) > 0
        assert host_waits(log) == []
    # A plan for a real GPU differs in its fixed buffers.
    run_and_compare(subject, subject.plan(), subject.workload)


@pytest.mark.parametrize(
    "name",
    ["a_mha", "g_repeated", "f_conditional", "j_buffers_root_param", "l_tied_t5", "m_vae_decode", "o_shared"],
)
def test_tied_weights_buffers_and_weights_read_without_their_owner_stream(name, tmp_path):
    subject = subject_of(name, tmp_path, passes=3)
    run_and_compare(subject, subject.plan(), subject.workload)


@pytest.mark.parametrize(
    "decisions",
    [
        {"arena": False, "depth": 2},
        {"depth": 0, "resident": ["blocks.1", "offset"]},
        {"stage_resident": ["blocks.0"], "groups": [["blocks.1", "blocks.2"]]},
        {"pageable": ["blocks.0"], "disk": ["blocks.1"], "groups": [["blocks.1"]]},
        {"pageable": ["blocks.0"], "disk": ["blocks.1"], "staging": False},
        {"resident": "*"},
        {"pooled": True, "depth": 1},
        {"turns": [["blocks.0"], ["blocks.1"], ["blocks.1", "blocks.2"]]},
    ],
    ids=str,
)
def test_every_kind_of_decision_runs_as_simulated(decisions, tmp_path):
    subject = subject_of("j_buffers_root_param", tmp_path)
    run_and_compare(subject, subject.plan(**decisions), subject.workload)


def test_a_plan_that_is_any_safe_policy_runs_its_uploads_and_copies_nothing_back(tmp_path):
    subject = subject_of("k_blocks_only", tmp_path)
    streams = "diffusers:use_stream=true,offload_type=block_level,num_blocks_per_group=1"
    needing_options = {"diffusers": [streams, f"{streams},record_stream=true,low_cpu_mem_usage=true"]}
    for_others = "as-recorded", "offloaded-cache", "ktransformers", "llama-cpp"  # traces and language models
    names = [row["name"] for row in offsim.listing()["schedules"] if row["name"] not in for_others]
    ran = 0
    for policy in (each for name in names for each in needing_options.get(name, [name])):
        simulated = offsim.simulate(subject.workload, policy, gpu="rtx-4090")
        if simulated.hazards:
            continue
        with subject.on_fake_gpu() as gpu, subject.apply(policy=simulated.schedule):
            gpu.take_log()
            subject.check()
            log = gpu.take_log()
            subject.check()
        assert sum(uploads(log)) == sum(it.h2d_bytes for it in simulated.passes), policy
        assert not [entry for entry in log if entry[0] == "download"], policy
        ran += 1
    assert ran >= 12


@pytest.mark.parametrize(("dropped", "hazard"), [(0, "unwaited"), (1, "reuse")])
def test_the_fake_gpu_notices_a_missing_wait(dropped, hazard, tmp_path, monkeypatch):
    def stream_wait(self, stream, event):
        if stream != dropped:
            real_wait(self, stream, event)

    real_wait = CudaDevice.stream_wait
    monkeypatch.setattr(CudaDevice, "stream_wait", stream_wait)
    subject = subject_of("k_blocks_only", tmp_path)
    with subject.on_fake_gpu() as gpu, subject.apply():
        subject.check()
        assert hazard in gpu.hazards
        gpu.hazards.clear()


def test_pinned_memory_is_packed_and_the_device_holds_only_the_plans_buffers(tmp_path):
    model = nn.Sequential(*(nn.Linear(129, 129, bias=False) for _ in range(6)))
    layer = 129 * 129 * 4  # just over 64 KiB
    x = torch.randn(1, 129)
    subject = Subject(tmp_path, model, [lambda it: it(x)] * PASSES)
    with subject.on_fake_gpu() as gpu, subject.apply(resident=["0"], buffer="140KiB") as applied:
        subject.check()
        assert 5 * layer <= applied.pinned_bytes == sum(gpu.registered.values()) < 5 * (layer + mmap.PAGESIZE)
        assert gpu.peak_device_bytes == 131 * 512 + 140 * 1024  # PyTorch's blocks are multiples of 512 bytes
        assert all(entry[4] for entry in gpu.log if entry[0] == "upload" and entry[2] == 1)


def test_the_set_up_leaves_the_plans_room_for_activations_in_the_cache(tmp_path):
    subject = subject_of("k_blocks_only", tmp_path)
    with subject.on_fake_gpu() as gpu, subject.apply(activations=12345):
        assert gpu.log[-2:] == [("allocate", 12345, 0), ("free", 12345)]


@pytest.mark.parametrize("pages", [0, 2])
def test_weights_that_cannot_be_pinned_wait_in_pageable_memory(pages, tmp_path):
    subject = subject_of("k_blocks_only", tmp_path)  # six groups, of less than a page each
    with subject.on_fake_gpu() as gpu:
        gpu.pinned_limit = pages * mmap.PAGESIZE
        with pytest.warns(offsim.PlanWarning, match="cudaHostRegister failed.*pageable memory") as caught:
            applied = subject.apply()
        with applied:
            assert (len(caught), gpu.last_error, applied.pinned_bytes) == (1, 0, gpu.pinned_limit)
            subject.check(subject.calls[0])
            gpu.take_log()
            subject.check(subject.calls[1])
            is_pinned = [entry[4] for entry in gpu.log if entry[0] == "upload"]
            assert (is_pinned.count(True), is_pinned.count(False)) == (pages, 6 - pages)


def test_where_no_staging_block_can_be_pinned_uploads_start_from_pageable_memory(tmp_path):
    subject = subject_of("k_blocks_only", tmp_path)
    with subject.on_fake_gpu() as gpu:
        gpu.pinned_limit = 0
        with pytest.warns(offsim.PlanWarning, match="staging block was refused"), subject.apply(pageable="*"):
            subject.check()


def test_passes_beyond_the_planned_ones_return_to_the_steady_state(tmp_path):
    subject = subject_of("k_blocks_only", tmp_path)
    plan = subject.plan(stage_resident=["blocks.0"])
    steady = expected_logs(offsim.lower(plan, workload=subject.workload).to_dict())[2]
    with subject.on_fake_gpu() as gpu, offsim.apply(subject.model, plan, workload=subject.workload):
        for _ in range(PASSES + 1):
            subject.check(subject.calls[0])
        for _ in range(2 * PASSES):
            gpu.take_log()
            subject.check(subject.calls[0])
            assert gpu.log == steady


@pytest.mark.parametrize(("steps", "kept"), [(12, 24), (4, 18)])
def test_layers_go_on_taking_turns_beyond_the_planned_passes(steps, kept, tmp_path):
    """One of six stays after each pass, or after three in four where the whole stage has to repeat."""
    x = torch.randn(1, 8)
    subject = Subject(
        tmp_path, nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))), [lambda it: it(x)] * steps
    )
    with subject.on_fake_gpu() as gpu, subject.apply(turns=[[str(it)] for it in range(6)], depth=0):
        subject.check(*subject.calls[:1] * 16)
        gpu.take_log()
        subject.check(*subject.calls[:1] * 24)
        assert len(uploads(gpu.log)) == 24 * 6 - kept
        assert all(entry[2] == 1 for entry in gpu.log if entry[0] == "upload")  # on the copy stream


def test_a_real_flux_pipeline_finds_the_device_and_makes_the_same_image(tmp_path):
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4,), norm_num_groups=2, latent_channels=1, shift_factor=0.1
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, CASES["b_flux"].build())
    pipeline.set_progress_bar_config(disable=True)
    inputs = {"prompt_embeds": torch.randn(1, 3, 12), "pooled_prompt_embeds": torch.randn(1, 8)}
    inputs |= {"latents": torch.randn(1, 16, 4), "height": 8, "width": 8, "output_type": "pt"}
    with offsim.record(pipeline) as recording:
        expected = pipeline(num_inference_steps=2, **inputs).images
    memory = offsim.simulate(recording, "resident", gpu="ideal").peak_device_bytes // 2
    plan = offsim.plan(recording, gpu="ideal", link="1MB/s", memory=memory, frontier=0)
    with FakeCuda().installed() as gpu:
        gpu.load(pipeline.transformer, vae)
        with offsim.apply(pipeline, plan):
            assert pipeline.vae.device == torch.device("cuda:0")  # though that weight is on the host
            gpu.take_log()
            torch.testing.assert_close(pipeline(num_inference_steps=2, **inputs).images, expected)
            assert sum(uploads(gpu.log)) == sum(each.h2d_bytes for each in plan.passes) > 0
    assert gpu.hazards == []


def pipeline_subject(folder):
    def layers():
        return nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))

    members = {"text_encoder": layers(), "transformer": layers(), "vae": layers()}
    x = torch.randn(1, 8)
    names = ["text_encoder", *["transformer"] * PASSES, "vae"]
    calls = [lambda it, name=name: it.components[name](x) for name in names]
    return Subject(folder, SimpleNamespace(components=members), calls)


PIPELINE_PLAN = {
    "components": {
        "transformer": {"early": True, "stage_resident": ["1"], "resident": ["0"], "activations": 4096},
        "vae": {"early": True},
    }
}


def test_a_pipelines_stages_hand_the_device_over_as_simulated(tmp_path):
    subject = pipeline_subject(tmp_path)
    logs = run_and_compare(subject, subject.plan(**PIPELINE_PLAN), subject.workload)
    assert ("empty_cache",) in logs[0]


@pytest.mark.parametrize("steps", [2, PASSES, 7])
def test_a_pipeline_called_with_other_steps_learns_them(steps, tmp_path):
    subject = pipeline_subject(tmp_path)
    plan = subject.plan(**PIPELINE_PLAN)
    calls = [subject.calls[0], *[subject.calls[1]] * steps, subject.calls[-1]]
    simulated = offsim.simulate(subject.workload, plan, gpu="rtx-4090", steps=steps)
    with subject.on_fake_gpu() as gpu, offsim.apply(subject.model, plan, workload=subject.workload):
        subject.check(*calls)
        gpu.take_log()
        subject.check(*calls)
        assert sum(uploads(gpu.log)) == sum(it.h2d_bytes for it in simulated.passes)
        assert host_waits(gpu.log) == []


def test_a_pipeline_that_skips_a_stage_stays_right(tmp_path):
    subject = pipeline_subject(tmp_path)
    with subject.on_fake_gpu(), subject.apply(**PIPELINE_PLAN):
        with pytest.warns(offsim.PlanWarning, match="out of the recorded order of stages"):
            subject.check(*subject.calls[1:], *reversed(subject.calls))
        subject.check()


def test_the_model_can_be_called_on_another_stream_and_in_inference_mode(tmp_path):
    subject = subject_of("k_blocks_only", tmp_path)
    with subject.on_fake_gpu() as gpu, subject.apply(resident=["blocks.0"]):
        with torch.inference_mode():
            subject.check(subject.calls[0])
        with gpu.on_stream(gpu.new_stream()):
            subject.check()
        subject.check()


def test_a_model_that_is_dropped_waits_for_its_copies_and_unregisters_its_memory(tmp_path):
    subject = subject_of("k_blocks_only", tmp_path)
    with subject.on_fake_gpu() as gpu:
        subject.apply()
        subject.check(subject.calls[0])
        assert gpu.registered
        subject.model = None
        gc.collect()
        assert (gpu.device_bytes, gpu.registered) == (0, {})


def test_a_saved_program_runs_without_the_core(tmp_path, monkeypatch):
    subject = subject_of("k_blocks_only", tmp_path)
    offsim.lower(subject.plan(), workload=subject.workload).save(tmp_path / "program.json")
    assert json.loads((tmp_path / "program.json").read_text())["hazards"] == []
    monkeypatch.delattr("offsim.runtime.plan_source.lower")
    with offsim.apply(subject.model, tmp_path / "program.json", device="cpu"):
        subject.check()
