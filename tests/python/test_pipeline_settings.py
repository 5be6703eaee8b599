"""What a recording takes from a pipeline itself: its chain for offloading, and the passes in a step."""

import diffusers
import pytest
import torch
from torch import nn

import offsim
from command_line import result
from observe_offload.observe import load_weights
from observe_offload.weight_events import WeightEvents
from record_helpers import tiny_flux

WIDTHS = {"text_encoder": 8, "controlnet": 16, "unet": 32, "vae": 24, "safety_checker": 40}
CALLS = ["text_encoder", *["controlnet", "unet"] * 3, "vae", "safety_checker"]


class Layer(diffusers.ModelMixin):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(2))

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


class Controlled(diffusers.DiffusionPipeline):
    model_cpu_offload_seq = diffusers.StableDiffusionControlNetPipeline.model_cpu_offload_seq
    _exclude_from_cpu_offload = diffusers.StableDiffusionControlNetPipeline._exclude_from_cpu_offload

    def __init__(self, text_encoder, controlnet, unet, vae, safety_checker):
        super().__init__()
        members = text_encoder, controlnet, unet, vae, safety_checker
        self.register_modules(**dict(zip(WIDTHS, members, strict=True)))


def controlled():
    return Controlled(*(type(name, (Layer,), {})(width) for name, width in WIDTHS.items()))


def call(pipe, name):
    with torch.no_grad():
        getattr(pipe, name)(torch.zeros(1, WIDTHS[name]))


@pytest.fixture(scope="module")
def with_controlnet(tmp_path_factory):
    pipe, path = controlled(), tmp_path_factory.mktemp("controlled") / "recorded.json"
    with offsim.record(pipe) as recording:
        for name in CALLS:
            call(pipe, name)
    recording.save(path)
    return path


@pytest.mark.parametrize(
    "schedule", ["accelerate-model", "accelerate-model:final_offload=false", "accelerate-sequential"]
)
def test_a_controlnet_and_a_safety_checker_move_as_under_the_real_hooks(
    schedule, with_controlnet, monkeypatch
):
    monkeypatch.setattr("diffusers.pipelines.pipeline_utils.get_device", lambda: "cuda")
    predicted = result("simulate", with_controlnet, "--gpu", "ideal", "-s", schedule)
    pipe, events, sections = controlled(), WeightEvents(), []
    load_weights(events.gpu, list(pipe.components.values()))
    with events.installed():
        exec(predicted["python"], {"pipe": pipe})
        for name in CALLS:
            sections.append(events.take_section())
            call(pipe, name)
        pipe.maybe_free_model_hooks()
        sections.append(events.take_section())
    for count in "h2d_bytes", "d2h_bytes":
        assert [each[count] for each in predicted["passes"]] == [
            each["totals"][count] for each in sections[1:]
        ]


def test_a_step_cache_counts_steps_across_a_controlnets_turns(with_controlnet):
    def hits(*options):
        return result("simulate", with_controlnet, "--gpu", "ideal", "-s", "resident", "--steps", 6, *options)

    assert "hits in 4 of 6 steps" in hits("--cache-pattern", "mhh")["assumptions"][0]
    assert hits("--cache-hit-rate", 0.5, "--samples", 1)["safe"]


@pytest.mark.parametrize(("guidance", "calls", "passes"), [(1, 1, [5]), (4, 1, [10]), (4, 2, [10, 10])])
def test_steps_are_denoising_steps_in_each_call_of_a_recorded_pipeline(guidance, calls, passes, tmp_path):
    vae = diffusers.AutoencoderKL(
        block_out_channels=[4], norm_num_groups=2, latent_channels=1, shift_factor=0.1
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, tiny_flux())
    prompt = {"prompt_embeds": torch.randn(1, 3, 8), "pooled_prompt_embeds": torch.randn(1, 8)}
    prompt |= {f"negative_{name}": value for name, value in prompt.items()}
    with offsim.record(pipe) as recording:
        for _ in range(calls):
            pipe(
                **prompt, true_cfg_scale=guidance, height=8, width=8, num_inference_steps=2, output_type="pt"
            )
    recording.save(tmp_path / "flux.json")
    stages = result("show", tmp_path / "flux.json", "--steps", 5)["stages"]
    assert [stage["passes"] for stage in stages if stage["name"].startswith("transformer")] == passes
