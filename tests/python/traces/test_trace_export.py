"""The exports against their formats, against their readers, and through import again."""

import csv
import gzip
import shutil
import sqlite3
import subprocess
from collections import Counter, defaultdict

import pytest

from command_line import result, run
from trace_files import (
    NVTX_TOOL,
    arrows_in,
    call,
    event,
    events_in,
    exported,
    kernel,
    real_trace,
    spans_in,
    track_names,
    upload,
    write_kineto,
)

SCHEDULE = ("--schedule", "prefetch", "--gpu", "ideal", "--link", "1GB/s")
REAL_NSYS = shutil.which("nsys")
REQUIRED = {
    "M": {"name", "args"},
    "X": {"name", "cat", "tid", "ts", "dur"},
    "C": {"name", "ts", "args"},
    "s": {"name", "cat", "tid", "ts", "id"},
    "f": {"name", "cat", "tid", "ts", "id", "bp"},
}
TOTALS = (
    "kernels",
    "kernel_ns",
    "h2d_bytes",
    "d2h_bytes",
    "streams",
    "span_ns",
    "api_calls",
    "layers",
    "source",
)


def simulated(table, path):
    result("simulate", table, *SCHEDULE, "--trace", path)
    return path


def test_the_trace_holds_the_timeline_worked_out_by_hand(table, tmp_path):
    path = simulated(table, tmp_path / "trace.json")
    events = events_in(path)
    tracks = track_names(events)

    def spans(track):
        return [
            (e["ts"], e["dur"]) for e in events if e["ph"] == "X" and tracks[e["tid"]] == track and e["dur"]
        ]

    assert spans("upload engine") == [(10_000 * i, 10_000) for i in range(4)]
    assert spans("compute") == [(10_000 * (i + 1), 3_000) for i in range(4)]
    assert max(e["args"]["bytes"] for e in events if e["name"] == "device memory held") == 20e6
    assert spans("stalls") == [(0, 10_000)] + [(10_000 * i + 3_000, 7_000) for i in (1, 2, 3)]
    causes = [e["name"] for e in events if e.get("cat") == "offsim.stall"]
    assert all(cause.startswith(f"exposed upload: blocks.{i}") for i, cause in enumerate(causes))
    feeds = [(copy["ts"], waiting["ts"]) for copy, waiting in arrows_in(path, "offsim.feeds")]
    assert feeds == [(10_000 * i, 10_000 * (i + 1)) for i in range(4)]


def test_a_pipeline_trace_follows_the_format(tmp_path):
    path = tmp_path / "trace.json.gz"
    schedule = "diffusers:offload_type=leaf_level,use_stream=true"
    got = result("simulate", "flux-dev", "--steps", 1, "--schedule", schedule, "--trace", path)
    events = events_in(path)
    open_ends = defaultdict(list)
    for each in events:
        assert REQUIRED[each["ph"]] | {"pid"} <= each.keys()
        if each["ph"] != "X":
            continue
        ends, end = open_ends[each["tid"]], each["ts"] + each["dur"]
        while ends and ends[-1] <= each["ts"]:
            ends.pop()
        assert each["dur"] >= 0
        assert not ends or end <= ends[-1], "complete events on one thread must nest"
        ends.append(end)
    kernel_us = sum(each["dur"] for each in events if each.get("cat") == "kernel")
    assert float(kernel_us) / 1e6 == pytest.approx(got["time_split"]["compute_s"], abs=1e-9)


def test_a_recorded_upload_points_to_the_kernel_that_waits_for_it(tmp_path):
    wait = {"wait_on_stream": 13, "wait_on_cuda_event_record_corr_id": 2}
    trace = write_kineto(tmp_path / "trace.json", [
        call("cudaMemcpyAsync", 0, 1), upload(10, 10, 1, stream=13, bytes=1), call("cudaEventRecord", 1, 2),
        call("cudaMemcpyAsync", 2, 3), upload(20, 10, 3, stream=13, bytes=2),
        call("cudaLaunchKernel", 3, 4), kernel("does not wait", 21, 1, 4),
        call("cudaStreamWaitEvent", 4, 5),
        event("cuda_sync", "Stream Wait Event", 4, 1, 0, 7, correlation=5, stream=7, device=0, **wait),
        call("cudaLaunchKernel", 5, 6), kernel("after the event", 31, 1, 6),
        call("cudaDeviceSynchronize", 6, 7, dur=30),
        call("cudaLaunchKernel", 37, 8), kernel("after the sync", 40, 1, 8),
        call("cudaMemcpyAsync", 38, 9), upload(41, 5, 9, bytes=3), kernel("in its stream", 46, 1, 99),
        call("cudaMemcpyAsync", 39, 10), upload(41, 1, 10, stream=13, bytes=4),
    ])  # fmt: skip
    for source in (trace, exported(trace, tmp_path / "trace.sqlite")):
        arrows = arrows_in(exported(source, tmp_path / "out.json"), "offsim.feeds")
        assert [(copy["args"]["bytes"], waiting["name"]) for copy, waiting in arrows] == [
            (1, "after the event"),
            (2, "after the sync"),
            (3, "in its stream"),
        ]


