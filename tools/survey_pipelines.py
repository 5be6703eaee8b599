"""Records every text-to-image and text-to-video pipeline class of the installed diffusers from its configs.

The configs are made here: the classes that each pipeline declares, with their default sizes and few blocks.
"""

import argparse
import inspect
import json
import logging
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import diffusers
import transformers
from diffusers.pipelines import auto_pipeline

from offsim.catalog import record_config
from offsim.catalog.build import find_class
from offsim.catalog.diffusers_inputs import TEXT_WIDTHS
from offsim.errors import RecordingError
from offsim.files import Json
from survey_configs import CHANGES, usual_config

# Of the pipelines that take a prompt, these start from something else too, or make no picture.
OTHER_TASKS = re.compile(
    "Img2Img|Image(To|2)Video|I2[VI]|Inpaint|Edit(?!ing)|Fill|Pix2Pix|Upscale|SuperRes|Control|Adapter|Video(To|2)"
    "|Audio|Music|AceStep|Spectrogram|Prior|Decoder|Refine|Blip|Cycle|Depth2|DualGuided|TextImage|Transfer|ShapE"
    "|Gemma|LLaDA|Layered|Framepack|WanAnimate|SanaWM|LTX2(HDR|InContext)|ConsisID|^PIA|^KandinskyPipeline"
)
ABSENT = re.compile(
    "safety_checker|feature_extractor|^image_encoder|watermarker|transformer_2|enhancer|^pe|duration_head|^siglip"
    "|^sound_|ocr_guider"
)
BLOCK_COUNTS = re.compile(r"(num|n)_(\w+_)?layers|num_(text|visual)_blocks|depth")
FEW_BLOCKS = 2


def pipeline_classes() -> list[str]:
    mappings = (
        auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING,
        auto_pipeline.AUTO_TEXT2VIDEO_PIPELINES_MAPPING,
    )
    names = {kind.__name__ for mapping in mappings for kind in mapping.values()}
    for name in dir(diffusers):
        if name.endswith("Pipeline") and not OTHER_TASKS.search(name):
            kind = getattr(diffusers, name)
            is_placeholder = hasattr(kind, "_backends")  # its library is not installed
            if "prompt" in inspect.signature(kind.__call__).parameters or (
                is_placeholder and "Kolors" in name
            ):
                names.add(name)
    return sorted(names)


def _declared_class(member: inspect.Parameter) -> str | None:
    """None for an option, such as a switch."""
    kind = next(iter(getattr(member.annotation, "__args__", ())), member.annotation)
    name = kind.partition(" ")[0] if isinstance(kind, str) else getattr(kind, "__name__", "")
    if "tokenizer" in member.name:
        return f"transformers.{name if 'Tokenizer' in name else 'PreTrainedTokenizerFast'}"
    if "scheduler" in member.name and not name.endswith("Scheduler"):
        return "diffusers.DDIMScheduler"
    name = name.replace("PreTrainedModel", "Model")
    if "Processor" in name or name in dir(transformers):
        return f"transformers.{name}"
    if name in dir(diffusers):
        return f"diffusers.{name}"
    path = getattr(kind, "__module__", "")
    return f"{path}.{name}" if path.startswith("diffusers.pipelines.") else None


def _defaults_of(class_path: str) -> Json:
    parameters = inspect.signature(find_class(class_path).__init__).parameters
    return {name: each.default for name, each in parameters.items() if each.default is not each.empty}


def _members(pipeline: str) -> tuple[dict[str, tuple[str, Json]], Json]:
    """Each member's class and config, and the pipeline's options."""
    changes: Json = {}
    for pattern, members in CHANGES:
        for name, change in members.items() if re.search(pattern, pipeline) else ():
            changes[name] = changes.get(name, {}) | change if isinstance(change, dict) else change
    declared = list(inspect.signature(getattr(diffusers, pipeline).__init__).parameters.values())[1:]
    classes = {
        each.name: changes.get(each.name, {}).get("class") or _declared_class(each)
        for each in declared
        if (each.name in changes or not ABSENT.search(each.name))
        and isinstance(changes.get(each.name, {}), dict)
    }
    denoiser = next((name for name in ("transformer", "unet") if classes.get(name)), None)
    sizes = _defaults_of(classes[denoiser] or "") | changes.get(denoiser, {}) if denoiser else {}
    width = next((sizes[key] for key in TEXT_WIDTHS if isinstance(sizes.get(key), int)), 768)
    found = {}
    for name, class_path in classes.items():
        if class_path:
            change = {key: value for key, value in changes.get(name, {}).items() if key != "class"}
            config = usual_config(class_path, change.pop("width", width))
            if class_path.startswith("diffusers."):
                counts = {
                    key: n for key, n in _defaults_of(class_path).items() if BLOCK_COUNTS.fullmatch(key)
                }
                config = {key: min(n, FEW_BLOCKS) for key, n in counts.items() if isinstance(n, int)} | config
            found[name] = class_path, config | change
    return found, {key: value for key, value in changes.items() if not isinstance(value, dict | None)}


def write_configs(pipeline: str, folder: Path) -> None:
    members, index = _members(pipeline)
    for name, (class_path, config) in members.items():
        library, _, class_name = class_path.removeprefix("diffusers.pipelines.").rpartition(".")
        index[name] = [library, class_name]
        prefix = next((f"{kind}_" for kind in ("scheduler", "guider", "tokenizer") if kind in name), "")
        (folder / name).mkdir()
        (folder / name / f"{prefix}config.json").write_text(json.dumps(config))
    (folder / "model_index.json").write_text(json.dumps(index | {"_class_name": pipeline}))


def record_class(pipeline: str, **settings: Any) -> Json:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / pipeline
        folder.mkdir()
        write_configs(pipeline, folder)
        return record_config(folder, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="CLASS", nargs="*", help="default: all of them")
    names = parser.parse_args().names or pipeline_classes()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    recorded = 0
    for name in names:
        try:
            workload = record_class(name)
        except (RecordingError, ImportError) as refusal:
            print(f"refused   {name}: {' '.join(str(refusal).split())}", flush=True)
        else:
            recorded += 1
            print(f"recorded  {workload['description']}", flush=True)
    print(f"{recorded} of {len(names)} classes of diffusers {diffusers.__version__} record")


if __name__ == "__main__":
    main()
