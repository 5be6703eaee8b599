"""offsim.apply under what peft, diffusers and transformers really do to a model."""

import contextlib
import copy
import json

import diffusers
import peft
import pytest
import torch
import transformers

import offsim
from apply_helpers import CASES, FakeCuda

pytestmark = pytest.mark.filterwarnings("error::offsim.PlanWarning")
TOKENS = torch.arange(1, 7)[None]
LORA = {"r": 2, "lora_alpha": 16, "init_lora_weights": False}


def half_resident(model, call, calls=1):
    """A plan with room for about half of the weights."""
    with offsim.record(model) as recording, torch.no_grad():
        for _ in range(calls):
            call()
    resident = offsim.simulate(recording, "resident", gpu="ideal").peak_device_bytes
    memory = resident - offsim.show(recording).weight_bytes // 2
    return offsim.plan(recording, gpu="ideal", link="1MB/s", memory=memory, frontier=0)


@contextlib.contextmanager
def applied_on(device, model, plan, **options):
    gpu = FakeCuda()
    with gpu.installed() if device == "cuda" else torch.no_grad():
        members = getattr(model, "components", {"": model}).values()
        gpu.load(*(each for each in members if isinstance(each, torch.nn.Module)))
        with offsim.apply(model, plan, device=device, **options) as applied:
            yield applied
    assert gpu.hazards == []


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes)).eval()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_peft_merges_and_unmerges_a_lora(safe_merge, device):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], **LORA)
    model = peft.get_peft_model(llama(), config).eval()
    plain = copy.deepcopy(model)
    with applied_on(device, model, half_resident(model, lambda: model(TOKENS), calls=3)):
        for each in model, plain:
            each(TOKENS)
            each.merge_adapter(safe_merge=safe_merge)
        with pytest.warns(offsim.PlanWarning, match="departs"):  # the adapters are no longer called
            torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)
        model.unmerge_adapter(), plain.unmerge_adapter()
        torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)
        merged = model.merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), plain.merge_and_unload().state_dict())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_diffusers_fuses_and_unfuses_a_lora(device):
    model, inputs = CASES["b_flux"].build().eval(), CASES["b_flux"].inputs(0)
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], **LORA))
    plain = copy.deepcopy(model)
    with applied_on(device, model, half_resident(model, lambda: model(**inputs), calls=2)):
        model.fuse_lora(lora_scale=0.5), plain.fuse_lora(lora_scale=0.5)
        with pytest.warns(offsim.PlanWarning, match="departs"):
            torch.testing.assert_close(model(**inputs), plain(**inputs))
        model.unfuse_lora(), plain.unfuse_lora()
        torch.testing.assert_close(model(**inputs), plain(**inputs))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("device", "resident"), [("cpu", "*"), ("cuda", ["decoder.mid_block"])])
def test_an_sdxl_pipeline_upcasts_its_vae_and_casts_it_back(device, resident, tmp_path):
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(4,), layers_per_block=1, sample_size=8, attention_head_dim=2, norm_num_groups=1,
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), cross_attention_dim=4,
        addition_embed_type="text_time", addition_time_embed_dim=2, projection_class_embeddings_input_dim=16,
    ).half()  # fmt: skip
    vae = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=1).half()
    scheduler = diffusers.EulerDiscreteScheduler()
    pipeline = diffusers.StableDiffusionXLPipeline(vae, None, None, None, None, unet, scheduler)
    pipeline.set_progress_bar_config(disable=True)
    shapes = {"prompt_embeds": (1, 3, 4), "pooled_prompt_embeds": (1, 4), "latents": (1, 4, 8, 8)}
    inputs = {name: torch.randn(shape).half() for name, shape in shapes.items()}
    types = []
    vae.decoder.register_forward_hook(lambda _, inputs, output: types.append(output.dtype))

    def call():
        return pipeline(**inputs, guidance_scale=0, num_inference_steps=2, output_type="pt").images

    with offsim.record(pipeline) as recording:
        expected = call()
    weights = copy.deepcopy(vae.state_dict())
    decisions = {"format": "offsim-plan", "version": 1, "components": {"vae": {"resident": resident}}}
    (plan := tmp_path / "plan.json").write_text(json.dumps(decisions))
    with applied_on(device, pipeline, plan, workload=recording):
        with pytest.warns(offsim.PlanWarning, match="vae.* no longer has the size that was planned"):
            torch.testing.assert_close(call(), expected)
        torch.testing.assert_close(call(), expected)
    assert set(types) == {torch.float32}
    torch.testing.assert_close(vae.state_dict(), weights, rtol=0, atol=0)


def t5():
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, eos_token_id=None, **sizes)
    return transformers.T5ForConditionalGeneration(config), TOKENS


def whisper():
    config = transformers.WhisperConfig(
        vocab_size=16, d_model=8, num_mel_bins=4, max_source_positions=4, max_target_positions=16,
        encoder_layers=2, decoder_layers=2, encoder_attention_heads=2, decoder_attention_heads=2,
        encoder_ffn_dim=16, decoder_ffn_dim=16, pad_token_id=0, bos_token_id=1, eos_token_id=2,
        decoder_start_token_id=1, begin_suppress_tokens=None,
    )  # fmt: skip
    return transformers.WhisperForConditionalGeneration(config), torch.randn(1, 4, 8)


@pytest.mark.parametrize("build", [t5, whisper])
def test_an_encoder_decoder_generates_again_and_again_with_no_warning(build):
    torch.manual_seed(0)
    model, given = build()
    model.eval()

    def generate(tokens=4):
        return model.generate(given, min_new_tokens=tokens, max_new_tokens=tokens)

    lengths = 4, 4, 2, 7, 1, 4
    expected = list(map(generate, lengths))
    with applied_on("cpu", model, half_resident(model, generate)) as applied:
        torch.testing.assert_close(list(map(generate, lengths)), expected)
        assert applied.on_demand_bytes == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_calling_an_inner_module_gives_one_warning(device):
    model = llama()
    expected = model.model(TOKENS).last_hidden_state
    with applied_on(device, model, half_resident(model, lambda: model(TOKENS), calls=2)):
        with pytest.warns(offsim.PlanWarning, match="the plan has no call of") as caught:
            torch.testing.assert_close(model.model(TOKENS).last_hidden_state, expected)
        assert len(caught) == 1
