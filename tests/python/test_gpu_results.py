"""Predictions against what real PyTorch runs did on GPUs, as the campaign saved it."""

import gzip
import json
import re
import statistics
import subprocess
import sys

import pytest

from command_line import ROOT, result

DATA = ROOT / "tests/data"
MIB = 1 << 20
HARNESS_BYTES = 16 * MIB  # the measuring script's own inputs and copies of outputs
RECORDING = DATA / "h100/flux-dev.json.gz"


def parts(name):
    return json.loads((DATA / name).read_text())["parts"]


CONTEXT_BYTES = parts("h200/torch_costs.json")["context_memory"]["after"][-1]["context_bytes"]
RUNS = {
    (gpu, part["schedule"]): part
    for gpu in ("h100", "h200")
    for name, part in parts(f"{gpu}/real_offload.json").items()
    if name.startswith("full")
}


def predict(workload, gpu, schedule, passes):
    return result("simulate", workload, "--gpu", gpu, "--schedule", schedule, "--steps", len(passes))


@pytest.mark.parametrize(("gpu", "schedule"), RUNS)
def test_the_catalog_and_the_preset_predict_the_real_hooks(gpu, schedule):
    passes = RUNS[gpu, schedule]["passes"]
    got = predict("flux-dev/transformer", gpu, schedule, passes)
    allocated = max(each["peak_allocated_bytes"] for each in passes)
    reserved = max(each["peak_reserved_bytes"] for each in passes)
    assert got["peak_allocated_bytes"] == pytest.approx(allocated, abs=HARNESS_BYTES)
    assert got["peak_device_bytes"] == pytest.approx(CONTEXT_BYTES + reserved, rel=0.05)
    low, high = got["range_s"]
    assert low < sum(each["pass_gpu_ns"] for each in passes) / 1e9 < high
    assert got["safe"]
    assert all(each["equals_resident"] for each in passes)


def test_the_whole_pipeline_is_predicted_from_its_recording_and_the_calibrated_machine():
    run = parts("h100/real_pipeline.json")["pipeline"]
    machine = ("--machine", DATA / "h100/machine.json", "--memory", "12GiB")
    got = result("simulate", RECORDING, *machine, "--steps", 8, "--schedule", run["schedule"])
    assert got["total_s"] == pytest.approx(sum(stage["time_s"] for stage in run["stages"]), rel=0.05)
    assert got["peak_allocated_bytes"] == pytest.approx(run["peak_allocated_bytes"], rel=0.02)
    assert got["peak_device_bytes"] == pytest.approx(
        run["context_bytes"] + run["peak_reserved_bytes"], rel=0.02
    )
    assert got["pinned_bytes"] == pytest.approx(run["after"]["pinned_bytes"], abs=MIB)


def test_a_recording_on_the_gpu_has_the_work_of_the_one_on_meta():
    def work(workload):
        shown = result("show", workload)
        return [
            (each["parameters"], each["matmul_flops"], each["call_order"]) for each in shown["components"]
        ]

    assert work(RECORDING) == work("flux-dev")
    recording = json.loads(gzip.decompress(RECORDING.read_bytes()))
    assert all("time_ns" in kernel for each in recording["components"] for kernel in each["kernels"])


def test_the_manual_shows_the_saved_results():
    command = [sys.executable, ROOT / "tools/campaign/summary.py", DATA / "h100"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    summaries = [line for line in lines if "median error" in line]
    pipeline = [line for line in lines if re.match(r"\| [A-Z][\w -]+, (s|GiB) \|", line)]
    assert (len(summaries), len(pipeline)) == (2, 5)
    assert {*summaries, *pipeline} <= set((ROOT / "docs/appendix/accuracy.md").read_text().splitlines())


def test_the_calibrated_machine_predicts_the_real_hooks_as_well_as_it_did_before_they_ran():
    def errors(total_s_of):
        return [
            abs(total_s_of(each) / (RUNS["h100", each["schedule"]]["total_ns"] / 1e9) - 1) for each in before
        ]

    def simulate_anew(each):
        machine = ("--machine", DATA / "h100/machine.json")
        options = ("--schedule", each["schedule"], "--steps", each["steps"])
        return result("simulate", f"{RECORDING}/transformer", *machine, *options)["total_s"]

    before = json.loads((DATA / "h100/hooks_predictions.json").read_text())
    before = [each for each in before if each["schedule"] != "resident"]
    then, now = errors(lambda each: each["total_s"]), errors(simulate_anew)
    assert statistics.median(now) <= statistics.median(then)
    assert max(now) <= max(then)
