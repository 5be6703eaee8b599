import ast
import json
import subprocess

import pytest

from command_line import ROOT, result, run

IDEAL = ("--gpu", "ideal", "--link", "1GB/s")
STREAMED = "diffusers:offload_type=block_level,use_stream=true"
GIB = 2**30


def test_simulate_gives_every_field_of_a_timeline_worked_out_by_hand(table):
    got = result("simulate", table, "--schedule", STREAMED, "--steps", 2, *IDEAL)
    expected = {
        "total_s": 0.052 + 0.043,
        "range_s": [0.095, 0.095],
        "setup_s": 0,
        "step_s": 0.043,
        "fits": True,
        "peak_device_bytes": 20e6,
        "pinned_bytes": 40e6,
        "hazards": [],
    }
    for field, value in expected.items():
        assert got[field] == pytest.approx(value), field
    assert 40e6 < got["peak_host_bytes"] <= 80e6  # a tensor is briefly held twice while it is pinned
    assert [(stage["name"], stage["time_s"]) for stage in got["stages"]] == [("model", 0.095)]
    second = {"time_s": 0.043, "h2d_bytes": 40e6, "d2h_bytes": 0, "h2d_copies": 4, "copy_waits": 5}
    second |= {"compute_waits": 4, "peak_weight_bytes": 20e6}
    assert {field: got["passes"][1][field] for field in second} == second


def test_compute_scale_and_resident_time_stretch_kernels_only(table):
    for option in (("--compute-scale", 2), ("--resident-time", "24ms")):
        got = result("simulate", table, "--schedule", "accelerate-sequential", *IDEAL, *option)
        assert got["total_s"] == pytest.approx(0.040 + 0.024)


def test_not_fitting_is_an_answer(table):
    done = run("simulate", table, "--schedule", "resident", *IDEAL, "--memory", "30MB")
    assert done.returncode == 0
    assert "9.54 MiB over the device's 28.6 MiB" in done.stdout


def test_a_forced_group_size_and_an_assumed_gpu_are_said_on_standard_error(table):
    done = run("simulate", table, "--schedule", STREAMED + ",num_blocks_per_group=2", "--json")
    assert "num_blocks_per_group=1" in json.loads(done.stdout)["schedule"]
    assert "num_blocks_per_group" in done.stderr
    assert "assuming rtx-4090" in done.stderr


def test_check_finds_the_wrong_image_bug_of_diffusers_0_34(table):
    hazards = result("check", table, "--schedule", STREAMED + ",version=0.34.0", status=1)["hazards"]
    assert [(hazard["kind"], hazard["tensor"], hazard["pass"]) for hazard in hazards] == [
        ("unwaited", "blocks.3.weight", 2)
    ]
    assert result("check", table, "--schedule", STREAMED)["hazards"] == []


def test_show_counts_the_two_block_model_as_arithmetic_does():
    width = 1024
    block = 4 * (width * width + width) + 4 * width + 8 * width * width + 5 * width
    shown = result("show", "two-block")
    assert shown["parameters"] == 2 * (width * width + width) + 2 * block
    assert shown["weight_bytes"] == 4 * shown["parameters"]
    assert shown["tensors"] == 2 * 2 + 2 * 12
    assert shown["matmul_flops"] == pytest.approx(2 * 2 * 26 * width * width, rel=0.01)
    order = [call["name"] for call in shown["components"][0]["call_order"]]
    assert order == ["input_proj", "blocks.0", "blocks.1", "output_proj"]


def test_every_listed_gpu_and_schedule_can_be_simulated(tmp_path):
    listed = result("list")
    assert [gpu["name"] for gpu in listed["gpus"]] == [*(card["name"] for card in listed["cards"]), "ideal"]
    for gpu in listed["gpus"]:
        saved = tmp_path / "machine.json"
        saved.write_text(json.dumps(gpu))
        common = ("simulate", "two-block", "--schedule", "prefetch")
        assert result(*common, "--machine", saved) == result(*common, "--gpu", gpu["name"])
    for schedule in listed["schedules"]:
        needs_text = schedule["name"] in {"ktransformers", "llama-cpp", "offloaded-cache"}
        workload = ("mixtral-8x7b", "--steps", 2) if needs_text else ("two-block",)
        assert result("simulate", *workload, "--schedule", schedule["name"])["total_s"] > 0


