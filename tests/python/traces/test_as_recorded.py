"""`simulate --schedule as-recorded`, on traces worked out by hand and on real ones."""

import gzip
import json
import random
import statistics

import pytest

from command_line import result, run
from hand_traces import COMPUTE, COPY, MB, SHARED, Trace, needs_shared_traces, prefetch, serial_offload


def rebuilt(path, *options):
    return result("simulate", path, "--schedule", "as-recorded", *options)


def takes(milliseconds):
    return pytest.approx(milliseconds / 1000, abs=2e-5)  # module ranges take microseconds


def check_totals(trace, folder, expected):
    path = trace.save(folder)
    found = {options: rebuilt(path, *options.split())["total_s"] for options in expected}
    assert found == {options: takes(total) for options, total in expected.items()}


def test_only_a_kernel_of_its_own_gpu_hides_a_copy(tmp_path):
    trace = Trace()
    trace.upload(100 * MB, 10, COPY)
    trace.kernel(4)
    trace.kernel(20, stream=30)
    trace.events[-1]["pid"] = trace.events[-1]["args"]["device"] = 1
    path = trace.save(tmp_path)
    assert rebuilt(path, "-o", tmp_path / "run.json")["hidden_copy_share"] == pytest.approx(4 / 10)
    assert rebuilt(path, "--link", "5GB/s")["hidden_copy_share"] == pytest.approx(4 / 20)
    again = result("show", tmp_path / "run.json")
    assert (again["devices"], again["hidden_copy_share"]) == (2, pytest.approx(4 / 10))


def test_one_stream_adds_copies_and_kernels(tmp_path):
    expected = {"": 4 * 14, "--link 5GB/s": 4 * 24, "--link 20GB/s --compute-scale 0.5": 4 * 7}
    check_totals(serial_offload(), tmp_path, expected)


def test_a_run_file_gives_the_fields_of_any_simulation(tmp_path):
    result("import", serial_offload().save(tmp_path), "-o", tmp_path / "run.json")
    found = rebuilt(tmp_path / "run.json", "--trace", tmp_path / "out.json")
    assert found["time_split"]["exposed_upload_s"] == takes(40)
    assert sum(found["time_split"].values()) == pytest.approx(found["total_s"])
    only = found["passes"][0]
    assert (only["h2d_bytes"], only["h2d_copies"], only["compute_waits"]) == (400 * MB, 4, 1)
    exported = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert [event["ts"] for event in exported if event["name"] == "gemm"] == [10_000, 24_000, 38_000, 52_000]


@pytest.mark.parametrize("schedule", ["prefetch:depth=1,wrap=false", "diffusers:offload_type=leaf_level"])
def test_a_simulated_run_is_rebuilt_and_follows_the_link_as_the_simulator_does(tmp_path, table, schedule):
    simulate = ("simulate", table, "-s", schedule, "--gpu", "ideal", "--link")
    result(*simulate, "1GB/s", "-o", tmp_path / "run.json")
    for link in ("1GB/s", "0.5GB/s", "10GB/s"):
        found = rebuilt(tmp_path / "run.json", "--gpu", "ideal", "--link", link)
        assert found["total_s"] == pytest.approx(result(*simulate, link)["total_s"], rel=1e-3)


@pytest.mark.parametrize(
    ("gpu", "schedule"), [("rtx-4090", "prefetch:streams=2,depth=2"), ("ideal", "prefetch:streams=3,depth=4")]
)
def test_a_simulated_run_with_several_copy_streams_is_rebuilt(tmp_path, gpu, schedule):
    options = ("--gpu", gpu, "--steps", 2, "-s", schedule, "-o", tmp_path / "run.json")
    simulated = result("simulate", "flux-dev/transformer", *options)
    assert rebuilt(tmp_path / "run.json")["total_s"] == pytest.approx(simulated["total_s"], rel=0.02)


