"""The committed catalog against independent figures and against its recipes."""

import functools
import gzip
import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from command_line import result
from offsim.catalog import NAMES, RECIPES, record_config
from offsim.catalog.fingerprint import PACKAGE, recorder_fingerprint
from record_helpers import kernels, peak_bytes, steps

CATALOG = Path(__file__).parents[3] / "workloads" / "catalog"

# Parameters, parameter tensors, and matmul, convolution and attention FLOPs of the bare classes:
# torch's FlopCounterMode on meta, with diffusers 0.40.0 and transformers 5.17.0. Of a VAE, the decoder.
CLIP_L = 123_060_480, 196, 13_079_937_024, 0, 218_566_656
FLUX_DECODER = 49_545_475, 138, 34_359_738_368, 9_888_088_457_216, 549_755_813_888
HIDREAM = 17_105_733_184, 1615, 67_926_230_302_720, 0, 9_865_003_008_000
REFERENCE = {
    "flux-dev/text_encoder": CLIP_L,
    "flux-dev/text_encoder_2": (4_762_310_656, 219, 4_741_643_894_784, 0, 103_079_215_104),
    "flux-dev/transformer": (11_901_408_320, 1160, 59_512_255_414_272, 0, 14_872_398_004_224),
    "flux-dev/vae": FLUX_DECODER,
    "hidream-i1/transformer": HIDREAM,
    "hidream-i1@experts-all/transformer": HIDREAM,
    "hunyuan-video/transformer": (
        12_821_012_544,
        1264,
        142_769_333_993_472,
        4_026_531_840,
        81_224_810_889_216,
    ),
    # generate() wants the logits of the last of the 512 tokens alone.
    "llama-3-8b/model": (
        8_030_261_248,
        291,
        7_684_770_234_368 - 511 * 2 * 4096 * 128_256,
        0,
        137_439_019_008,
    ),
    "qwen-image/transformer": (20_430_401_088, 1933, 62_648_766_431_232, 0, 15_655_155_793_920),
    "sd15/text_encoder": CLIP_L,
    "sd15/unet": (859_520_964, 686, 466_550_128_640, 887_892_213_760, 252_104_540_160),
    "wan-14b/transformer": (14_288_491_584, 1095, 785_428_415_774_720, 21_469_593_600, 892_920_397_824_000),
    "z-image-turbo/vae": FLUX_DECODER,
}
STAGES = {
    "flux-dev": {"text_encoder": 1, "text_encoder_2": 1, "transformer": 28, "vae": 1},
    "flux-kontext": {"text_encoder": 1, "text_encoder_2": 1, "vae": 1, "transformer": 28, "vae#2": 1},
    "flux2-dev": {"text_encoder": 1, "transformer": 50, "vae": 1},  # its guidance is an embedded number
    "hidream-i1": {f"text_encoder{n}": 1 for n in ("", "_2", "_3", "_4")} | {"transformer": 28, "vae": 1},
    "hunyuan-video": {"text_encoder": 1, "text_encoder_2": 1, "transformer": 30, "vae": 1},
    "llama-3-8b": {"prefill": 1, "decode": 32},
    "ltx-2": {"text_encoder": 2, "connectors": 1, "transformer": 40, "vae": 1, "audio_vae": 1, "vocoder": 1},
    "qwen-image": {"text_encoder": 1, "transformer": 50, "vae": 1},
    "sd15": {"text_encoder": 2, "unet": 50, "vae": 1},  # guidance doubles the batch
    "sdxl": {"text_encoder": 1, "text_encoder_2": 1, "unet": 50, "vae": 1},
    # With a shift of 3, the time step 3s / (1 + 2s) stays above the boundary of 0.875 while s >= 0.7.
    "wan22-a14b": {"text_encoder": 2, "transformer": 2 * 13, "transformer_2": 2 * 27, "vae": 1},
    "wan-14b": {"text_encoder": 2, "transformer": 100, "vae": 1},  # guidance doubles the calls
    "z-image-turbo": {"text_encoder": 1, "transformer": 9, "vae": 1},
}


@functools.cache
def load(name, folder=CATALOG):
    return json.loads(gzip.decompress((folder / f"{name}.json.gz").read_bytes()))


def component_of(path):
    name, part = path.split("/")
    return next(each for each in load(name)["components"] if each["name"] == part)


def flops_by_kind(component, pass_id=0):
    totals = Counter()
    for kernel in kernels(component, pass_id):
        totals[kernel["kind"]] += kernel["flops"]
    return [totals[kind] for kind in ("matmul", "convolution", "attention")]


