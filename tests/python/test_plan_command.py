"""`plan` as a user runs it."""

import json
import re

import pytest

from command_line import result, run

GIB = 2**30


@pytest.fixture
def table(tmp_path):
    """Twelve layers that each take 10 ms to upload and 5 ms to run."""
    path = tmp_path / "layers.csv"
    path.write_text("name,bytes,compute_ms\n" + "".join(f"blocks.{n},100MB,5\n" for n in range(12)))
    return [path, "--gpu", "ideal", "--steps", 10]


def test_flux_in_12_gib_runs_as_fast_as_resident_and_its_file_is_a_schedule(tmp_path):
    flux = ["flux-dev", "--gpu", "rtx-4090", "--link", "24GB/s", "--memory", "12GiB"]
    path = tmp_path / "plan.json"
    plan = result("plan", *flux, "--frontier", 0, "-o", path)
    resident = result("simulate", *flux, "--schedule", "resident")
    assert plan["fits"]
    assert plan["hazards"] == []
    assert plan["bound_s"] <= plan["step_s"] <= 1.01 * resident["step_s"]
    assert plan["baseline"]["schedule"].startswith("diffusers")
    assert plan["total_s"] < 0.7 * plan["baseline"]["total_s"]

    again = result("simulate", *flux, "--schedule", path)
    assert all(again[key] == plan[key] for key in ("schedule", "total_s", "peak_device_bytes", "passes"))
    assert result("simulate", *flux[:-1], 12 * GIB - plan["margin_bytes"], "--schedule", path)["fits"]
    assert result("check", "flux-dev", "--schedule", path)["safe"]
    wrong = run("simulate", "two-block", "--schedule", path)
    assert wrong.returncode == 2
    assert "another model" in wrong.stderr


def test_flux_is_within_3_percent_of_its_bound_where_copy_and_compute_are_even():
    plan = result(
        "plan",
        "flux-dev/transformer",
        "--gpu",
        "rtx-4090",
        "--link",
        "12GB/s",
        "--memory",
        "16GiB",
        "--frontier",
        0,
    )
    assert (22.16 - 16) * GIB / 12e9 < plan["bound_s"] <= plan["step_s"] <= 1.03 * plan["bound_s"]


@pytest.mark.parametrize(
    "case",
    [
        "flux-dev --gpu rtx-4090 --memory 3445MiB",  # the VAE leaves no room for a buffer
        "qwen-image --gpu rtx-4090 --memory 5400MiB",  # the VAE fits only in a cached block
        "flux-dev/transformer --gpu rtx-4090 --memory 8GiB --ram 12GiB",
        "flux-dev/transformer --gpu h100 --memory 8GiB --pinned 3GB",
        "flux-dev --gpu t4",  # ComfyUI wins by computing in float16
    ],
)
def test_plans_under_tight_limits_are_within_5_percent_of_a_bound_that_holds(case):
    plan = result("plan", *case.split(), "--frontier", 0)
    assert plan["fits"]
    assert plan["bound_s"] <= plan["step_s"] <= 1.05 * plan["bound_s"]


def test_two_denoisers_take_turns_in_a_ram_that_holds_only_one(tmp_path):
    layers = range(20)
    tensor = {"kind": "parameter", "dtype": "uint8", "elements": 10**8, "bytes": 10**8}
    root = {"name": "", "class": "Model", "kind": "other", "children": [n + 1 for n in layers], "tensors": []}
    layer = {"class": "Layer", "kind": "linear", "children": []}
    steps = [step for n in layers for step in (["enter", n + 1], ["kernel", 0, [n]], ["exit", n + 1])]
    component = {
        "modules": [root, *({"name": f"l{n}", **layer, "tensors": [n]} for n in layers)],
        "tensors": [{"name": f"l{n}.weight", **tensor} for n in layers],
        "kernels": [
            {"op": "read", "kind": "elementwise", "dtype": "uint8", "shape": [0], "flops": 0, "bytes": 0}
        ],
        "passes": [{"entry": "forward", "steps": [["enter", 0], *steps, ["exit", 0]]}],
    }
    workload = {
        "format": "offsim-workload",
        "version": 1,
        "name": "two",
        "components": [{"name": name, **component} for name in "ab"],
        "stages": [{"name": name, "component": n, "passes": [[0, 20]]} for n, name in enumerate("ab")],
    }
    (path := tmp_path / "two.json").write_text(json.dumps(workload))
    plan = result("plan", path, "--gpu", "rtx-4090", "--memory", "1500MiB", "--ram", "7.6GB", "--frontier", 0)
    # Each reads its 2 GB once at 3 GB/s. Sharing the 2.2 GB of RAM would leave 0.6 GB on disk for 20 steps.
    assert plan["total_s"] < 20 * 0.6 / 3