def overtaken_upload(sync_records=True):
    """The second upload of one stream takes its turn after the later one of another."""
    trace = Trace(sync_records)
    trace.upload(100 * MB, 10, COPY)
    trace.free_at[COPY] = 20
    trace.upload(100 * MB, 10, COPY)
    trace.stream_waits(COMPUTE, trace.record(COPY))
    trace.kernel(5)
    trace.free_at[COPY + 1] = 10
    trace.upload(100 * MB, 10, COPY + 1)
    trace.sync_device()
    return trace


@pytest.mark.parametrize("sync_records", [True, False])
def test_an_upload_keeps_its_turn_behind_one_that_was_issued_later(tmp_path, sync_records):
    check_totals(overtaken_upload(sync_records), tmp_path, {"": 35, "--link 5GB/s": 65, "--link 20GB/s": 20})
    assert result("show", tmp_path / "trace.json")["critical_path"]["uploads_s"] == takes(30)


def test_turns_that_contradict_the_waits_still_give_an_answer(tmp_path):
    trace = Trace()
    trace.free_at[COPY] = 10
    trace.upload(100 * MB, 10, COPY)
    trace.stream_waits(COPY + 1, trace.record(COPY))
    trace.free_at[COPY + 1] = 0  # it ran first, though it waits for the other
    trace.upload(100 * MB, 10, COPY + 1)
    trace.sync_device()
    check_totals(trace, tmp_path, {"": 20})
    assert result("show", tmp_path / "trace.json")["critical_path"]["uploads_s"] == takes(20)


@pytest.mark.parametrize("syncs", [False, True])
def test_a_wait_that_no_guess_finds_is_inferred_where_the_end_of_the_run_shows_it(tmp_path, syncs):
    trace = Trace(sync_records=False)
    trace.kernel(10)
    trace.stream_waits(COPY, trace.record(COMPUTE))
    trace.kernel(1)  # hides which stream waited
    trace.kernel(20, COPY)
    if syncs:
        trace.sync_device()
    check_totals(trace, tmp_path, {"": 30, "--compute-scale 2": 60})
    assert rebuilt(trace.save(tmp_path))["reconstruction"]["inferred_stream_waits"] == 1


def test_waits_that_name_no_event_give_a_range_that_holds_the_truth(tmp_path):
    def saved(sync_records):
        trace = Trace(sync_records)
        trace.upload(1000 * MB, 40, COPY + 1)  # ends last, so the run's end says nothing of the wait
        trace.kernel(10)
        trace.stream_waits(COPY, trace.record(COMPUTE))
        trace.kernel(1)
        trace.kernel(20, COPY)
        return trace.save(tmp_path)

    assert rebuilt(saved(True), "--compute-scale", 2)["range_s"] == [takes(60), takes(60)]
    path = saved(False)
    assert rebuilt(path, "--compute-scale", 2)["range_s"] == [takes(40), takes(60)]
    assert "(40.0 ms to 60.0 ms)" in run("simulate", path, "-s", "as-recorded", "--compute-scale", 2).stdout
    inferred = result("simulate", path, "-s", "as-recorded:infer_waits=true", "--compute-scale", 2)
    assert inferred["total_s"] == takes(60)


def test_a_trace_may_begin_behind_the_backlog_of_a_stream_that_does_not_start_first(tmp_path):
    trace = Trace()
    trace.free_at[COMPUTE] = 10  # work from before the trace
    for _ in range(4):
        trace.kernel(1)
    trace.work(9.99)
    trace.upload(10 * MB, 1, COPY)
    check_totals(trace, tmp_path, {"": 4, "--compute-scale 2": 8})


def test_a_simulated_upload_still_waits_for_its_buffer(tmp_path):
    table = tmp_path / "uneven.csv"
    table.write_text("name,bytes,compute_ms\nb.0,1MB,30\nb.1,1MB,1\nb.2,20MB,1\n")
    options = ("--gpu", "ideal", "--link", "1GB/s", "-o", tmp_path / "run.json")
    simulated = result("simulate", table, "-s", "prefetch:depth=1,wrap=false", *options)
    assert simulated["total_s"] == rebuilt(tmp_path / "run.json")["total_s"] == takes(1 + 30 + 20 + 1)