def test_each_recorded_gpu_has_stalls_of_its_own(tmp_path):
    work = [
        call("cudaMalloc", 5, 9, dur=2),
        upload(0, 4, 1, bytes=1),
        kernel("a", 7, 3, 2),
        kernel("b", 0, 5, 3, device=1),
        kernel("c", 7, 3, 4, device=1),
    ]
    spans = spans_in(exported(write_kineto(tmp_path / "trace.json", work), tmp_path / "out.json"), ())
    assert sorted(
        (track, start, length, name) for track, _, name, start, length in spans if "stalls" in track
    ) == [
        ("GPU 0 stalls", 0, 4, "exposed upload: upload"),
        ("GPU 0 stalls", 4, 1, "host overhead: issuing work"),
        ("GPU 0 stalls", 5, 2, "host overhead: cudaMalloc"),
        ("GPU 1 stalls", 5, 2, "host overhead: cudaMalloc"),
    ]


def test_the_sqlite_file_joins_as_nsights_reports_do(table, tmp_path):
    database = sqlite3.connect(simulated(table, tmp_path / "trace.sqlite"))
    copies = database.execute("""
        SELECT copy.start, copy.end, bytes, oper.label, source.label, api.value
        FROM CUPTI_ACTIVITY_KIND_MEMCPY copy
        JOIN ENUM_CUDA_MEMCPY_OPER oper ON oper.id = copyKind
        JOIN ENUM_CUDA_MEM_KIND source ON source.id = srcKind
        JOIN TARGET_INFO_GPU gpu ON gpu.id = deviceId
        JOIN CUPTI_ACTIVITY_KIND_RUNTIME call ON call.correlationId = copy.correlationId
            AND call.globalTid >> 24 << 24 = copy.globalPid
        JOIN StringIds api ON api.id = call.nameId ORDER BY 1""").fetchall()
    step = 10_000_000
    assert copies == [
        (i * step, (i + 1) * step, step, "Host-to-Device", "Pinned", "cudaMemcpyAsync") for i in range(4)
    ]
    kernels = "SELECT sum(end - start) FROM CUPTI_ACTIVITY_KIND_KERNEL JOIN StringIds ON id = shortName"
    assert database.execute(kernels).fetchone() == (12_000_000,)
    ranges = database.execute("SELECT text FROM NVTX_EVENTS WHERE eventType = 59 AND domainId = 0").fetchall()
    assert {(f"blocks.{i}",) for i in range(4)} <= set(ranges)


def test_the_sqlite_columns_are_those_of_a_real_export(table, tmp_path):
    (tmp_path / "real").write_bytes(
        gzip.decompress(real_trace("nsys_fastvideo_offload.sqlite.gz").read_bytes())
    )

    def columns(path):
        query = "SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_info(t.name) c"
        return {row for row in sqlite3.connect(path).execute(query) if "offsim" not in str(row).lower()}

    unknown = columns(simulated(table, tmp_path / "trace.sqlite")) - columns(tmp_path / "real")
    assert {row[0] for row in unknown} == {"TARGET_INFO_GPU", "TARGET_INFO_CUDA_DEVICE"}  # which it lacks


@pytest.mark.parametrize("ending", ["json", "sqlite", "sqlite.gz"])
def test_a_simulation_comes_back_from_its_export(table, tmp_path, ending):
    direct = simulated(table, tmp_path / "direct.json")
    got = result("import", simulated(table, tmp_path / f"trace.{ending}"), "-o", tmp_path / "run.json")
    assert (got["kernel_ns"], got["h2d_bytes"], got["source"]) == (12e6, 40e6, "simulated on ideal")
    again = exported(tmp_path / "run.json", tmp_path / "again.json")
    assert spans_in(again, ()) == spans_in(direct, ())
    assert len(arrows_in(again, "offsim.feeds")) == 4
    counters = [
        Counter((e["name"], e["ts"], e["args"]["bytes"]) for e in events_in(path) if e["ph"] == "C")
        for path in (direct, again)
    ]
    assert counters[0] == counters[1]


@pytest.mark.parametrize(
    "name", ["hta_event_multistream.json.gz", "hta_mi250.json.gz", "tl_vllm_graph.json.gz"]
)
def test_a_real_trace_comes_back_from_its_exports(tmp_path, name):
    original = result("import", real_trace(name))
    first = exported(real_trace(name), tmp_path / "first.json")
    for export in (first, exported(real_trace(name), tmp_path / "first.sqlite")):
        got = result("import", export)
        assert {key: got[key] for key in TOTALS} == {key: original[key] for key in TOTALS}
        assert spans_in(exported(export, tmp_path / "again.json")) == spans_in(first)


