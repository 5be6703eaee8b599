"""published_language.py: the manual's tables are current, and its rows and models are the sources'."""

import json
import math
import subprocess
import sys

import pytest

import published_gguf
import published_language
import published_language_runs
from command_line import ROOT, result

TOOL = ROOT / "tools/accuracy/published_language.py"
REFERENCE = ROOT.parent / "shared/reference/llm-measurements.json"
GIB = 1 << 30


def test_the_manual_is_current_and_the_presets_have_the_fitted_constants():
    done = subprocess.run([sys.executable, TOOL, "--check"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    page = (ROOT / "docs/appendix/published.md").read_text().partition("## Language models")[2]
    assert done.stdout in page
    rows = {cells[0]: cells[1:] for line in page.splitlines() if (cells := line.strip("| ").split(" | "))}
    assert int(rows["Decoding"][1].rstrip("%")) <= 12
    assert int(rows["Prefill"][1].rstrip("%")) <= 25
    assert int(rows["Peak VRAM"][2].rstrip("%")) <= 5
    right, of = rows["Whether a cache of experts wins"][0].split(" of ")
    assert int(of) - int(right) <= 1  # the near tie that the page names
    peers = [cells for name, cells in rows.items() if name.startswith(("`quantprobe`", "`llmfit`")) and cells]
    assert len(peers) == 4
    assert all(int(ours.rstrip("%")) < int(theirs.rstrip("%")) for _, theirs, ours in peers)


@pytest.mark.skipif(not REFERENCE.is_file(), reason=f"{REFERENCE} is absent")
def test_each_published_figure_is_predicted_or_said_to_be_left_out():
    keys = ("tg_tok_s", "pp_tok_s", "pp_8192_tok_s", "pp_32k_tok_s", "vram_mib")
    for study in json.loads(REFERENCE.read_text())["studies"]:
        theirs = {row[key] for row in study["rows"] for key in keys if row.get(key)}
        ours = {
            case.measured
            for case in published_language_runs.all_cases()
            if case.facts["id"] == study["id"] and case.kind != "fits"
        }
        assert ours <= theirs, study["id"]
        assert ours == theirs or study["id"] in published_language_runs.published()["left_out"], study["id"]


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        ("llama-7b q4_0", 3.56 * GIB),
        ("qwen2.5-32b q4_k_m", 18.50 * GIB),
        ("qwen3-8b q4_k_m", 4.68 * GIB),
        ("qwen3-30b-a3b q4_k_m", 17.28 * GIB),
        ("qwen3.6-35b-a3b ud-q4_k_m", 20.60 * GIB),
        ("qwen3.8-27b ud-q4_k_m", 15.32 * GIB),
        ("qwen3-coder-next q4_k_m", 48.5e9),
        ("gpt-oss-20b mxfp4", 11.27 * GIB),
        ("glm-5.3-flash ud-iq2_xxs", 102e9),
        ("mixtral-8x7b hqq", 17.54e9),
    ],
)
def test_a_model_has_the_size_that_its_study_states(name, stated):
    assert published_language_runs.file_of(name).stat().st_size == pytest.approx(stated, rel=0.01)


def test_a_file_of_400_gb_is_read_from_its_header():
    path = published_language_runs.file_of("deepseek-v3 q4_k_m")
    assert path.stat().st_size > 400e9
    assert not result("simulate", path, "--steps", 1, "--gpu", "rtx-4090", "-s", "resident")["fits"]


def test_a_computers_own_figures_do_not_reach_its_fit():
    cases, stored = published_language.all_cases(), json.loads(published_language.STORE.read_text())
    spoilt = {
        key: known | {"predicted": known["predicted"] * 1.3} if key.startswith("homelab") else known
        for key, known in stored.items()
    }
    assert published_language.fit_without("homelab", cases, spoilt) == published_language.fit_without(
        "homelab", cases, stored
    )
    assert published_language.fit_without(None, cases, spoilt) != published_language.fit_without(
        None, cases, stored
    )


@pytest.mark.parametrize(("layers", "bytes_per_s"), [(99, 1e12), (0, 1e11)])
def test_on_the_ideal_machine_a_token_takes_its_bytes_over_the_rate(layers, bytes_per_s):
    model, mix = published_gguf.FILES["llama-7b q4_0"]
    shapes, types = published_gguf.shapes_of(model), published_gguf.types_of(model, mix)
    read = math.fsum(
        published_gguf.size_of(shapes[name], types[name]) for name in shapes if name != "token_embd.weight"
    )
    path = published_language_runs.file_of("llama-7b q4_0")
    answer = result(
        "simulate",
        path,
        "--gpu",
        "ideal",
        "--tokens",
        1,
        "--steps",
        1,
        "-s",
        f"llama-cpp:n_gpu_layers={layers}",
    )
    assert 1 / answer["tokens_per_s"] == pytest.approx(read / bytes_per_s, rel=0.01)