def test_the_flux_sweep_is_ranked_and_its_stock_setting_can_be_simulated_again():
    swept = result("sweep", "flux-dev", "--gpu", "rtx-4090", "--memory", "12GiB")
    rows = swept["rows"]
    assert [row["total_s"] for row in rows] == sorted(row["total_s"] for row in rows)
    for row in rows:
        assert row["fits"] == (row["peak_device_bytes"] <= 12 * GIB)
        assert row["range_s"][0] <= row["total_s"] <= row["range_s"][1]
        assert "passes" not in row
    assert not next(row for row in rows if row["schedule"] == "accelerate-model")["fits"]

    best = swept["baseline"]
    assert best["step_s"] > 23_802_816_640 / swept["machine"]["link_bytes_per_s"]  # it streams every weight
    ast.parse(best["python"])
    again = result(
        "simulate", "flux-dev", "--schedule", best["schedule"], "--gpu", "rtx-4090", "--memory", "12GiB"
    )
    assert again["total_s"] == best["total_s"]


def test_the_run_script_prints_only_the_result_and_keeps_the_callers_folder(table):
    done = subprocess.run(
        [ROOT / "run", "show", table.name, "--json"], cwd=table.parent, capture_output=True, check=True
    )
    assert json.loads(done.stdout)["weight_bytes"] == 40e6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("simulat two-block", "did you mean simulate?"),
        ("simulate two-block", "--schedule is required"),
        ("sweep two-block --memroy 1GiB", "did you mean --memory?"),
        ("show nothing", "flux-dev, flux-kontext"),
        ("show bad.csv", 'bad.csv:3: bytes is "12 GBs"'),
        ("show cut.json", "cut.json: not valid JSON"),
        ("sweep two-block --gpu voodoo", "rtx-4090"),
        ("sweep two-block --gpu t4 --machine cut.json", "contradict"),
        ("sweep two-block --steps 0", '--steps is "0"'),
        ("sweep two-block --steps 1000001", "limit of 1000000"),
        ("sweep two-block --memory=-1GiB", '--memory is "-1GiB"'),
        ("sweep two-block --memory 12", "with its unit"),
        ("simulate cut.json --schedule resident --trace ./cut.json", "would replace"),
        ("check two-block --schedule resident --memory lots", '--memory is "lots"'),
        ("sweep two-block --link 0GB/s", "--link"),
        ("sweep two-block --schedule prefetch:group=3..1", "3..1"),
        ("sweep two-block --schedule prefetch:group=1..2000,depth=1..2000", "limit"),
        ("simulate two-block --schedule stream", "accelerate-sequential"),
        ("simulate two-block --schedule prefetch:grup=2", "did you mean group?"),
        ("simulate two-block --schedule diffusers:record_stream=true", "use_stream"),
        ("simulate two-block --schedule resident --trace out.txt", "out.txt"),
        ("simulate two-block --schedule resident --trace missing/out.json", "missing/out.json: cannot write"),
    ],
)
def test_bad_input_gets_status_2_and_one_line(tmp_path, arguments, message):
    (tmp_path / "bad.csv").write_text("name,bytes,compute_ms\na,1,1\nb,12 GBs,1\n")
    (tmp_path / "cut.json").write_text('{"format": "offsim-workload", "ver')
    done = run(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert len(done.stderr.splitlines()) == 1
    assert message in done.stderr


def test_a_result_says_how_many_sequences_and_calls_it_covers():
    words = "simulate", "llama-3-8b", "--weights", "q4_0", "--tokens", 8, "--steps", 2, "-s", "resident"
    one, several = result(*words), result(*words, "--batch", 4, "--calls", 3)
    assert (one["batch"], one["call_count"]) == (1, 1)
    assert (several["batch"], several["call_count"]) == (4, 3)