@pytest.mark.parametrize("sync_records", [True, False])
@pytest.mark.parametrize("wait", ["stream", "event", "device", "download"])
def test_a_host_wait_stretches_and_shrinks_with_the_work(tmp_path, wait, sync_records):
    trace = Trace(sync_records)
    trace.upload(100 * MB, 10)
    trace.kernel(6)
    trace.work(1)
    {
        "stream": trace.sync_stream,
        "event": lambda: trace.sync_event(trace.record(COMPUTE)),
        "device": trace.sync_device,
        "download": lambda: trace.download(4, 0),
    }[wait]()
    trace.work(3)
    trace.kernel(2)
    expected = {
        "": 10 + 6 + 3 + 2,
        "--link 2GB/s": 50 + 6 + 3 + 2,
        "--compute-scale 0.5": 10 + 3 + 3 + 1,
        "--link 1000GB/s --compute-scale 0.1": 1 + 3 + 0.2,  # the wait is gone, and the host's work remains
    }
    check_totals(trace, tmp_path, expected)


def test_a_sync_that_did_not_wait_can_come_to(tmp_path):
    trace = Trace()
    trace.kernel(2)
    trace.work(5)
    trace.sync_stream()
    trace.work(1)
    trace.kernel(1)
    check_totals(trace, tmp_path, {"": 7, "--compute-scale 2": 8, "--compute-scale 4": 8 + 1 + 4})


@pytest.mark.parametrize("sync_records", [True, False])
def test_a_slow_link_exposes_a_prefetch_that_was_hidden(tmp_path, sync_records):
    expected = {"": 10 + 4 * 20, "--link 2GB/s": 4 * 50 + 20, "--compute-scale 0.25": 4 * 10 + 5}
    check_totals(prefetch(sync_records), tmp_path, expected)


@pytest.mark.parametrize("sync_records", [True, False])
def test_a_wait_for_the_copy_stream_leaves_the_kernels_running(tmp_path, sync_records):
    trace = Trace(sync_records)
    trace.upload(100 * MB, 10, COPY)
    trace.kernel(30)
    trace.sync_stream(COPY)
    trace.kernel(5)
    check_totals(trace, tmp_path, {"": 35, "--link 2GB/s": 55, "--compute-scale 0.1": 10.5})


@pytest.mark.parametrize("waits", ["unnamed", "with one of NCCL's own", "omitted"])
def test_collectives_take_turns_with_kernels_though_no_wait_names_its_event(tmp_path, waits):
    trace = Trace(sync_records=False)
    for _ in range(3):
        trace.kernel(5)
        trace.stream_waits(COPY, trace.record(COMPUTE))
        trace.kernel(2, COPY, "ncclDevKernel_AllReduce")
        done = trace.record(COPY)
        if "own" in waits:
            trace.stream_waits(99, done)
        trace.stream_waits(COMPUTE, done)
    trace.kernel(1)
    trace.sync_device()
    if waits == "omitted":
        trace.events = [event for event in trace.events if "Event" not in event["name"]]
    check_totals(trace, tmp_path, {"": 22, "--compute-scale 2": 44})


def test_a_guess_that_the_host_refutes_is_dropped(tmp_path):
    trace = Trace(sync_records=False)
    nothing = trace.record(COPY)
    trace.upload(100 * MB, 10, COPY)
    trace.record(COPY)
    trace.stream_waits(COMPUTE, nothing)
    trace.kernel(10)
    trace.sync_device()
    found = rebuilt(trace.save(tmp_path))
    assert found["total_s"] == takes(10)
    assert found["reconstruction"]["guessed_stream_waits"] == 0


def test_a_pageable_upload_holds_the_host_and_a_faster_link_does_not_help_it(tmp_path):
    trace = Trace()
    trace.upload(100 * MB, 20, COPY, "Pageable")
    trace.work(1)
    trace.kernel(4)
    expected = {"": 25, "--link 50GB/s": 25, "--link 1GB/s": 105, "--gpu ideal --link 50GB/s": 7}
    check_totals(trace, tmp_path, expected)


