"""Compares offsim with what other runtimes' real offloaders did under `./run observe`."""

import copy
import re

import pytest

import offsim
from command_line import ROOT, result
from observe_offload.runtimes.logs import LOGS, differences, load_recording, read_log

POLICIES = sorted(path.name.removesuffix(".json.gz") for path in LOGS.glob("*.json.gz"))


def test_every_observer_has_a_log():
    observers = (ROOT / "tools/observe_offload/runtimes/observers").glob("[a-z]*.py")
    assert sorted(path.stem.replace("_", "-") for path in observers) == POLICIES


@pytest.mark.parametrize("policy", POLICIES)
def test_the_printed_snippet_did_in_the_real_runtime_what_offsim_simulates(policy, tmp_path):
    log = read_log(policy)
    workloads = {name: load_recording(it["recording"], tmp_path) for name, it in log["subjects"].items()}
    found = [
        "\n".join([f"{run['subject']} {run['schedule']}", *lines])
        for run in log["runs"]
        if (lines := differences(log, run, workloads[run["subject"]]))
    ]
    assert log["runs"]
    assert not found, "\n\n".join(found)


def test_another_schedule_does_not_pass_for_the_one_that_was_run(tmp_path):
    log = read_log("vllm")
    workload = load_recording(log["subjects"]["llama"]["recording"], tmp_path)
    one, other = (copy.deepcopy(run) for run in log["runs"][:2])
    assert differences(log, one | {"passes": other["passes"]}, workload)
    assert differences(log, one | {"snippet": other["snippet"]}, workload)
    one["passes"][1]["order"][0] = one["passes"][1]["order"][0].replace("after ", "after 1")
    assert differences(log, one, workload)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_names_the_version_that_was_run(policy):
    (listed,) = (each for each in result("list")["schedules"] if each["name"] == policy)
    assert listed["runtime"]["version"] == read_log(policy)["version"]
    assert listed["runtime"]["was_run"]


@pytest.mark.parametrize(
    ("policy", "source", "subject"),
    [
        ("vllm", "vllm_models.hpp", "llama"),
        ("sglang", "sglang.cpp", "wan"),
        ("vllm-omni", "vllm_omni.cpp", "wan"),
    ],
)
def test_flags_are_given_for_just_the_classes_that_the_release_has_code_for(
    policy, source, subject, tmp_path
):
    log = read_log(policy)
    ours = set(re.findall(r'"([A-Z]\w+)"', (ROOT / "schedules/policies" / source).read_text()))
    recording = log["subjects"][subject]["recording"]
    root, child, *_ = recording["components"][0]["modules"]
    child["name"] = "add_embedding"  # which tells SDXL's UNet from others

    def has_flags(model, pipeline=""):
        root["class"], recording["pipeline"] = model, pipeline
        (row,) = offsim.sweep(load_recording(recording, tmp_path), policy, gpu="ideal")["rows"]
        assert row["runnable"] == (row["flags"] is not None)
        return row["runnable"]

    models, pipelines = set(log["facts"]["models"]), set(log["facts"].get("pipelines", []))
    assert {name for name in ours | models | {"MyModel"} if has_flags(name)} == models
    candidates = {name for name in ours | pipelines | {"MyPipeline"} if name.endswith("Pipeline")}
    assert {name for name in candidates if has_flags(min(models), name)} == pipelines
