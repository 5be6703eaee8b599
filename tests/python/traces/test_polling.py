"""A host that waits for the GPU in its own code is waiting, in `show` and in `as-recorded`."""

import random

import pytest

from command_line import result
from hand_traces import COMPUTE, COPY, MB, Trace


def total_ms(path, *options):
    return 1000 * result("simulate", path, "-s", "as-recorded", *options)["total_s"]


def poll(trace, query, period=0.05, stream=COMPUTE):
    while trace.now < trace.free_at[stream]:
        if query:
            trace.call(query, trace.now + 0.001)
        trace.work(period)
    if query:
        trace.call(query, trace.now + 0.001)


@pytest.mark.parametrize(
    ("query", "period"),
    [
        (None, 0.015),
        ("cudaEventQuery", 0.05),
        ("cudaStreamQuery", 0.05),
        ("cuEventQuery", 0.05),
        ("cuStreamQuery", 0.3),
        ("hipEventQuery", 0.3),
    ],
)
def test_a_host_that_polls_follows_the_kernels(tmp_path, query, period):
    trace = Trace()
    for _ in range(6):
        trace.kernel(20)
        poll(trace, query, period)
    path = trace.save(tmp_path)
    shown = result("show", path)
    assert shown["critical_path"]["kernels_s"] == pytest.approx(0.12)
    assert shown["critical_path"]["host_s"] <= 5 * period / 1000
    (waits,) = shown["host_syncs"]
    count = 6 if query else 5  # no call ends the last pause
    assert (waits["call"], waits["count"]) == (query or "(no call)", count)
    assert waits["time_s"] == pytest.approx(count * 0.02, rel=0.01)
    for scale in 1, 0.5, 2:
        assert total_ms(path, "--compute-scale", scale) == pytest.approx(120 * scale, abs=6 * period)


@pytest.mark.parametrize("query", [None, "cudaStreamQuery"])
def test_polling_for_an_upload_follows_the_link_and_keeps_the_work_after_it(tmp_path, query):
    trace = Trace()
    for _ in range(4):
        trace.upload(100 * MB, 10, COPY)
        poll(trace, query, 0.015, COPY)
        trace.kernel(1)
        trace.work(3)
    path = trace.save(tmp_path)
    assert total_ms(path, "--link", "20GB/s") == pytest.approx(4 * 5 + 3 * 3 + 1, abs=0.1)


def test_a_host_that_polls_one_kernel_behind_is_waiting_too(tmp_path):
    trace = Trace()
    trace.kernel(10)
    for index in range(1, 8):
        trace.kernel(10)
        trace.now = 10 * index + 0.01
    assert total_ms(trace.save(tmp_path), "--compute-scale", 0.5) == pytest.approx(40, abs=0.1)


def test_host_work_that_now_and_then_ends_with_a_kernel_is_no_wait(tmp_path):
    trace, chance = Trace(), random.Random(0)
    for index in range(300):
        trace.kernel(1.995 if index % 100 == 0 else chance.uniform(0, 2))
        trace.work(2)
        for _ in range(5):  # an allocator recycles memory
            trace.call("cudaEventQuery", trace.now + 0.001)
    path = trace.save(tmp_path)
    assert result("show", path)["host_syncs"] == []
    assert total_ms(path, "--compute-scale", 0.5) == pytest.approx(299 * 2.005, abs=1)