def test_a_thread_that_takes_over_starts_when_the_other_is_done(tmp_path):
    trace = Trace()
    trace.kernel(10)
    trace.sync_stream()
    trace.work(1)
    trace.thread = 2
    trace.kernel(4)
    check_totals(trace, tmp_path, {"": 15, "--compute-scale 0.5": 8, "--compute-scale 2": 29})


def test_a_launch_that_waited_for_room_in_the_queue_is_not_host_work(tmp_path):
    trace = Trace()
    for index in range(1500):
        trace.kernel(1)
        if index >= 1000:  # the call returns when the kernel 1,000 places ahead ends
            trace.events[-2]["dur"] = 1000 * (index - 999 - trace.now)
            trace.now = index - 999
    check_totals(trace, tmp_path, {"": 1500, "--compute-scale 0.1": 150})


def test_work_without_a_call_is_fixed_in_time_and_counted(tmp_path):
    trace = Trace()
    trace.kernel(2)
    trace.work(10)
    trace.kernel(6, call=None)
    found = rebuilt(trace.save(tmp_path), "--compute-scale", 0.5)
    assert found["total_s"] == takes(10 + 3)
    facts = found["reconstruction"]
    assert (facts["pinned_operations"], facts["pinned_share"], facts["pinned_time_share"]) == (1, 0.5, 0.75)
    assert any("1 of 2 GPU operations" in note for note in found["notes"])


@pytest.mark.parametrize("sync_records", [True, False])
def test_recorded_gpu_starts_are_not_inputs(tmp_path, sync_records):
    trace = prefetch(sync_records)
    for index, event in enumerate(trace.events):
        if event["cat"] in ("kernel", "gpu_memcpy"):
            event["ts"] += 700 * index
    found = rebuilt(trace.save(tmp_path))
    assert found["total_s"] == takes(90)
    assert found["reconstruction"]["recorded_s"] > 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("simulate flux-dev -s as-recorded", "no run file or trace"),
        ("simulate layers.csv -s as-recorded", "no run file or trace"),
        ("simulate trace.json -s as-recorded:depth=2", "infer_waits"),
        ("simulate trace.json -s as-recorded --steps 2", "--steps does not apply"),
        ("simulate trace.json -s as-recorded --compute-scale 0", "above zero"),
        ("simulate trace.json -s as-recorded --trace trace.json", "input"),
        ("sweep trace.json -s as-recorded", "only simulate"),
    ],
)
@pytest.mark.usefixtures("table")
def test_misuse_is_explained(tmp_path, arguments, message):
    serial_offload().save(tmp_path)
    done = run(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@needs_shared_traces
def test_real_traces_are_rebuilt_within_their_targets():
    errors = {}
    for entry in json.loads((SHARED / "manifest.json").read_text()):
        if span := entry["facts"]["gpu_span_ns"]:
            errors[entry["file"]] = abs(rebuilt(SHARED / entry["file"])["total_s"] * 1e9 / span - 1)
    assert statistics.median(errors.values()) < 0.02
    assert max(errors.values()) < 0.05, errors


@needs_shared_traces
def test_a_real_offload_run_follows_the_link():
    """Each GPU uploads half of the manifest's bytes. The second one's syncs name the first device."""
    saved = (1.841627438 - 50950504448 / 55e9) / 2
    found = rebuilt(SHARED / "nsys_fastvideo_offload.sqlite.gz", "--link", "55GB/s")
    assert found["total_s"] == pytest.approx(0.969447605 - saved, rel=0.01)


@needs_shared_traces
def test_a_real_trace_is_rebuilt_alike_after_its_gpu_starts_are_moved(tmp_path):
    trace = json.loads(gzip.decompress((SHARED / "tl_h100_bert.json.gz").read_bytes()))
    chance = random.Random(0)
    for event in trace["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy"):
            event["ts"] += chance.uniform(200, 5000)
    (tmp_path / "moved.json").write_text(json.dumps(trace))
    found = rebuilt(tmp_path / "moved.json")
    assert found["reconstruction"]["recorded_s"] > 0.006
    assert found["total_s"] == pytest.approx(0.003907825, rel=0.01)  # its span in manifest.json