@pytest.mark.parametrize("command", [("simulate",), ("replay", "--repeats", 1, "--scale", 0.01)])
def test_a_saved_run_exports_what_trace_writes(table, tmp_path, command):
    result(*command, table, *SCHEDULE, "-o", tmp_path / "run.json", "--trace", tmp_path / "direct.json")
    again = exported(tmp_path / "run.json", tmp_path / "again.json")
    assert spans_in(again, ()) == spans_in(tmp_path / "direct.json", ())


@pytest.mark.parametrize("command", [("simulate",), ("replay", "--repeats", 1, "--scale", 0.01)])
def test_a_saved_run_is_what_importing_its_trace_gives(table, tmp_path, command):
    result(*command, table, *SCHEDULE, "-o", tmp_path / "run.json", "--trace", tmp_path / "trace.json")
    saved, imported = (result("show", tmp_path / name) for name in ("run.json", "trace.json"))
    assert saved == imported


def test_saving_a_simulated_run_needs_no_temporary_folder(table, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    result("simulate", table, *SCHEDULE, "-o", tmp_path / "run.json")
    got = result("import", tmp_path / "run.json")
    assert (got["kernel_ns"], got["h2d_bytes"]) == (12e6, 40e6)


def test_a_report_made_through_nsys_holds_every_span(table, tmp_path, nsys, monkeypatch):
    if not NVTX_TOOL.exists():
        pytest.skip("built without NVTX")
    report = tmp_path / "100%p.nsys-rep"
    done = run("simulate", table, *SCHEDULE, "--trace", report)  # an nsys that takes no deferred ranges
    assert (done.returncode, report.exists()) == (3, False)
    assert "kept 0 of" in done.stderr
    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(NVTX_TOOL))
    got = result("import", simulated(table, report))
    assert (got["kernel_ns"], got["h2d_bytes"], got["source"]) == (12e6, 40e6, "simulated on ideal")
    direct = spans_in(simulated(table, tmp_path / "direct.json"), ("label",))
    assert spans_in(exported(report, tmp_path / "again.json"), ("label",)) == direct


def test_names_stay_text(tmp_path):
    name = "a\"\\層'); DROP TABLE StringIds;--"
    rows = 'name,bytes,compute_ms\n"{}",1,1\n'.format(name.replace('"', '""'))
    (tmp_path / "odd.csv").write_bytes(rows.encode() + b"caf\xe9,1,1\n")
    events = events_in(simulated(tmp_path / "odd.csv", tmp_path / "trace.json"))
    database = sqlite3.connect(simulated(tmp_path / "odd.csv", tmp_path / "trace.sqlite"))
    assert name in {each["name"] for each in events}
    assert (name,) in database.execute("SELECT text FROM NVTX_EVENTS").fetchall()
    assert any(name in text for (text,) in database.execute("SELECT value FROM StringIds").fetchall())


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [("a.xyz", 2, ".sqlite"), ("absent/a.json", 2, "no folder"), ("a.nsys-rep", 3, "not on PATH")],
)
def test_an_export_that_cannot_be_written_is_refused_before_reading(
    tmp_path, monkeypatch, name, status, message
):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = run("export", tmp_path / "absent.json", "-o", tmp_path / name)
    assert done.returncode == status
    assert message in done.stderr


@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_holistic_trace_analysis_finds_the_same_times(table, tmp_path):
    analysis = pytest.importorskip("hta.trace_analysis")
    (tmp_path / "traces").mkdir()
    simulated(table, tmp_path / "traces/rank0.json")
    loaded = analysis.TraceAnalysis(trace_dir=str(tmp_path / "traces"))
    times = loaded.get_temporal_breakdown(visualize=False).iloc[0]
    assert (times["compute_time(us)"], times["kernel_time(us)"], times["idle_time(us)"]) == (
        12_000,
        43_000,
        0,
    )
    rows = loaded.t.get_trace(0)
    assert list(rows[rows["memory_bw_gbps"] > 0]["memory_bw_gbps"]) == [1] * 4
    assert len(loaded.get_cuda_kernel_launch_stats(visualize=False)[0]) == (rows["stream"] > 0).sum()


@pytest.mark.skipif(REAL_NSYS is None, reason="nsys is not on PATH")
def test_nsys_stats_sums_the_kernels(table, tmp_path):
    command = [
        REAL_NSYS,
        "stats",
        "-q",
        "-r",
        "cuda_gpu_kern_sum",
        "-f",
        "csv",
        simulated(table, tmp_path / "a.sqlite"),
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert sum(int(row["Total Time (ns)"]) for row in csv.DictReader(output.strip().splitlines())) == 12e6
