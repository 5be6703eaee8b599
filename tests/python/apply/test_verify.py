"""offsim verify, in miniature on the CPU and behind the fake GPU."""

import copy
import getpass
import json

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import offsim
from apply_helpers import FakeCuda
from apply_models import linears, own_cache  # noqa: F401
from command_line import ROOT, run
from offsim.runtime.automatic import limits
from offsim.runtime.interpreter import Interpreter
from offsim.verification import meters, named_models, random_models
from offsim.verification.named_models import verify_named

LAYER = 64 * 64 * 4
X = torch.linspace(-1, 1, 128).reshape(2, 64)


def test_the_command_prints_and_saves_a_result_that_compare_reads(tmp_path):
    done = run("verify", "two-block", "--device", "cpu", "--memory", "70MiB", "-o", tmp_path / "old.json")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("matches") == 2
    assert "this is no GPU result" in done.stdout
    text = (tmp_path / "old.json").read_text()
    assert not any(word in text for word in (str(tmp_path), str(ROOT), f"/{getpass.getuser()}"))
    result = json.loads(text)
    plan, stock = result["rows"]
    assert (plan["schedule"], len(plan["measured_samples_s"]), result["is_gpu_result"]) == ("plan", 5, False)
    assert stock["schedule"].startswith(("diffusers", "accelerate"))
    assert plan["measured_peak_bytes"] == pytest.approx(plan["predicted_peak_bytes"], rel=0.01)
    assert plan["measured_peak_bytes"] <= 70 << 20

    def status_after(**changes):
        (tmp_path / "new.json").write_text(json.dumps(result | {"rows": [plan | changes, stock]}))
        return run("compare", tmp_path / "old.json", tmp_path / "new.json").returncode

    assert status_after() == 0
    assert status_after(measured_samples_s=[1000 * each for each in plan["measured_samples_s"]]) == 1
    assert status_after(measured_peak_bytes=80 << 20) == 1
    assert status_after(outputs_match=False) == 1


@pytest.mark.parametrize("name", ["flux-dev/transformer", "ltx-2"])
def test_a_real_class_runs_in_miniature_within_a_memory_that_shrinks_with_it(name):
    result = verify_named(name, {"device": "cpu", "memory": "12GiB", "steps": "1"})
    assert [row["outputs_match"] for row in result["rows"]] == [True, True]
    assert result["rows"][0]["measured_peak_bytes"] <= result["memory_bytes"] < result["weight_bytes"]
    assert any("in miniature" in note for note in result["notes"])


@pytest.mark.parametrize("name", ["llama-3-8b", "gpt-oss-20b"])
def test_a_language_model_decodes_beside_the_device_map(name):
    result = verify_named(name, {"device": "cpu", "memory": "12GiB", "steps": "2"})
    plan, stock = result["rows"]
    assert (plan["outputs_match"], stock["outputs_match"]) == (True, True)
    assert stock["schedule"].startswith("accelerate-auto")
    assert plan["measured_peak_bytes"] <= result["memory_bytes"] < result["weight_bytes"]
    assert plan["predicted_s"] < stock["predicted_s"]


def test_a_stock_setting_can_be_named():
    options = {"device": "cpu", "memory": "70MiB", "steps": "1"}
    blocks = "diffusers:offload_type=block_level,num_blocks_per_group=2"
    stock = verify_named("two-block", options | {"schedule": blocks})["rows"][1]
    assert (stock["schedule"], stock["outputs_match"]) == (blocks, True)
    with pytest.raises(offsim.InputError, match="no safe setting of diffusers or accelerate"):
        verify_named(
            "two-block", options | {"schedule": "accelerate-sequential"}
        )  # attention reads a child's weight


@pytest.mark.parametrize(("free", "allowed"), [(12, 500), (500, 12)])
def test_where_ram_is_short_it_builds_fewer_blocks_of_the_real_width(free, allowed, tmp_path, monkeypatch):
    machine = {"format": "offsim-machine", "version": 1, "base": "ideal", "ram_bytes": allowed << 30}
    (tmp_path / "machine.json").write_text(json.dumps(machine))
    monkeypatch.setitem(limits.MACHINE_OPTIONS, "cuda", {"machine": tmp_path / "machine.json"})
    monkeypatch.setattr(named_models, "available_ram", lambda: free << 30)
    full = random_models.find_part("flux-dev")[1]
    part = named_models._sized(full, torch.device("cuda", 0))  # to a third of 12 GiB
    # A double block has 340 million parameters and a single one 142 million, of two bytes each.
    assert random_models.changes_between(full, part) == {"num_layers": 3, "num_single_layers": 6}


