"""Records one call of a real diffusers pipeline on the meta device."""

import copy
import inspect
import itertools
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import PIL.Image
import torch

import offsim
from offsim.catalog.autoencoders import (
    convert_vae,
    is_widened_for_calls,
    set_vae_switches,
    vae_switches,
    vae_type,
)
from offsim.catalog.build import build_parts, find_class
from offsim.catalog.experts import expert_defaults, set_expert_form
from offsim.catalog.recipe import Recipe
from offsim.catalog.repeated_tiles import spare_repeated_tiles
from offsim.catalog.repeats import Repeats, calls_of
from offsim.catalog.settings import TYPES, Settings, as_text, over_defaults
from offsim.catalog.stand_ins import WORD, without_text_tools
from offsim.catalog.stored_weights import add_storage
from offsim.errors import RecordingError
from offsim.files import Json
from offsim.recorder.known_values import known_values
from offsim.recorder.pipeline_settings import DENOISERS, offload_settings
from offsim.recorder.recording import Recording, pipeline_members

SHORT_PROMPT_WORDS = 32
GUIDANCE_SCALE = 5.0  # any value above 1 does the same work
USUAL_STEPS, USUAL_SIDE, USUAL_FRAMES = 50, 1024, 121
SIDES = "height", "width"
# The arguments of `__call__` that take each setting.
ARGUMENTS = {
    "height": ["height"],
    "width": ["width"],
    "frames": ["num_frames", "video_length", "frames"],
    "batch": ["num_images_per_prompt", "num_videos_per_prompt", "batch_size"],
    "tokens": ["max_sequence_length"],
}
# Pipelines with these in their names are used with an image, even where the argument is optional.
IMAGE_TASKS = re.compile(
    "Img2Img|Image(To|2)Video|I2[VI]|Inpaint|Edit|Fill|Kontext|Pix2Pix|Layered|Refiner|Upscale|SuperResolution"
    "|Adapter|ControlNet|VideoToWorld"
)
# With these, a language model first writes a longer prompt, for as many tokens as its weights decide.
PROMPT_WRITERS = "enable_prompt_rewrite", "use_pe"
MOST_BOUNDARY_STEPS = 100  # for longer runs, two denoisers keep the shares that they have in this one

Parameters = Mapping[str, inspect.Parameter]


def record_pipeline(recipe: Recipe, given: Settings, arguments: Json) -> Json:
    pipeline = _build_pipeline(recipe)
    pipeline.set_progress_bar_config(disable=True)
    parameters = inspect.signature(pipeline.__call__).parameters
    defaults = _defaults(pipeline, parameters) | recipe.defaults
    settings = over_defaults(given, defaults, recipe.name)
    members = pipeline_members(pipeline)
    for member in members.values():
        set_expert_form(member, settings)
    set_vae_switches(getattr(pipeline, "vae", None), settings)
    if settings.get("vae_dtype") != defaults.get("vae_dtype"):
        recipe = _with_vae_in(recipe, pipeline, str(settings["vae_dtype"]))
    is_prompt_sized = recipe.pads_prompt is False or (recipe.pads_prompt is None and "tokens" in given)
    made_up = _call_arguments(recipe, parameters, settings, is_prompt_sized)
    chooses_size = _chooses_size(pipeline, parameters, given | recipe.defaults | arguments)
    if chooses_size:
        del made_up["height"], made_up["width"]
    arguments = made_up | recipe.arguments | arguments
    _refuse_missing_arguments(recipe, parameters, arguments)

    repeats, recording = Repeats(members), _recording_of(pipeline, recipe.name)
    for member in members.values():
        spare_repeated_tiles(member, recording)
    with (
        without_text_tools(pipeline, members),
        known_values(lambda: recording.running_trace is None) as values,
        recording,
    ):
        output = pipeline(**arguments)[0]
    workload = recording.to_dict()
    repeats.restore(workload)
    for component in workload["components"]:
        if part := recipe.parts.get(component["name"]):
            add_storage(component, part, members[component["name"]])

    if chooses_size and isinstance(output, torch.Tensor) and output.dim() >= 4:
        settings |= {"height": output.shape[-2], "width": output.shape[-1]}
    names = [workload["components"][component]["name"] for component, _ in calls_of(workload)]
    passes = _denoising_passes(names)
    steps = arguments.get("num_inference_steps") or max(passes, 1)  # some have a fixed list of time steps
    workload["description"] = _description(recipe, settings, steps)
    workload["settings"] = as_text(settings) | offload_settings(pipeline, list(members), names)
    workload["assumptions"] = [*values.assumptions, *_size_changes(recipe, settings, output)]
    if any(name in parameters and parameters[name].default for name in PROMPT_WRITERS):
        workload["assumptions"].append(
            "The pipeline's rewriting of the prompt is switched off, and not timed."
        )
    if (per_step := round(passes / steps)) > 1:
        workload["settings"]["passes_per_step"] = str(per_step)
    if boundaries := _first_denoiser_steps(pipeline):
        workload["first_denoiser_steps"] = boundaries
    return workload


