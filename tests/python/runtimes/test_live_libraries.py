"""Runs the Python that offsim prints against the installed libraries, and compares with its prediction."""

import diffusers
import pytest
import torch
from torch.utils._pytree import tree_leaves

import offsim
from command_line import result
from observe_offload.fake_cuda import FakeCuda
from observe_offload.models import CASES
from observe_offload.observe import build, call, load_weights, make_inputs
from observe_offload.weight_events import WeightEvents

PIPELINE = {"text_encoder": "l_tied_t5", "transformer": "b_flux", "vae": "m_vae_decode"}
COUNTS = ("h2d_bytes", "d2h_bytes", "h2d_copies", "copy_waits", "compute_waits")

SCHEDULES = [
    "resident",
    "diffusers:num_blocks_per_group=2,non_blocking=true",
    "diffusers:use_stream=true",
    "diffusers:use_stream=true,disk=true",
    "diffusers:offload_type=leaf_level",
    "diffusers:offload_type=leaf_level,use_stream=true,record_stream=true,low_cpu_mem_usage=true",
    "diffusers:offload_type=leaf_level,disk=true",
    "accelerate-model",
    "accelerate-model:final_offload=false",
    "accelerate-sequential",
    "accelerate-sequential:offload_buffers=true",
]


class TinyPipeline(diffusers.DiffusionPipeline):
    model_cpu_offload_seq = "text_encoder->transformer->vae"

    def __init__(self, text_encoder, transformer, vae):
        super().__init__()
        self.register_modules(text_encoder=text_encoder, transformer=transformer, vae=vae)


def make_subject(name):
    """Return the model or pipeline, and its calls as (module, case, inputs)."""
    if name != "pipeline":
        model = build(CASES[name])
        return model, [(model, CASES[name], inputs) for inputs in make_inputs(CASES[name])]
    pipe = TinyPipeline(**{component: build(CASES[case]) for component, case in PIPELINE.items()})
    calls = [
        (getattr(pipe, component), CASES[case], inputs)
        for component, case in PIPELINE.items()
        for inputs in make_inputs(CASES[case])[: 3 if component == "transformer" else 1]
    ]
    return pipe, calls


@pytest.fixture(scope="module")
def recording_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")

    def record(name):
        path = folder / f"{name}.json"
        if not path.exists():
            subject, calls = make_subject(name)
            with torch.no_grad(), offsim.record(subject) as recording:
                for each in calls:
                    call(*each)
            recording.save(path)
        return path

    return record


def predict(recording, schedule, *more):
    return result("simulate", recording, "--schedule", schedule, "--gpu", "ideal", *more)


