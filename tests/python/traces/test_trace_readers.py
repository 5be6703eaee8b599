"""Exports of a whole pipeline in the real tools that read them."""

import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from command_line import result
from perfetto_engine import TraceProcessor
from trace_files import events_in, exported, real_trace

PIPELINE = ("flux-dev", "--steps", 4, "--schedule", "prefetch")
SLICES = """
    select slice.id, category, extract_arg(arg_set_id, 'args.correlation') as correlation,
        extract_arg(arg_set_id, 'args.feeds correlation') as feeds from slice"""


def check_in_perfetto(browser, path):
    """Every span and arrow arrives, and each arrow joins the spans that their arguments say it should."""
    events = events_in(path)
    with browser.new_page(offline=True) as page:
        perfetto = TraceProcessor(page, path)
        assert perfetto.rows("select name from stats where severity != 'info' and value > 0") == []
        times = perfetto.rows("select category, count(*) as spans, sum(dur) as ns from slice group by 1")
        slices = {row[0]: row[1:] for row in perfetto.rows(SLICES)}
        flows = perfetto.rows("select slice_out, slice_in from flow")

    spans = [event for event in events if event["ph"] == "X"]
    assert {row[0]: row[1] for row in times} == Counter(span["cat"] for span in spans)
    assert sum(row[2] for row in times) == 1000 * sum(span["dur"] for span in spans)
    right = Counter()
    for tail, head in flows:
        (category, correlation, feeds), (work, its_correlation, _) = slices[tail], slices[head]
        assert its_correlation is not None
        right["ac2g"] += category == "cuda_runtime" != work and correlation == its_correlation
        right["offsim.feeds"] += (category, work, feeds) == ("gpu_memcpy", "kernel", its_correlation)
    assert right["ac2g"] > 0
    assert right == Counter(event["cat"] for event in events if event["ph"] == "s")


def test_perfetto_loads_a_pipeline_whose_calls_all_come_at_one_instant(browser, tmp_path):
    result("simulate", *PIPELINE, "--gpu", "ideal", "--trace", tmp_path / "trace.json.gz")
    check_in_perfetto(browser, tmp_path / "trace.json.gz")


def test_perfetto_joins_the_arrows_of_kernels_that_take_no_time(browser, tmp_path):
    (tmp_path / "layers.csv").write_text("name,bytes,compute_ms\na,0,0\nb,0,1\nc,1MB,0\nd,1MB,0\ne,1MB,2\n")
    trace = tmp_path / "trace.json"
    result("simulate", tmp_path / "layers.csv", "-s", "prefetch", "--gpu", "ideal", "--trace", trace)
    check_in_perfetto(browser, trace)


def test_perfetto_loads_the_export_of_a_real_trace(browser, tmp_path):
    check_in_perfetto(browser, exported(real_trace("hta_alexnet.json.gz"), tmp_path / "trace.json"))


@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_holistic_trace_analysis_joins_each_kernel_of_a_pipeline_to_its_call(tmp_path):
    from hta.trace_analysis import TraceAnalysis

    got = result("simulate", *PIPELINE, "--gpu", "rtx-4090", "--trace", tmp_path / "rank0.json")
    loaded = TraceAnalysis(trace_dir=str(tmp_path))
    rows = loaded.t.get_trace(0)
    work = rows[rows["stream"] > 0]
    assert len(rows) > 2**15 > len(work)  # more events than 16 bits hold, and fewer calls
    calls = rows.loc[work["index_correlation"]]
    assert list(calls["correlation"]) == list(work["correlation"])
    assert (calls["stream"] == -1).all()
    # It rounds each kernel inwards to whole microseconds.
    compute_us = loaded.get_temporal_breakdown(visualize=False).iloc[0]["compute_time(us)"]
    assert compute_us == pytest.approx(got["time_split"]["compute_s"] * 1e6, abs=2 * len(work))


def test_nsys_ai_finds_the_gpu_and_the_kernels_of_a_pipeline(tmp_path):
    from nsys_ai.profile import Profile

    got = result("simulate", *PIPELINE, "--gpu", "h100", "--trace", tmp_path / "trace.sqlite")
    # Given a path, it would have DuckDB download an extension before it fell back to sqlite3.
    with closing(sqlite3.connect(tmp_path / "trace.sqlite")) as database:
        loaded = Profile._from_conn(database)
        gpu = loaded.meta.gpu_info[0]
        assert (gpu.name, gpu.memory_bytes) == ("simulated h100", 85017493504)  # as in tests/data/h100
        kernel_ns = sum(kernel["end"] - kernel["start"] for kernel in loaded.kernels(0))
    assert kernel_ns / 1e9 == pytest.approx(got["time_split"]["compute_s"], abs=1e-9)
