"""`offsim record` with its real injection library and real NVTX, on doubles of the driver and CUPTI."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from importlib.metadata import files

import pytest

import offsim
from command_line import BINARY, ROOT, result, run

DOUBLES = BINARY.parents[1] / "tests/profiler/doubles"
PROGRAM = DOUBLES / "double_program"

ANNOTATED_PROGRAM = """
import contextlib, types, torch, offsim
from torch import nn

if torch.version.cuda is None:
    raise SystemExit(77)
model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.ReLU())
with offsim.annotate(model):
    with contextlib.suppress(RuntimeError):
        model(torch.ones(3))
    model[1](torch.ones(2))
with offsim.annotate(types.SimpleNamespace(components={"unet": model, "scheduler": None}), depth=1):
    model(torch.ones(2))
model(torch.ones(2))
assert not any("forward" in vars(module) for module in model.modules())
"""


@pytest.fixture
def out(tmp_path, monkeypatch):
    """The run file's path, on a machine whose driver is the double."""
    if not PROGRAM.exists():
        pytest.skip("built without CUPTI")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(DOUBLES))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path / "run.json"


def record(out, *command, status=0):
    done = run("record", "--json", "-o", out, "--", *command)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def refusal(out, status, *command):
    done = run("record", "-o", out, "--", *(command or ("touch", out.with_name("ran"))))
    assert done.returncode == status
    assert not out.parent.exists() or not list(out.parent.iterdir())
    return done.stderr.splitlines()[-1]


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def kernel_times(summary):
    return [(layer["name"], layer["kernel_ns"]) for layer in summary["layers"]]


