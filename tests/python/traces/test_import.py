"""`offsim import` against the independent counts of real traces, and on traces with one oddity each."""

import gzip
import json
import os

import pytest

from command_line import result, run
from trace_files import NSYS_MAGIC, call, event, kernel, real_trace, upload, write_kineto, write_sqlite

NSIGHT_KERNEL = """
CREATE TABLE StringIds (id, value);
INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'cudaLaunchKernel_v7000'), (3, 'block');
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, streamId, correlationId, globalPid, shortName);
INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES
    (100, 150, 0, 7, 1, 1 << 24, 1), (120, 200, 1, 7, 1, 2 << 24, 1);
"""


def imported(tmp_path, *events):
    return result("import", write_kineto(tmp_path / "trace.json", list(events)))


def test_real_traces_have_the_counts_of_the_manifest_and_so_have_their_run_files(tmp_path):
    manifest = json.loads(real_trace("manifest.json").read_text())
    with_gpu_work = [entry for entry in manifest if entry["facts"]["gpu_span_ns"]]
    assert len(with_gpu_work) >= 11
    for entry in with_gpu_work:
        facts = entry["facts"]
        expected = {
            "kernels": facts["kernel_count"],
            "kernel_ns": facts["kernel_ns"],
            "h2d_bytes": sum(row["bytes"] for kind, row in facts["memcpy"].items() if "HtoD" in kind),
            "d2h_bytes": sum(row["bytes"] for kind, row in facts["memcpy"].items() if "DtoH" in kind),
            "fills": facts["memset_count"],
            "api_calls": facts["api_call_count"],
            "streams": facts["stream_count"],
            "span_ns": facts["gpu_span_ns"],
        }
        got = result("import", real_trace(entry["file"]), "-o", tmp_path / "run.json")
        assert {key: got[key] for key in expected} == expected, entry["file"]
        assert result("import", tmp_path / "run.json") == got


def test_epoch_times_keep_their_nanoseconds(tmp_path):
    text = json.dumps([kernel("a", "FIRST", 0.001, 1), kernel("b", "SECOND", 1.5e-2, 2)])
    text = text.replace('"FIRST"', "1712867402348628.001").replace('"SECOND"', "1712867402348628.004")
    (tmp_path / "bare-list").write_bytes(gzip.compress(text.encode()))
    got = result("import", tmp_path / "bare-list")
    assert (got["kernel_ns"], got["span_ns"]) == (16, 18)


def test_the_categories_of_2021_are_read(tmp_path):
    got = imported(
        tmp_path,
        event("Operator", "forward", 0, 10, tid="11"),
        event("Runtime", "cudaLaunchKernel", 1, 1, tid="11", correlation=5),
        event("Kernel", "gemm", 3, 4, 0, "stream 7", correlation=5),
        event("Memcpy", "Memcpy HtoD (Pageable -> Device)", 8, 2, 0, "stream 7", bytes=2**33),
    )
    assert (got["kernels"], got["h2d_bytes"], got["streams"], got["span_ns"]) == (1, 2**33, 1, 7000)
    assert [(layer["name"], layer["kernels"]) for layer in got["layers"]] == [("forward", 1), (None, 0)]


@pytest.mark.parametrize(
    ("events", "note"),
    [
        ([kernel("b", 20, 5, 99)], "without an API call"),
        ([call("cudaLaunchKernel", 2, 2), kernel("b", 20, 0, 2)], "zero duration"),
        ([call("cudaLaunchKernel", 2, 2), kernel("b", 14, 5, 2)], "overlap the one before"),
        ([kernel("b", 20, 5, 1)], "graph launch"),
        ([call("hipMemcpyAsync", 2, 2), upload(20, 5, 2)], "without a size"),
        ([call("cudaLaunchKernel", 30, 2), kernel("b", 20, 5, 2)], "start before their call"),
        ([call("cudaStreamWaitEvent", 2, 2)], "do not say for which stream"),
        ([call("cudaLaunchKernel", 2, 2), kernel("b", 20, -5, 2)], "negative duration"),
    ],
)
def test_each_oddity_is_reported_with_its_count(tmp_path, events, note):
    usual = [call("cudaLaunchKernel", 0, 1), kernel("a", 10, 5, 1)]
    assert not [each for each in imported(tmp_path, *usual)["notes"] if note in each]
    assert [each[-3:] for each in imported(tmp_path, *usual, *events)["notes"] if note in each] == [": 1"]


def test_what_the_profiler_writes_beyond_json_is_read(tmp_path):
    text = json.dumps(
        [kernel("a<TAB>b", 0, 5, 1), upload(5, 0, 2, bytes=8, **{"memory bandwidth (GB/s)": "INF"})]
    )
    (tmp_path / "trace.json").write_text(text.replace("<TAB>", "\t").replace('"INF"', "inf")[:-1] + ",]")
    assert result("import", tmp_path / "trace.json")["h2d_bytes"] == 8