@pytest.mark.parametrize("path", REFERENCE)
def test_a_component_has_the_reference_sizes_and_flops(path):
    component = component_of(path)
    parameters = {
        index: tensor
        for index, tensor in enumerate(component["tensors"])
        if tensor["kind"] == "parameter"
        and (not path.endswith("vae") or tensor["name"].startswith("decoder."))
    }
    elements, tensors, *flops = REFERENCE[path]
    assert (sum(tensor["elements"] for tensor in parameters.values()), len(parameters)) == (elements, tensors)
    # Wan's class keeps its norms and time embedder in float32.
    wider = 0.003 if path.startswith("wan") else 0
    assert sum(tensor["bytes"] for tensor in parameters.values()) == pytest.approx(2 * elements, rel=wider)
    assert flops_by_kind(component) == pytest.approx(flops, rel=0.001)
    assert set(parameters) <= {tensor for step in steps(component, "kernel") for tensor in step[2]}


@pytest.mark.parametrize(
    ("path", "billions"),
    [
        ("z-image-turbo/transformer", "6.15"),
        ("z-image-turbo/text_encoder", "4.0"),  # Qwen3-4B
        ("flux2-dev/transformer", "32"),
        ("flux2-dev/text_encoder", "24"),  # Mistral-Small-3.2-24B
        ("ltx-2/transformer", "19"),
        ("ltx-2/text_encoder", "12"),  # Gemma 3 12B
        ("sdxl/unet", "2.6"),
        ("wan22-a14b/transformer_2", "14"),
        ("qwen3-30b-a3b/model", "30.5"),
        ("gpt-oss-20b", "20.91"),
        ("mixtral-8x7b", "46.7"),
        ("llama-3.1-70b", "70.6"),
    ],
)
def test_a_component_has_its_published_size(path, billions):
    digits = len(billions.partition(".")[2])
    assert f"{result('show', path)['parameters'] / 1e9:.{digits}f}" == billions


@pytest.mark.parametrize("name", NAMES)
def test_a_pipeline_makes_the_size_that_the_catalog_states(name):
    assert not [sentence for sentence in load(name)["assumptions"] if sentence.startswith("Asked for")]


def test_kontext_attends_to_its_reference_image_too():
    lengths = {
        name: {
            kernel["shape"][2] for kernel in component_of(name)["kernels"] if kernel["kind"] == "attention"
        }
        for name in ("flux-dev/transformer", "flux-kontext/transformer")
    }
    assert list(lengths.values()) == [{512 + 64 * 64}, {512 + 2 * 64 * 64}]


def test_kontext_does_not_fit_the_3090_that_ran_out_of_memory():
    """As reported in issue 479 of black-forest-labs/flux."""
    assert result("simulate", "flux-kontext", "--gpu", "rtx-3090", "-s", "accelerate-model")["fits"] is False


@pytest.mark.parametrize("name", ["sdxl", "wan-14b", "wan22-a14b"])
def test_a_vae_that_decodes_in_float32_is_recorded_so(name):
    vae = component_of(f"{name}/vae")
    assert {tensor["dtype"] for tensor in vae["tensors"]} == {"float32"}
    assert {kernel["dtype"] for kernel in vae["kernels"] if kernel["kind"] == "convolution"} == {"float32"}


def test_the_steps_of_wan_22_are_shared_between_its_denoisers():
    got = result(
        "simulate", "wan22-a14b", "--steps", 4, "--weights", "int8", "--gpu", "ideal", "-s", "resident"
    )
    assert [stage["name"] for stage in got["stages"]] == list(STAGES["wan22-a14b"])
    assert len(got["passes"]) == 2 + 4 * 2 + 1


@pytest.mark.parametrize("name", STAGES)
def test_a_workload_runs_its_stages_in_order(name):
    stages = [(each["name"], sum(times for _, times in each["passes"])) for each in load(name)["stages"]]
    assert stages == list(STAGES[name].items())
    predicted = result("simulate", name, "--schedule", "resident", "--gpu", "ideal")
    assert [stage["name"] for stage in predicted["stages"]] == list(STAGES[name])
    assert len(predicted["passes"]) == sum(STAGES[name].values())


def test_flux_holds_no_score_matrix_and_enters_its_vae_through_decode():
    assert peak_bytes(component_of("flux-dev/transformer")) < 24 * 4608 * 4608 * 2
    vae = component_of("flux-dev/vae")
    assert vae["passes"][0]["entry"] == "decode"
    assert "encoder" in [module["name"] for module in vae["modules"]]


