"""Writes small PyTorch profiler traces whose times can be checked by hand. Times are milliseconds."""

import json
from collections import defaultdict
from contextlib import contextmanager

import pytest

from command_line import ROOT

MB = 10**6
COMPUTE, COPY = 7, 20
SHARED = ROOT.parent / "shared/traces"
needs_shared_traces = pytest.mark.skipif(not SHARED.is_dir(), reason=f"{SHARED} is absent")


class Trace:
    """A host whose calls take no time and a GPU without latency, so only `work` and durations pass time.

    `sync_records=False` leaves out which stream and event a wait is for, as PyTorch does by default.
    """

    def __init__(self, sync_records=True, gpu="NVIDIA A100-SXM4-40GB"):
        self.sync_records, self.gpu = sync_records, gpu
        self.events, self.now, self.thread = [], 0, 1
        self.free_at = defaultdict(int)

    def add(self, category, name, start, end, track, **args):
        on_host = category in ("cuda_runtime", "python_function")
        times = {"ts": round(1000 * start, 3), "dur": round(1000 * (end - start), 3)}
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": 99 if on_host else 0,
                "tid": track,
                "args": args,
            }
            | times
        )

    def call(self, name, until=0):
        start, self.now = self.now, max(self.now, until)
        correlation = len(self.events) + 1
        self.add("cuda_runtime", name, start, self.now, self.thread, correlation=correlation)
        return correlation

    def issue(self, call, category, name, duration, stream, blocks=False, **args):
        start = max(self.now, self.free_at[stream])
        end = self.free_at[stream] = start + duration
        correlation = self.call(call, end if blocks else 0) if call else 10**6 + len(self.events)
        self.add(category, name, start, end, stream, device=0, stream=stream, correlation=correlation, **args)

    def work(self, duration):
        self.now += duration

    def kernel(self, duration, stream=COMPUTE, name="gemm", call="cudaLaunchKernel"):
        self.issue(call, "kernel", name, duration, stream)

    def upload(self, size, duration, stream=COMPUTE, memory="Pinned"):
        name = f"Memcpy HtoD ({memory} -> Device)"
        self.issue("cudaMemcpyAsync", "gpu_memcpy", name, duration, stream, memory == "Pageable", bytes=size)

    def download(self, size, duration, stream=COMPUTE):
        name = "Memcpy DtoH (Device -> Pageable)"
        self.issue("cudaMemcpyAsync", "gpu_memcpy", name, duration, stream, True, bytes=size)

    def record(self, stream):
        names = {"wait_on_stream": stream, "wait_on_cuda_event_record_corr_id": self.call("cudaEventRecord")}
        return self.free_at[stream], names

    def wait(self, call, name, until, stream=-1, **args):
        start, correlation = self.now, self.call(call, until)
        if self.sync_records:
            self.add(
                "cuda_sync",
                name,
                start,
                self.now,
                stream,
                device=0,
                stream=stream,
                correlation=correlation,
                **args,
            )

    def stream_waits(self, stream, event):
        self.free_at[stream] = max(self.free_at[stream], event[0])
        self.wait("cudaStreamWaitEvent", "Stream Wait Event", 0, stream, **event[1])

    def sync_event(self, event):
        self.wait("cudaEventSynchronize", "Event Sync", event[0], **event[1])

    def sync_stream(self, stream=COMPUTE):
        self.wait("cudaStreamSynchronize", "Stream Sync", self.free_at[stream], stream)

    def sync_device(self):
        self.wait("cudaDeviceSynchronize", "Context Sync", max(self.free_at.values()))

    @contextmanager
    def module(self, name):
        """Takes 1 us of the host, since a range holds only the calls before its end."""
        start = self.now
        yield
        self.work(0.001)
        self.add("python_function", f"nn.Module: {name}", start, self.now, self.thread)

    def save(self, folder):
        path = folder / "trace.json"
        devices = [{"id": 0, "name": self.gpu, "totalGlobalMem": 40 * 10**9}]
        path.write_text(json.dumps({"deviceProperties": devices, "traceEvents": self.events}))
        return path


def serial_offload(layers=4, passes=1):
    """Each layer uploads 100 MB in 10 ms and computes for 4 ms, in one stream."""
    trace = Trace()
    for _ in range(passes):
        with trace.module("Model_0"):
            for index in range(layers):
                with trace.module(f"Block_{index}"):
                    trace.upload(100 * MB, 10)
                    trace.kernel(4)
    trace.sync_device()
    return trace


def prefetch(sync_records=True, sizes=(100, 100, 100, 100)):
    """Each layer computes for 20 ms, while a second stream uploads the next one at 10 GB/s."""
    trace = Trace(sync_records)
    events = []

    def upload_next():
        if len(events) < len(sizes):
            trace.upload(sizes[len(events)] * MB, sizes[len(events)] / 10, COPY)
            events.append(trace.record(COPY))

    upload_next()
    for index in range(len(sizes)):
        with trace.module(f"Block_{index}"):
            upload_next()
            trace.stream_waits(COMPUTE, events[index])
            trace.kernel(20)
    trace.sync_device()
    return trace