def test_a_plan_that_computes_something_else_fails_and_the_users_model_is_left_alone(monkeypatch):
    def upload(self, buffer, *arguments, real=Interpreter.upload, **options):
        real(self, buffer, *arguments, **options)
        if buffer not in self._program.resident_buffers:
            self._blocks[buffer].zero_()

    model = linears()
    monkeypatch.setattr(Interpreter, "upload", upload)
    result = offsim.verify_model(model, lambda it: it(X), memory=5 * LAYER, device="cpu", steps=1)
    assert ([row.outputs_match for row in result.rows], result.passed) == ([False, True], False)
    torch.testing.assert_close(model.state_dict(), linears().state_dict())
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_on_a_gpu_it_limits_the_allocator_and_times_both_schedules_by_events(tmp_path, monkeypatch):
    machine = tmp_path / "machine.json"
    machine.write_text(json.dumps({"format": "offsim-machine", "version": 1, "base": "ideal"}))
    model, fractions = linears(), [1.0]
    with FakeCuda(shows_devices=True).installed() as gpu, monkeypatch.context() as patch:
        gpu.load(model)

        def copied(it, real=copy.deepcopy):
            gpu.load(twin := real(it))
            return twin

        stand_ins = {
            "get_per_process_memory_fraction": lambda _: fractions[-1],
            "set_per_process_memory_fraction": lambda fraction, _: fractions.append(fraction),
            "reset_peak_memory_stats": lambda: setattr(gpu, "peak_device_bytes", gpu.device_bytes),
            "max_memory_reserved": lambda: gpu.peak_device_bytes,
        }
        for name, function in stand_ins.items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch.cuda.Event, "elapsed_time", lambda *_: 250.0, raising=False)  # milliseconds
        patch.setattr("offsim.verification.comparison.copy", type("Copy", (), {"deepcopy": copied}))
        result = offsim.verify_model(model, lambda it: it(X), memory=5 * LAYER, machine=machine)
    assert (gpu.hazards, fractions) == ([], [1.0, 5 * LAYER / gpu.capacity, 1.0])
    assert [(row.measured_s, row.outputs_match) for row in result.rows] == [(0.25, True)] * 2
    assert all(LAYER <= row.measured_peak_bytes <= 5 * LAYER for row in result.rows)


def test_the_plain_run_on_a_gpu_takes_the_kernels_that_the_model_would():
    """On a GPU, `mm` and `bmm` round differently, so a right schedule would seem to differ."""
    model, x = nn.Linear(64, 64), torch.randn(2, 64, 5).transpose(1, 2)
    with torch.no_grad(), FlopCounterMode(display=False) as own:
        model(x)
    with FakeCuda(shows_devices=True).installed() as gpu, FlopCounterMode(display=False) as plain:
        gpu.load(model)
        meters.plain_outputs(model, lambda: model(x), torch.device("cuda", 0))
    assert plain.get_flop_counts()["Global"] == own.get_flop_counts()["Global"]


def test_a_memory_below_cudas_context_is_refused(tmp_path, monkeypatch):
    machine = tmp_path / "machine.json"
    machine.write_text(json.dumps({"format": "offsim-machine", "version": 1, "base": "rtx-4090"}))
    model, fractions = linears(), []
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda it, _: fractions.append(it))
    with FakeCuda(shows_devices=True).installed(), pytest.raises(offsim.NoPlanError, match="is 100MiB"):
        offsim.verify_model(model, lambda it: it(X), memory="100MiB", machine=machine)
    assert fractions == [0.0, 1.0]  # PyTorch refuses a negative one


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("flux-dev/unet", {}, "has no component 'unet'"),
        ("two-block", {"memory": "12 GBs"}, "12 GBs"),
        ("two-block", {"height": "tall"}, "height is 'tall'"),
    ],
)
def test_bad_input_is_refused(source, options, message):
    with pytest.raises(offsim.OffsimError, match=message):
        verify_named(source, {"device": "cpu"} | options)