def test_unescaped_names_are_mended_and_escaped_ones_kept(tmp_path):
    names = {
        r'{"device": "cpu"}(12): run': "{'device': 'cpu'}(12): run",
        r"C:\users\x.py(3): f": "C:/users/x.py(3): f",
        r"say \"a\\b\" \u5c64": 'say "a\\b" 層',
    }
    # Enough rounds that names straddle the pieces in which the file is read.
    events = [kernel(f"NAME{number % 3}", number, 1, number) for number in range(3000)]
    text = json.dumps(events)
    for number, written in enumerate(names):
        text = text.replace(f"NAME{number}", written)
    (tmp_path / "trace.json").write_text(text)
    assert result("import", tmp_path / "trace.json", "-o", tmp_path / "run.json")["kernels"] == 3000
    assert json.loads((tmp_path / "run.json").read_text())["names"] == list(names.values())


def test_nsight_correlation_ids_belong_to_their_process(tmp_path):
    script = """
    CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
    INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (10, 20, 1 << 24 | 5, 1, 2), (30, 40, 2 << 24 | 6, 1, 2);
    CREATE TABLE NVTX_EVENTS (start, end, eventType, text, textId, globalTid);
    INSERT INTO NVTX_EVENTS VALUES
        (0, 50, 59, NULL, 3, 1 << 24 | 5), (0, NULL, 59, 'open', NULL, 2 << 24 | 6);
    CREATE TABLE CUDA_GPU_MEMORY_USAGE_EVENTS (start, deviceId, bytes, memKind, memoryOperationType);
    INSERT INTO CUDA_GPU_MEMORY_USAGE_EVENTS VALUES
        (1, 0, 30, 2, 0), (2, 0, 5, 1, 0), (4, 0, 30, 2, 1), (3, 0, 7, 2, 0);
    """
    got = result(
        "import", write_sqlite(tmp_path / "a?b#%.db", NSIGHT_KERNEL + script), "-o", tmp_path / "run.json"
    )
    assert [(layer["name"], layer["kernel_ns"]) for layer in got["layers"]] == [("block", 50), ("open", 80)]
    assert (got["streams"], got["span_ns"]) == (2, 100)
    assert [row[2] for row in json.loads((tmp_path / "run.json").read_text())["levels"]] == [30, 37, 7]


def bad_files(tmp_path):
    trace = write_kineto(tmp_path / "good.json", [kernel("a", i, 1, i) for i in range(99)]).read_bytes()
    database = write_sqlite(tmp_path / "good.sqlite", NSIGHT_KERNEL).read_bytes()
    graphs = """CREATE TABLE StringIds (id, value);
        CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE AS SELECT 1 AS start"""
    return [
        ("truncated", trace[:999]),
        ("truncated", gzip.compress(trace)[:200]),
        ("truncated", database[:5000]),
        ("empty", b""),
        ("empty", gzip.compress(b" \n")),
        ("empty", b'{"traceEvents": []}'),
        ("CPU-only", json.dumps([event("cpu_op", "aten::mm", 0, 1)]).encode()),
        ("foreign", b"\x89PNG\r\n"),
        ("foreign", b'{"model_type": "t5"}'),
        ("foreign", json.dumps({"traceEvents": [event("v8", "compile", 0, 1)]}).encode()),
        ("foreign", write_sqlite(tmp_path / "other.db", "CREATE TABLE cookies (name)").read_bytes()),
        ("--cuda-graph-trace=node", write_sqlite(tmp_path / "graphs.db", graphs).read_bytes()),
        ("limit of 200", b'{"traceEvents":' + b"[" * 300),
    ]


def test_a_bad_file_is_called_what_it_is_and_leaves_the_output_alone(tmp_path):
    path, output = tmp_path / "trace", tmp_path / "run.json"
    output.write_text("earlier")
    for verdict, content in bad_files(tmp_path):
        path.write_bytes(content)
        done = run("import", path, "-o", output)
        assert (done.returncode, done.stdout, output.read_text()) == (2, "", "earlier")
        assert verdict in done.stderr.replace(str(path), ""), content[:40]


def test_a_real_cpu_only_trace_is_refused():
    done = run("import", real_trace("hta_cpu_only.json.gz"))
    assert done.returncode == 2
    assert "CPU-only" in done.stderr


def test_a_report_is_read_through_nsys(tmp_path, nsys):
    report = tmp_path / "-my report.nsys-rep"
    report.write_bytes(NSYS_MAGIC + write_sqlite(tmp_path / "inside", NSIGHT_KERNEL).read_bytes())
    assert result("import", report)["kernel_ns"] == 130
    report.write_bytes(NSYS_MAGIC)
    done = run("import", report)
    assert done.returncode == 2
    assert "truncated" in done.stderr


def test_a_report_without_nsys_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    (tmp_path / "report.nsys-rep").write_bytes(NSYS_MAGIC)
    done = run("import", tmp_path / "report.nsys-rep")
    assert done.returncode == 3
    assert "nsys export --type sqlite" in done.stderr