def test_a_decode_step_multiplies_one_token_and_holds_the_cache():
    model = component_of("llama-3-8b/model")
    matrices = 8_030_261_248 - 128_256 * 4096 - 65 * 4096  # less the embedding and the norms
    assert flops_by_kind(model, 1) == [2 * matrices, 0, 32 * 4 * 513 * 4096]
    cache = 32 * 2 * 512 * 1024 * 2  # layers, keys and values, tokens, width, bytes
    assert cache <= peak_bytes({"passes": model["passes"][1:2]}) < 1.1 * cache


@pytest.mark.parametrize(
    ("name", "in_each_layer"),
    [
        ("hidream-i1", 2),  # `bincount`, and the copy of its result to the host
        ("hidream-i1@experts-all", 8),  # a masked read and a masked write for each of four experts
    ],
)
def test_hidream_syncs_as_its_branch_does_and_says_that_routing_is_assumed(name, in_each_layer):
    assert len(steps(component_of(f"{name}/transformer"), "sync")) // 48 == in_each_layer
    assert any("routing is assumed" in sentence for sentence in load(name)["assumptions"])


def test_compiling_helps_hidream_more_where_it_calls_all_experts():
    """diffusers PR 11477 measured 26.6 s to 24.8 s skipping, and 25.9 s to 19.5 s with all experts."""

    def step(*options):
        return result("simulate", "hidream-i1/transformer", "--gpu", "h100", "-s", "resident", *options)[
            "step_s"
        ]

    skipping, calling_all = (
        step("--compile", "full"),
        step("--experts", "all", "--compile", "full", "--fullgraph"),
    )
    assert calling_all < skipping < step()


def test_two_block_has_the_sizes_that_its_widths_imply():
    workload = load("two-block")
    [component] = workload["components"]
    matrices = (2 + 2 * (4 + 8)) * 1024 * 1024
    vectors = (2 + 2 * (4 + 5 + 4)) * 1024
    assert sum(tensor["bytes"] for tensor in component["tensors"]) == 4 * (matrices + vectors)
    assert flops_by_kind(component) == [2 * 2 * matrices, 0, 2 * 4 * 2 * 2 * 1024]
    assert workload["stages"] == [{"name": "model", "component": 0, "passes": [[0, 10]]}]


def test_every_file_is_indexed_and_was_recorded_from_its_present_recipe_by_the_present_recorder():
    index = json.loads((CATALOG / "index.json").read_text())
    assert {f"{stem}.json.gz" for stem in index} == {path.name for path in CATALOG.glob("*.gz")}
    assert {entry["name"] for entry in index.values()} == set(NAMES)
    assert {entry["recorder"] for entry in index.values()} == {recorder_fingerprint()}, "run `./run catalog`"
    for stem, entry in index.items():
        assert entry["recipe"] == RECIPES[entry["name"]].fingerprint(), f"run `./run catalog {entry['name']}`"
        assert entry["settings"].items() <= load(stem)["settings"].items()


@pytest.mark.parametrize(
    ("file", "source", "matters"),
    [
        ("recorder/kernels.py", "def flops(n):\n    return 3 * n\n", True),
        ("recorder/kernels.py", "def flops(n):\n    return 2 + n\n", True),
        ("recorder/added.py", "LIMIT = 0\n", True),
        ("catalog/pipelines.py", "LIMIT = 0\n", True),
        ("recorder/kernels.py", 'def flops(\n  n,\n):\n  """Two each."""\n  return (2*n)  # why\n', False),
        ("catalog/recipes.py", "LIMIT = 0\n", False),
    ],
)
def test_the_recorder_fingerprint_follows_code_and_not_its_layout(tmp_path, file, source, matters):
    for folder in "catalog", "recorder":
        shutil.copytree(PACKAGE / folder, tmp_path / folder)
    (tmp_path / "recorder/kernels.py").write_text("def flops(n):\n    return 2 * n\n")
    before = recorder_fingerprint(tmp_path)
    (tmp_path / file).write_text(source)
    assert (recorder_fingerprint(tmp_path) != before) == matters


@pytest.mark.parametrize("name", ["two-block", "sd15"])  # the quickest to record
def test_a_committed_file_equals_a_fresh_recording(name):
    builds_differ = {"libraries": None}  # CPU and CUDA builds of one torch have different version strings
    is_current = json.loads(json.dumps(record_config(name))) | builds_differ == load(name) | builds_differ
    assert is_current, "run `./run catalog`"


def test_the_command_lists_the_valid_names(tmp_path):
    command = [sys.executable, "-m", "offsim.catalog", tmp_path, "flux"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2
    assert "flux-dev, flux-kontext" in refused.stderr