def _denoising_passes(calls: list[str]) -> int:
    """Of one run of the steps. A video in chunks has several, with its VAE between them."""
    runs = itertools.groupby(calls, key=lambda name: name.startswith(("text_encoder", "vae")))
    return max((sum(name.startswith(DENOISERS) for name in run) for _, run in runs), default=0)


def _build_pipeline(recipe: Recipe) -> Any:
    """Like `from_pretrained`, leaves out what the class does not take, and gives None for the rest."""
    kind = find_class(f"diffusers.{recipe.pipeline}")
    if hasattr(kind, "_backends"):  # a placeholder, which says what to install
        kind()
    _refuse_guardrail(kind)
    given = build_parts(recipe.parts) | recipe.pipeline_config | {"enable_safety_checker": False}
    expected = list(inspect.signature(kind.__init__).parameters.values())[1:]
    keywords = {
        each.name: given.get(each.name)
        for each in expected
        if each.name in given or (each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD)
    }
    # AnimateDiff's pipelines build a new UNet, with the adapter's layers in it.
    with torch.device("meta") if "motion_adapter" in keywords else nullcontext():
        return kind(**keywords)


def _refuse_guardrail(kind: type) -> None:
    has_guardrail = hasattr(inspect.getmodule(kind), "CosmosSafetyChecker")
    if has_guardrail and "enable_safety_checker" not in inspect.signature(kind).parameters:
        raise RecordingError(
            f"{kind.__name__} runs only with NVIDIA's guardrail, which needs its weights and real frames; "
            "name transformer/config.json to record the denoiser alone, or load the pipeline and use "
            "offsim.record"
        )


def _with_vae_in(recipe: Recipe, pipeline: Any, dtype: str) -> Recipe:
    part = recipe.parts["vae"]
    assert part is not None
    convert_vae(pipeline.vae, getattr(torch, TYPES[dtype]))
    parts = recipe.parts | {"vae": replace(part, dtype=TYPES[dtype])}
    return replace(recipe, title=f"{recipe.title} (VAE changed to {dtype})", parts=parts)


def _chooses_size(pipeline: Any, parameters: Parameters, given: Mapping[str, object]) -> bool:
    if hasattr(pipeline, "unet") and not _denoiser_config(pipeline).get("sample_size"):
        return False
    return all(
        side in parameters and parameters[side].default is None and side not in given for side in SIDES
    )


def _recording_of(pipeline: Any, name: str) -> Recording:
    """A recording lists the weights as they are when it is made, so the VAE is widened for that moment."""
    if not is_widened_for_calls(pipeline):
        return offsim.record(pipeline, name=name)
    pipeline.vae.float()
    recording = offsim.record(pipeline, name=name)
    pipeline.vae.half()
    return recording


def _first_denoiser_steps(pipeline: Any) -> list[int]:
    """Wan 2.2 hands over to its second denoiser where the time step falls below a boundary."""
    ratio = pipeline.config.get("boundary_ratio")
    if ratio is None or getattr(pipeline, "transformer_2", None) is None:
        return []
    scheduler, counts = copy.deepcopy(pipeline.scheduler), []
    for steps in range(1, MOST_BOUNDARY_STEPS + 1):
        scheduler.set_timesteps(steps)
        counts.append(
            min(steps, int((scheduler.timesteps >= ratio * scheduler.config.num_train_timesteps).sum()))
        )
    return counts


def _refuse_missing_arguments(recipe: Recipe, parameters: Parameters, arguments: Json) -> None:
    for name, parameter in parameters.items():
        is_required = (
            parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        )
        if is_required and name not in arguments:
            raise RecordingError(
                f"{recipe.pipeline} needs `{name}`, which offsim cannot make up; give it as "
                f"offsim.catalog.record_config(source, arguments={{{name!r}: ...}})"
            )


def _defaults(pipeline: Any, parameters: Parameters) -> Settings:
    defaults: Settings = {}
    for setting, names in ARGUMENTS.items():
        for name in parameters.keys() & names:
            if isinstance(parameters[name].default, int):
                defaults[setting] = parameters[name].default
            elif setting in SIDES:
                defaults[setting] = _native_side(pipeline, setting)
            elif setting == "frames":
                defaults[setting] = _denoiser_config(pipeline).get("sample_frames", USUAL_FRAMES)
    if "image" in parameters:
        is_needed = parameters["image"].default is inspect.Parameter.empty
        defaults["references"] = int(is_needed or bool(IMAGE_TASKS.search(type(pipeline).__name__)))
    if "true_cfg_scale" in parameters:  # these guide only when they are given a negative prompt
        defaults["guidance"] = False
    elif "guidance_scale" in parameters and _has_unconditional_pass(pipeline):
        scale = parameters["guidance_scale"].default
        is_on = not isinstance(scale, float | int) or scale > 1
        defaults["guidance"] = is_on and not pipeline.config.get("is_distilled")
    defaults |= vae_switches(getattr(pipeline, "vae", None)) | vae_type(pipeline)
    for member in pipeline_members(pipeline).values():
        defaults |= expert_defaults(member)
    return defaults


