"""Traces for the tests of import and export: real ones, and small ones written here."""

import gzip
import json
import sqlite3
from collections import Counter
from decimal import Decimal

import pytest

from command_line import BINARY, ROOT, result

REAL_TRACES = ROOT.parent / "shared/traces"
NVTX_TOOL = BINARY.parents[1] / "tests/profiler/doubles/libdouble_nvtx_tool.so"
NSYS_MAGIC = b"NVIDIA Tegra Profiler Report\n"


def real_trace(name):
    if not (REAL_TRACES / name).exists():
        pytest.skip("the real traces are not in ../shared/traces")
    return REAL_TRACES / name


def event(category, name, ts, dur, pid=10, tid=11, **arguments):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": ts,
        "dur": dur,
        "args": arguments,
    }


def call(name, ts, correlation, dur=1, **place):
    return event("cuda_runtime", name, ts, dur, correlation=correlation, **place)


def kernel(name, ts, dur, correlation, stream=7, device=0):
    return event(
        "kernel", name, ts, dur, device, stream, correlation=correlation, stream=stream, device=device
    )


def upload(ts, dur, correlation, stream=7, **size):
    name = "Memcpy HtoD (Pinned -> Device)"
    return event(
        "gpu_memcpy", name, ts, dur, 0, stream, correlation=correlation, stream=stream, device=0, **size
    )


def write_kineto(path, events):
    path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    return path


def write_sqlite(path, script):
    database = sqlite3.connect(path)
    database.executescript(script)
    database.close()
    return path


def events_in(path):
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data, parse_float=Decimal)[
        "traceEvents"
    ]


def track_names(events):
    return {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M" and e["name"] == "thread_name"}


def spans_in(path, arguments=("bytes", "label", "stream", "device", "domain")):
    """Every span of a Perfetto export, with its track, timed from the first."""
    events = events_in(path)
    tracks, spans = track_names(events), [e for e in events if e["ph"] == "X"]
    first = min(e["ts"] for e in spans)
    return Counter(
        (tracks[e["tid"]], e["cat"], e["name"], e["ts"] - first, e["dur"], *map(e["args"].get, arguments))
        for e in spans
    )


def arrows_in(path, category):
    """Pairs of the spans at which the arrows start and end."""
    events = events_in(path)
    spans = {(e["tid"], e["ts"]): e for e in events if e["ph"] == "X"}
    ends = {(e["ph"], e["id"]): spans[e["tid"], e["ts"]] for e in events if e.get("cat") == category}
    return [(span, ends["f", number]) for (phase, number), span in ends.items() if phase == "s"]


def exported(source, path):
    result("export", source, "-o", path)
    return path