def observe(name, code):
    """Run `code` and then the subject behind the fake CUDA; return each pass's section."""
    subject, calls = make_subject(name)
    events = WeightEvents()
    load_weights(events.gpu, list(dict.fromkeys(module for module, _, _ in calls)))
    scope = {"pipe" if name == "pipeline" else "model": subject}
    sections = []
    with events.installed():
        exec(code, scope)
        for each in calls:
            sections.append(events.take_section())
            call(*each)
        if name == "pipeline":
            subject.maybe_free_model_hooks()  # as every pipeline's __call__ ends
        if "final_offload" in scope:
            scope["final_offload"]()
        sections.append(events.take_section())
    return sections[1:]


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        *((name, schedule) for name in ("pipeline", "j_buffers_root_param") for schedule in SCHEDULES),
        ("pipeline", "diffusers:use_stream=true;text_encoder=diffusers:offload_type=leaf_level;vae=resident"),
        ("pipeline", "accelerate-model;text_encoder=resident"),
        ("pipeline", "accelerate-sequential;transformer=accelerate-model"),
        ("a_mha", "diffusers:offload_type=leaf_level"),
        ("f_conditional", "diffusers:use_stream=true"),
        ("k_blocks_only", "diffusers:use_stream=true"),
        ("k_blocks_only", "accelerate-model:final_offload=true"),
        ("n_block_modules", "diffusers:use_stream=true,block_modules=encoder+bridge+decoder"),
        ("o_shared", "diffusers:use_stream=true"),
        ("b_flux", "accelerate-auto"),
        ("b_flux", "accelerate-auto:max_memory=100kB"),
        ("j_buffers_root_param", "accelerate-auto:max_memory=10kB"),
        ("l_tied_t5", "accelerate-auto:max_memory=5kB"),
        ("pipeline", "accelerate-sequential;transformer=accelerate-auto:max_memory=100kB"),
        ("pipeline", "accelerate-auto"),
    ],
)
def test_the_printed_python_does_what_was_simulated(name, schedule, recording_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # diffusers looks for an accelerator once, before the fake one exists.
    monkeypatch.setattr("diffusers.pipelines.pipeline_utils.get_device", lambda: "cuda")
    predicted = predict(recording_of(name), schedule)
    observed = observe(name, predicted["python"])

    assert {hazard["kind"] for hazard in predicted["hazards"]} == {
        kind for section in observed for kind in section["hazards"]
    }
    for ours, section in zip(predicted["passes"], observed, strict=True):
        real = section["totals"]
        assert {key: ours[key] for key in COUNTS} == {key: real[key] for key in COUNTS}
        assert ours["peak_weight_bytes"] == real["peak_resident_bytes"]


def test_a_device_map_writes_to_disk_what_was_simulated(recording_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    predicted = predict(recording_of("b_flux"), "accelerate-auto:max_memory=80kB,max_cpu_memory=100kB")
    model, calls = make_subject("b_flux")
    with FakeCuda(shows_devices=True).installed() as gpu:
        load_weights(gpu, [model])
        exec(predicted["python"], {"model": model})
        gpu.take_log()
        call(*calls[0])
    ours = predicted["passes"][0]
    assert 0 < ours["disk_read_bytes"] < ours["h2d_bytes"]
    assert ours["disk_read_bytes"] == sum(file.stat().st_size for file in tmp_path.rglob("*.dat"))
    assert ours["h2d_bytes"] == sum(entry[1] for entry in gpu.log if entry[0] == "upload")


def run_with_casts(name, code):
    """Return the model, each pass's output and copied bytes, and the hazards."""
    model, calls = make_subject(name)
    passes = []
    with FakeCuda(shows_devices=True).installed() as gpu:
        load_weights(gpu, [model])
        exec(code, {"model": model})
        for each in calls:
            gpu.take_log()
            output = tree_leaves(call(*each))[0]
            copied = [sum(it[1] for it in gpu.log if it[0] == way) for way in ("upload", "download")]
            passes.append((output, *copied))
    return model, passes, gpu.hazards


@pytest.mark.parametrize("name", ["b_flux", "h_wan", "l_tied_t5"])
def test_fp8_is_cast_in_the_layers_that_were_simulated(name, recording_of):
    predicted = predict(recording_of(name), "resident", "--weights", "fp8")
    model, _, hazards = run_with_casts(name, predicted["python"])
    # diffusers narrows a layer's bias too, from 4 bytes to 1, where offsim leaves it.
    biases = [it for key, it in model.named_parameters() if key.endswith("bias") and it.itemsize == 1]
    held = sum(it.nbytes for it in [*model.parameters(), *model.buffers()])
    assert held + 3 * sum(it.numel() for it in biases) == predicted["passes"][0]["peak_weight_bytes"]
    assert not hazards


@pytest.mark.parametrize(
    "schedule",
    [
        "diffusers:num_blocks_per_group=2",
        "diffusers:use_stream=true",
        "diffusers:use_stream=true,record_stream=true",
        "diffusers:offload_type=leaf_level",
        "diffusers:offload_type=leaf_level,use_stream=true",
        "diffusers:offload_type=leaf_level,use_stream=true,record_stream=true,low_cpu_mem_usage=true",
        "accelerate-sequential",
    ],
)
def test_offloading_moves_the_narrow_weights_of_layerwise_casting(schedule, recording_of):
    resident = predict(recording_of("b_flux"), "resident", "--weights", "fp8")
    predicted = predict(recording_of("b_flux"), schedule, "--weights", "fp8")
    _, wanted, _ = run_with_casts("b_flux", resident["python"])
    model, passes, hazards = run_with_casts("b_flux", predicted["python"])
    narrowed = 3 * sum(
        it.numel() for key, it in model.named_parameters() if "bias" in key and it.itemsize == 1
    )
    assert hazards == predicted["hazards"] == []
    for ours, (output, uploaded, downloaded), (same, *_) in zip(
        predicted["passes"], passes, wanted, strict=True
    ):
        assert torch.equal(output, same)
        assert ours["h2d_bytes"] == uploaded + narrowed
        assert downloaded <= ours["d2h_bytes"] <= downloaded + narrowed
