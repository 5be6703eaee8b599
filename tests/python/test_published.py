"""published.py: the manual's tables are current, its rows are the sources', and its fit is blind."""

import json
import subprocess
import sys
import tomllib

import pytest

import published
import published_files
import published_fit
import published_runs
from command_line import ROOT, result, run

TOOL = ROOT / "tools/accuracy/published.py"
REFERENCE = ROOT.parent / "shared/reference/measurements.json"


def test_the_manual_is_current_and_the_presets_have_the_fitted_costs():
    done = subprocess.run([sys.executable, TOOL, "--check"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout in (ROOT / "docs/appendix/published.md").read_text()
    lines = (line.strip("| ").split(" | ") for line in done.stdout.splitlines())
    medians = {cells[0]: int(cells[3].rstrip("%")) for cells in lines if cells[-1].endswith("%")}
    assert medians["Time, all"] <= 25
    assert medians["Peak VRAM"] <= 5
    assert medians["Peak RAM"] <= 20


@pytest.mark.skipif(not REFERENCE.is_file(), reason=f"{REFERENCE} is absent")
def test_the_rows_have_the_published_figures():
    reference = {study["id"]: study["rows"] for study in json.loads(REFERENCE.read_text())}
    studies = {
        each["id"]: each["row"] for each in tomllib.loads(TOOL.with_suffix(".toml").read_text())["study"]
    }
    shared = reference.keys() & studies.keys() - {"hf-blog-hunyuan-memory"}  # its tiled row is not used
    assert len(shared) >= 7
    for name in shared:
        # Rows that the reference left out come last.
        for row, original in zip(studies[name][: len(reference[name])], reference[name], strict=True):
            assert ("compile" in row) == original["settings"].get("compile", False)
            figures = {
                "time_s": original.get("time_interval_s", original["time_s"]),
                "peak_gib": original["peak_gpu_gb"],
                "ram_gib": original["peak_host_gb"],
            }
            assert all(row[key] == figure for key, figure in figures.items() if key in row)


def test_the_fit_finds_a_cost_that_the_studies_agree_on():
    # Half of each time follows the cost, and the times are those of twice the cost.
    samples = [published_fit.Sample(f"study {number}", 15, 10, {"faults": 0.5}) for number in range(50)]
    costs = {"faults": 1.0, "python": 1.0}
    assert published_fit.fit(samples, costs, costs) == pytest.approx({"faults": 2, "python": 1}, rel=0.02)


def test_a_study_has_no_part_in_the_costs_that_predict_it():
    rows = [published_runs.Row({"id": "slow"}, {"name": "row", "time_s": 13})]
    predictions = {"slow: row": {"host": "desktop", "time_s": 10, "shares": {"python": 1}}}
    prior = published_fit.PRIORS["desktop"]
    assert published.fit_without("slow", "desktop", rows, predictions) == prior
    assert published.fit_without(None, "desktop", rows, predictions)["python"] > 1.2 * prior["python"]


def test_a_cause_is_stated_once_and_must_belong_to_a_study():
    table = published_files.studies_table
    rows = [({"title": title, "source": "url", "causes": ["link"]}, ["+5%"]) for title in "AB"]
    text = table(["Time"], rows, {"link": "It was narrow."})
    assert text.count("| +5% | link |") == 2
    assert text.count("It was narrow.") == 1
    for causes in {}, {"link": "It was narrow.", "power": "It was low."}:
        with pytest.raises(SystemExit, match="needs both a text and a study"):
            table(["Time"], rows, causes)


def test_a_row_cannot_have_a_rate_of_its_own():
    with pytest.raises(SystemExit, match="a row cannot have compute-scale"):
        published_runs.simulate(published_runs.Row({"id": "study"}, {"name": "row", "compute-scale": 2}))


def test_the_host_class_changes_pageable_copies_and_narrows_the_range():
    command = ("simulate", "sd15/unet", "--steps", 2, "--gpu", "rtx-4090", "--schedule", "accelerate-model")
    unknown = result(*command)
    desktop, server = (result(*command, "--host", host) for host in ("desktop", "server"))
    assert unknown["total_s"] == desktop["total_s"] < server["total_s"] < unknown["range_s"][1]
    assert desktop["range_s"][1] < unknown["range_s"][1]


def test_huge_pages_explain_the_fast_copy_backs_of_one_study(tmp_path):
    path = tmp_path / "huge-pages.json"
    rates = {"first_touch_bytes_per_s": "25GB/s", "host_free_bytes_per_s": "250GB/s"}
    path.write_text(json.dumps({"format": "offsim-machine", "version": 1, "base": "rtx-5090", **rates}))
    got = result("simulate", "z-image-turbo", "--machine", path, "-s", "diffusers:num_blocks_per_group=2")
    assert got["stages"][1]["time_s"] == pytest.approx(18.5, rel=0.25)


@pytest.mark.parametrize(
    ("gpu", "host", "message"),
    [("t4", "laptop", "write desktop or server"), ("ideal", "server", "contradicts")],
)
def test_a_host_that_makes_no_sense_is_bad_input(gpu, host, message):
    done = run("simulate", "two-block", "--schedule", "resident", "--gpu", gpu, "--host", host)
    assert done.returncode == 2
    assert message in done.stderr