def _has_unconditional_pass(pipeline: Any) -> bool:
    """Otherwise `guidance_scale` is only a number that the denoiser embeds, as in FLUX.2."""
    variables = inspect.unwrap(type(pipeline).__call__).__code__.co_varnames
    return any("negative" in name or "uncond" in name for name in variables)


def _denoiser_config(pipeline: Any) -> Json:
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    return dict(getattr(denoiser, "config", {}))


def _native_side(pipeline: Any, side: str) -> int:
    config = _denoiser_config(pipeline)
    latent = getattr(pipeline, "default_sample_size", config.get(f"sample_{side}", config.get("sample_size")))
    scale = getattr(pipeline, "vae_scale_factor", getattr(pipeline, "vae_scale_factor_spatial", 1))
    return int(latent * scale) if isinstance(latent, int) else USUAL_SIDE


def _call_arguments(
    recipe: Recipe, parameters: Parameters, settings: Settings, is_prompt_sized: bool
) -> Json:
    short_prompt = " ".join([WORD] * SHORT_PROMPT_WORDS)
    usual_steps = getattr(parameters.get("num_inference_steps"), "default", None)
    wanted: Json = {
        "prompt": short_prompt,
        "num_inference_steps": recipe.steps or (usual_steps if isinstance(usual_steps, int) else USUAL_STEPS),
        "output_type": "pt",
        "return_dict": False,
        "clean_caption": False,  # needs further libraries, and changes no shape
        "use_resolution_binning": False,
        **dict.fromkeys(PROMPT_WRITERS, False),
    }
    for setting, names in ARGUMENTS.items():
        wanted |= dict.fromkeys(names, settings[setting]) if setting in settings else {}
    if is_prompt_sized:
        wanted["prompt"] = " ".join([WORD] * (int(settings["tokens"]) + recipe.template_tokens))
        if recipe.pads_prompt is False and not recipe.template_tokens:
            wanted["max_sequence_length"] = max(settings["tokens"], parameters["max_sequence_length"].default)
    scale = "true_cfg_scale" if "true_cfg_scale" in parameters else "guidance_scale"
    if settings.get("guidance"):
        wanted |= {scale: GUIDANCE_SCALE, "negative_prompt": short_prompt}
    elif "guidance" in settings:
        wanted |= {scale: 0.0, "audio_guidance_scale": 0.0}
    size = int(settings.get("width", USUAL_SIDE)), int(settings.get("height", USUAL_SIDE))
    blank = PIL.Image.new("RGB", size)
    if references := int(settings.get("references", 0)):
        wanted["image"] = blank if references == 1 else [blank] * references
        wanted["mask_image"] = PIL.Image.new("L", size, 255)
    if "Control" in recipe.pipeline:
        wanted["control_image"] = blank
    if "Union" in recipe.pipeline:
        wanted["control_mode"] = 0
    if "Pyramid" in recipe.pipeline:  # it would make one on the device, and meta has none
        wanted["generator"] = torch.Generator()
    return {name: value for name, value in wanted.items() if name in parameters}


def _description(recipe: Recipe, settings: Settings, steps: int) -> str:
    references = settings.get("references")
    phrases = {
        f"{settings.get('width')}x{settings.get('height')}": "height" in settings,
        f"{settings.get('frames')} frames": "frames" in settings,
        f"{references} reference image{'s' * (references != 1)}": references,
        f"batch {settings.get('batch')}": settings.get("batch", 1) != 1,
        f"{steps} steps" + (" with guidance" if settings.get("guidance") else ""): True,
        "tiled VAE": settings.get("vae_tiling"),
        "sliced VAE": settings.get("vae_slicing"),
        "no expert skipped": settings.get("experts") == "all",
    }
    return ", ".join([recipe.title, *(phrase for phrase, applies in phrases.items() if applies)])


def _size_changes(recipe: Recipe, settings: Settings, output: object) -> list[str]:
    """Pipelines round the size that they are asked for, and HiDream's rescales it to one megapixel."""
    if not isinstance(output, torch.Tensor) or output.dim() < 4 or "height" not in settings:
        return []
    asked, made = f"{settings['width']}x{settings['height']}", f"{output.shape[-1]}x{output.shape[-2]}"
    if output.dim() == 5 and "frames" in settings:
        asked, made = f"{asked}x{settings['frames']}", f"{made}x{output.shape[1]}"
    return (
        [] if asked == made else [f"Asked for {asked}, {recipe.pipeline} makes {made}, so that is recorded."]
    )
