"""`offsim compare` on recordings of real modules, and on profiler traces."""

import json

import pytest
import torch
from torch import nn

import offsim
from command_line import result
from compile_helpers import Breaks, Tower, blocks_in_place
from hand_traces import COMPUTE, COPY, MB, Trace
from record_helpers import Lambda

X = torch.ones(2, 4)


def record(path, model, passes=1, compiled_inputs=()):
    with offsim.record(model) as recording, torch.no_grad():
        for _ in range(passes):
            model(X)
        if compiled_inputs:
            torch.compiler.reset()
            with recording.compiled():
                for each in compiled_inputs:
                    model(each)
    recording.save(path)
    return path


def regressions(old, new):
    """The layers of each one. The reverse comparison must have none, unless calls have moved."""
    findings = result("compare", old, new, status=1)["findings"]
    found = {each["metric"]: each["layers"] for each in findings if each["verdict"] == "regression"}
    result("compare", new, old, status=1 if "call_order" in found else 0)
    return found


def test_recordings_of_different_lengths_are_unchanged(tmp_path):
    old, new = record(tmp_path / "old.json", Tower()), record(tmp_path / "new.json.gz", Tower(), passes=3)
    assert result("compare", old, new)["verdict"] == "unchanged"


def test_a_new_host_sync_has_its_layer(tmp_path):
    plain = Tower({1: Lambda(lambda _, x: (x.sum(), x)[1])})
    reading = Tower({1: Lambda(lambda _, x: (x.sum().item(), x)[1])})
    found = regressions(record(tmp_path / "old.json", plain), record(tmp_path / "new.json", reading))
    assert found["host_syncs_per_pass"] == ["blocks.1.extra"]


def test_another_order_inside_a_block_fails(tmp_path):
    def tower(function):
        return Tower({0: Lambda(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4))})

    old = record(tmp_path / "old.json", tower(lambda self, x: self.b(self.a(x))))
    new = record(tmp_path / "new.json", tower(lambda self, x: self.a(self.b(x))))
    assert regressions(old, new) == {"call_order": ["blocks.0.extra.b", "blocks.0.extra.a"]}


def test_a_new_graph_break_and_a_recompile_have_their_layers(tmp_path):
    def compiled(name, extra, *inputs):
        return record(
            tmp_path / name, blocks_in_place(Tower({1: extra}), backend="eager"), compiled_inputs=inputs
        )

    whole = Lambda(lambda _, x: x.sin().cos())
    old = compiled("old.json", whole, X)
    assert regressions(old, compiled("broken.json", Breaks(), X))["graph_breaks"] == ["model.blocks.1.extra"]
    assert (
        "model.blocks.0"
        in regressions(old, compiled("shapes.json", whole, X, torch.ones(3, 4)))["recompiles"]
    )


def trace(path, step_us, extra_call=None):
    """Six steps, each with one kernel in the layer `block`."""
    events = []
    for step in range(6):
        spans = [
            ("user_annotation", f"ProfilerStep#{step + step_us}", 0, step_us + step),
            ("user_annotation", "block", 1, 50),
            ("cuda_runtime", "cudaLaunchKernel", 2, 5),
            ("kernel", "k", 9, step_us - 20),
            *([("cuda_runtime", extra_call, 20, 5)] if extra_call else []),
        ]
        for category, name, start, length in spans:
            event = {"ph": "X", "pid": 1, "tid": 1, "cat": category, "name": name, "dur": length}
            link = {"correlation": step + 1, "device": 0, "stream": 7}
            events.append(event | {"ts": 10_000 * step + start, "args": link if start in (2, 9) else {}})
    path.write_text(json.dumps({"traceEvents": events}))
    return path


@pytest.mark.parametrize("imported", [False, True])
def test_traces_give_a_sample_for_each_step_and_syncs_by_layer(tmp_path, imported):
    old, new = trace(tmp_path / "old.json", 1000), trace(tmp_path / "new.json", 1100, "cudaDeviceSynchronize")
    if imported:
        result("import", new, "-o", tmp_path / "run.json")
        new = tmp_path / "run.json"
    assert regressions(old, new) == {"step_s": ["block"], "host_syncs": ["block"]}


def host_ahead(folder, uploads, kernel_thread=1):
    """Each step takes the host 0.2 ms, and the GPU its upload and then a kernel of 10 ms."""
    trace = Trace()
    for step, upload in enumerate(uploads):
        start = trace.now
        trace.stream_waits(COPY, trace.record(COMPUTE))
        trace.upload(10 * MB, upload, COPY)
        trace.stream_waits(COMPUTE, trace.record(COPY))
        trace.thread = kernel_thread
        trace.kernel(10)
        trace.thread = 1
        trace.work(0.2)
        trace.add("user_annotation", f"ProfilerStep#{step}", start, trace.now, 1)
        trace.events[-1]["pid"] = 99
    folder.mkdir()
    return trace.save(folder)


@pytest.mark.parametrize("kernel_thread", [1, 2])
def test_a_step_ends_when_its_gpu_work_ends(tmp_path, kernel_thread):
    old, new = (host_ahead(tmp_path / str(ms), [ms] * 6, kernel_thread) for ms in (1, 3))
    step = next(it for it in result("compare", old, new, status=1)["findings"] if it["metric"] == "step_s")
    assert (step["old_samples"], step["new_samples"]) == ([0.011] * 6, [0.013] * 6)
    assert step["verdict"] == "regression"
    shown = [(row["time_s"], row["host_s"]) for row in result("show", new)["step_times"]]
    assert shown == [(0.013, 0.0002)] * 6


def test_one_step_that_doubles_the_run_is_a_regression(tmp_path):
    old, new = host_ahead(tmp_path / "old", [1] * 6), host_ahead(tmp_path / "new", [1, 1, 100, 1, 1, 1])
    assert list(regressions(old, new)) == ["span_s_per_step"]


def test_a_run_that_missed_the_gpu_does_not_pass(tmp_path):
    old = tmp_path / "old.json"
    result("import", host_ahead(tmp_path / "old", [1] * 6), "-o", old)
    (tmp_path / "new.json").write_text(
        json.dumps(json.loads(old.read_text()) | {"kernels": [], "copies": []})
    )
    assert result("compare", old, tmp_path / "new.json", status=1)["verdict"] == "unusable"


@pytest.mark.parametrize("as_summary", [False, True])
@pytest.mark.parametrize(("key", "metric"), [("exit_status", "exit_status"), ("dropped_records", "complete")])
def test_a_run_that_failed_or_lost_records_does_not_pass(tmp_path, key, metric, as_summary):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    result("import", trace(tmp_path / "trace.json", 1000), "-o", old)
    new.write_text(json.dumps(json.loads(old.read_text()) | {key: 3}))
    for path in (old, new) * as_summary:
        path.write_text(json.dumps(result("show", path)))
    assert list(regressions(old, new)) == [metric]