def test_an_impossible_budget_names_one_that_works_and_writes_nothing(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text("an earlier plan")
    small = ["two-block", "--gpu", "t4", "--frontier", 0, "-o", path]
    refused = run("plan", *small, "--memory", "100MiB")
    assert refused.returncode == 1
    assert path.read_text() == "an earlier plan"
    smallest = re.search(r"--memory (\S+)", refused.stdout)[1]
    needed = result("plan", *small, "--memory", "100MiB", status=1)["smallest_memory_bytes"]
    assert result("plan", *small, "--memory", smallest)["memory_bytes"] == needed
    assert run("plan", *small, "--memory", needed - 2**20).returncode == 1


def test_a_target_takes_the_least_memory_and_the_frontier_spans_all_budgets(table):
    plan = result("plan", *table, "--target", "1x")
    assert plan["memory_bytes"] == 800e6
    assert plan["step_s"] == pytest.approx(0.06)
    assert plan["frontier"][0]["memory_bytes"] == 100e6
    assert plan["frontier"][0]["step_s"] == pytest.approx(0.18)
    assert plan["frontier"][-1]["total_s"] == pytest.approx(0.6)
    assert "60" in result("plan", *table, "--target", "50ms", status=1)["reason"]


def test_a_sweep_takes_a_plan_file_whose_path_looks_like_a_range(table, tmp_path):
    result("plan", *table, "--memory", "800MB", "-o", tmp_path / "plan.json")
    path = f"{tmp_path}/../{tmp_path.name}/plan.json"
    rows = result("sweep", *table, "--schedule", path, "--schedule", "prefetch")["rows"]
    assert rows[0]["schedule"] == path


@pytest.mark.parametrize("option", [("--margin", "-1"), ("--target", "fast"), ("--frontier", "1001")])
def test_a_bad_option_is_named(table, option):
    done = run("plan", *table, "=".join(option))
    assert done.returncode == 2
    assert option[0] in done.stderr


def test_the_plan_never_replaces_its_input(table):
    before = table[0].read_text()
    assert run("plan", *table, "-o", table[0]).returncode == 2
    assert table[0].read_text() == before


def test_hooks_stay_outside_blocks_that_are_compiled():
    flux = ["flux-dev/transformer", "--gpu", "rtx-4090", "--memory", "16GiB", "--compile", "regional"]
    plan = result("plan", *flux, "--frontier", 0)
    assert plan["policy"] is None
    # A hook inside a block would cut it into more graphs, each of which takes time to compile.
    assert plan["total_s"] < 1.02 * result("simulate", *flux, "--schedule", "resident")["total_s"]


def test_a_plan_stays_safe_when_a_replay_shrinks_its_buffer(tmp_path):
    model = ["flux-dev/transformer", "--gpu", "rtx-4090", "--memory", "12GiB", "--steps", 3]
    plan = tmp_path / "plan.json"
    result("plan", *model, "--frontier", 0, "-o", plan)
    assert '"policy"' not in plan.read_text()
    replay = result("replay", *model, "--schedule", plan, "--scale", 0.0001, "--repeats", 1)
    assert replay["hazards"] == []
    assert replay["outputs_match"]
