"""Loaded workloads, and run files that hold what they were made from."""

import json
import pickle

import pytest

import offsim

IDEAL = {"gpu": "ideal", "link": "1GB/s"}


def test_a_loaded_workload_needs_its_file_no_more_and_guards_it(table):
    loaded = offsim.load(table, steps=5)
    with pytest.raises(offsim.InputError, match="would replace the input"):
        offsim.plan(loaded, output=table)
    assert pickle.loads(pickle.dumps(loaded)) == loaded
    table.unlink()
    assert loaded.weight_bytes == 40_000_000
    assert offsim.simulate(loaded, "accelerate-sequential", **IDEAL).total_s == pytest.approx(5 * 0.052)
    assert offsim.sweep(loaded, **IDEAL).steps == offsim.plan(loaded, **IDEAL).steps == 5
    assert len(offsim.check(loaded, "prefetch").passes) == 5


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"steps": 4, "cache_hit_rate": 0.5}, {}),
        ({"steps": 4, "cache_hit_rate": 0.5}, {"seed": 3, "steps": 6}),
        ({"weights": "int8", "compile": "regional"}, {}),
        ({"calls": 2}, {"calls": 3, "weights": "fp8"}),
    ],
    ids=str,
)
def test_loading_first_changes_no_result(first, later):
    direct = offsim.simulate("two-block", "prefetch", gpu="t4", **first | later)
    assert offsim.simulate(offsim.load("two-block", **first), "prefetch", gpu="t4", **later) == direct


def test_check_lengthens_a_loaded_workload_of_one_pass(table):
    assert len(offsim.check(offsim.load(table), "prefetch").passes) == 3


def test_plan_is_a_schedule(table):
    machine = IDEAL | {"memory": "35MB", "steps": 4}
    total = offsim.plan(table, **machine).total_s
    assert offsim.simulate(table, "plan", **machine).total_s == total
    assert [(row.policy, row.total_s) for row in offsim.sweep(table, "plan", **machine).rows] == [
        ("plan", total)
    ]


@pytest.mark.parametrize(
    ("workload", "options"),
    [
        ("wan-14b/transformer", {"gpu": "h100", "steps": 2}),
        (
            "sd15",
            {"gpu": "t4", "steps": 2, "calls": 2, "weights": "fp8", "memory": "6GiB", "link": "pcie3x8"},
        ),
        ("two-block", {"gpu": "t4", "compile": "regional", "compile_time": "3s", "compute_scale": 2}),
        (None, {"steps": 6, "cache_pattern": "mhh", **IDEAL}),
    ],
)
def test_a_run_file_predicts_what_its_workload_does_on_its_machine(workload, options, table, tmp_path):
    offsim.simulate(workload or table, "prefetch:resident=1", output=tmp_path / "run.json", **options)
    for schedule in "resident", "prefetch:depth=2":
        again = offsim.simulate(tmp_path / "run.json", schedule)
        assert again.to_dict() == offsim.simulate(workload or table, schedule, **options).to_dict()
    assert json.loads((tmp_path / "run.json").read_text())["machine"]["name"] == options["gpu"]


def test_a_run_file_knows_the_weights_that_stayed_on_the_device(table, tmp_path):
    offsim.simulate(table, "prefetch:resident=3", output=tmp_path / "run.json", **IDEAL)
    assert not offsim.simulate(tmp_path / "run.json", "resident", memory="39MB").fits
    assert offsim.simulate(tmp_path / "run.json", "resident", memory="40MB").fits