@pytest.fixture
def hanging(out):
    """offsim and the id of its program, once the program's one kernel is in the journal."""
    command = [BINARY, "record", "-o", out, "--", PROGRAM, "hangs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as offsim:
        program = int(offsim.stdout.readline())
        deadline = time.monotonic() + 50
        while not any(b"last_kernel" in path.read_bytes() for path in out.parent.glob("*/*.journal")):
            assert time.monotonic() < deadline, "the journal is not written while the program runs"
            time.sleep(0.05)
        yield offsim, program


def test_each_layer_gets_the_kernels_launched_in_its_range(out):
    summary = record(out, PROGRAM, "layers")
    assert kernel_times(summary) == [("model", 3), ("blocks.0", 200), ("blocks.1", 20), (None, 4000)]
    assert (summary["kernels"], summary["kernel_ns"], summary["complete"]) == (5, 4223, True)
    saved = json.loads(out.read_text())
    assert (saved["source"], saved["command"]) == ("recorded on a test double", [str(PROGRAM), "layers"])
    assert {saved["names"][call[3]] for call in saved["calls"]} == {"cudaLaunchKernel"}
    assert list(out.parent.iterdir()) == [out]


def test_the_programs_output_comes_before_the_table(out):
    lines = run("record", "-o", out, "--", PROGRAM, "layers").stdout.splitlines()
    assert lines[0] == "the program's own output"
    assert lines[-1].split()[:2] == ["total", "5"]


def test_every_form_of_nvtx_range_is_recorded(out):
    assert record(out, PROGRAM, "nvtx")["complete"]
    saved = json.loads(out.read_text())
    names = [*saved["names"], None]
    assert [(names[row[3]], names[row[4]], row[5]) for row in saved["ranges"]] == [
        ("started", None, "free"),
        ("wide é层😀", None, "nested"),
        ("registered", "library", "nested"),
        ("mark", None, "mark"),
        ("", None, "nested"),
    ]
    started, wide, registered, mark, last = (row[0] + row[1] for row in saved["ranges"])
    assert wide <= mark <= registered <= started <= last


def test_forks_and_child_processes_each_record_their_own_work_once(out):
    summary = record(out, "sh", "-c", '"$0" forks && "$0" slow-kernel', PROGRAM)
    assert kernel_times(summary) == [("child", 5), ("parent", 7), ("last", 9)]
    assert (summary["complete"], summary["streams"]) == (True, 3)
    assert len(json.loads(out.read_text())["ranges"]) == 4


def test_a_kernel_that_never_ends_does_not_hang_the_exit(out):
    summary = record(out, PROGRAM, "endless-kernel")
    assert (summary["kernels"], summary["untimed_records"], summary["complete"]) == (0, 1, False)


def test_every_call_is_recorded_if_cupti_cannot_select_some(out, monkeypatch):
    selected = record(out, PROGRAM, "layers")
    assert "cudaGetDevice" not in json.loads(out.read_text())["names"]
    monkeypatch.setenv("DOUBLE_CUPTI_WHOLE_KINDS", "1")
    whole = record(out, PROGRAM, "layers")
    assert "cudaGetDevice" in json.loads(out.read_text())["names"]
    assert whole["complete"]
    assert kernel_times(whole) == kernel_times(selected)


def test_dropped_records_are_reported(out, monkeypatch):
    monkeypatch.setenv("DOUBLE_CUPTI_DROPPED", "12")
    done = run("record", "-o", out, "--", PROGRAM, "layers")
    assert "dropped 12 records" in done.stderr
    assert "incomplete" in done.stdout
    assert offsim.timeline(out).notes == [f"{out} is an incomplete recording"]


@pytest.mark.parametrize("forwarded", [False, True])
def test_a_killed_program_leaves_a_partial_trace(out, hanging, forwarded):
    offsim, program = hanging
    ending = signal.SIGTERM if forwarded else signal.SIGKILL
    os.kill(offsim.pid if forwarded else program, ending)
    assert "never closed" in offsim.stdout.read()
    assert offsim.wait() == 1
    saved = json.loads(out.read_text())
    assert (saved["exit_status"], len(saved["kernels"])) == (128 + ending, 1)
    assert "killed" in saved["problems"][0]


def test_the_journal_can_be_converted_after_offsim_itself_is_killed(out, hanging):
    offsim, program = hanging
    offsim.kill()
    offsim.wait()
    os.kill(program, signal.SIGKILL)
    summary = result("record", "-o", out, "--from-journal", *out.parent.iterdir())
    assert kernel_times(summary) == [("never closed", 50)]
    assert (summary["exit_status"], summary["complete"]) == (None, False)


def test_a_journal_from_an_h200_holds_what_its_program_did(tmp_path):
    """The program is `known` in tools/campaign/recorder_programs.py."""
    mib = 1 << 20
    wanted = {
        "outer": (2, 0, 0),
        "inner": (5, 0, 0),
        "pageable": (0, 3 * mib, 2 * mib),
        "on device": (0, 0, 0),
        "prefetch": (0, 2 * 16 * mib, 0),
        "consume": (2, 0, 2 * 4 * mib),
        "graph": (3, 0, 0),
        "timed": (1, 0, 0),
        "unwaited": (1, 0, 0),
    }
    journal = ROOT / "tests/data/h200/journal"
    summary = result("record", "-o", tmp_path / "run.json", "--from-journal", journal)
    found = {row["name"]: (row["kernels"], row["h2d_bytes"], row["d2h_bytes"]) for row in summary["layers"]}
    assert {name: found[name] for name in wanted} == wanted
    assert found["product"][0] > 0  # cuBLAS launches through the driver, and chooses how many kernels
    assert summary["complete"]


def test_the_journal_is_kept_when_the_run_file_cannot_be_written(out):
    done = run("record", "-o", out, "--", "sh", "-c", '"$0" layers; mkdir "$1"', PROGRAM, out)
    assert done.returncode == 2
    journal = done.stderr.split("--from-journal ")[1].strip()
    assert result("record", "-o", out.with_name("again.json"), "--from-journal", journal)["kernels"] == 5


def test_a_failing_command_keeps_its_status_in_the_result(out):
    summary = record(out, "sh", "-c", "exit 7", status=1)
    assert (summary["exit_status"], summary["kernels"], summary["span_ns"]) == (7, 0, 0)


@pytest.mark.skipif(has_driver(), reason="this machine has a driver")
def test_without_a_driver_the_command_is_not_run(tmp_path):
    assert "libcuda.so.1" in refusal(tmp_path / "run.json", 3)


def test_without_a_gpu_the_command_is_not_run(out, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "driver sees none" in refusal(out, 3)


def test_under_another_injected_profiler_the_command_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_INJECTION64_PATH", "libother.so")
    assert "another profiler is attached" in refusal(tmp_path / "run.json", 3)


def test_a_profiler_inside_the_program_is_named(out):
    assert "another profiler is attached (some tool)" in refusal(out, 3, PROGRAM, "profiled")


def test_a_cupti_of_another_major_version_is_refused(out, monkeypatch):
    monkeypatch.setenv("DOUBLE_CUPTI_VERSION", "28")
    assert "CUPTI 28 (" in refusal(out, 3, PROGRAM, "layers")


@pytest.mark.parametrize("version", [130001, 130101, 130200, 130501])
def test_the_subscribers_parameters_have_the_size_that_the_loaded_cupti_knows(out, monkeypatch, version):
    monkeypatch.setenv("DOUBLE_CUPTI_VERSION", str(version))
    assert record(out, PROGRAM, "layers")["kernels"] == 5


@pytest.mark.skipif(has_driver(), reason="this machine has a driver")
def test_pytorchs_cupti_is_not_called_without_a_real_driver(out, monkeypatch):
    """Any call into CUPTI 13.2 would end the program with a stack overflow."""
    library = next(file for file in files("nvidia-cuda-cupti") if file.name == "libcupti.so.13")
    monkeypatch.setenv("OFFSIM_CUPTI", str(library.locate()))
    program = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0); print('ran on')"
    done = run("record", "-o", out, "--", sys.executable, "-S", "-c", program)
    assert (done.returncode, done.stdout) == (3, "ran on\n")
    assert "needs an NVIDIA driver for CUDA 13" in done.stderr


def test_the_programs_own_cupti_is_preferred(out, monkeypatch):
    monkeypatch.setenv("OFFSIM_CUPTI", str(out.with_name("absent.so")))
    assert record(out, PROGRAM, "layers")["kernels"] == 5


def test_bad_arguments_are_refused_before_anything_runs(out):
    assert "cannot run" in refusal(out, 2, out.with_name("absent"))
    assert "cannot write" in refusal(out.parent / "absent" / "run.json", 2)
    assert "give either a command" in run("record", "-o", out).stderr


def test_export_writes_every_span_for_perfetto_and_refuses_other_endings(out):
    record(out, PROGRAM, "layers")
    trace = out.with_name("trace.json")
    assert result("export", out, "-o", trace)["spans"] == 4 + 5 + 5 + trace.read_text().count(
        '"cat":"offsim.stall"'
    )
    kernels = [
        event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "kernel"
    ]
    assert ("blocks.1", "add(float*)", 0.02) in [
        (e["args"].get("layer"), e["name"], e["dur"]) for e in kernels
    ]
    for name, message in (("trace.xyz", "use .json"), ("run.json", "would replace the input")):
        done = run("export", out, "-o", out.with_name(name))
        assert done.returncode == 2
        assert message in done.stderr


def test_annotate_names_module_calls_closes_ranges_on_errors_and_restores_the_model(out):
    done = run(
        "record", "-o", out, "--", "env", "-u", "LD_LIBRARY_PATH", sys.executable, "-c", ANNOTATED_PROGRAM
    )
    saved = json.loads(out.read_text())
    if saved["exit_status"] == 77:
        pytest.skip("this PyTorch has no NVTX")
    assert done.returncode == 0, done.stderr
    ranges = saved["ranges"]
    assert [saved["names"][row[3]] for row in ranges] == [
        "model",
        "0",
        "0.0",
        "1",
        "unet",
        "unet.0",
        "unet.1",
    ]
    assert ranges[0][0] + ranges[0][1] <= ranges[3][0]
