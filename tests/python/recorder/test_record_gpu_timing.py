"""The CUDA timing logic, on fabricated GPU events. Nothing here runs on a GPU."""

import accelerate
import pytest
import torch
from torch import nn
from torch.autograd import DeviceType

import offsim
from offsim.recorder import gpu_timing, running_pass
from offsim.recorder.gpu_timing import SPAN_PREFIX, GpuTimer, GpuWork, steady_timing, work_by_span
from record_helpers import kernels, recorded


class Event:
    """Has the methods of Kineto's events, and only those that the real class has."""

    def __init__(self, name, start, end, correlation=0, linked=0, thread=1, gpu=False, annotation=False):
        self._values = {
            "name": name,
            "start_ns": start,
            "end_ns": end,
            "duration_ns": end - start,
            "correlation_id": correlation,
            "linked_correlation_id": linked,
            "start_thread_id": thread,
            "device_type": DeviceType.CUDA if gpu else DeviceType.CPU,
            "is_user_annotation": annotation,
        }

    def __getattr__(self, method):
        assert hasattr(torch._C._autograd._KinetoEvent, method)
        return lambda: self._values[method]


def test_gpu_work_goes_to_the_span_that_launched_it_whenever_it_ran():
    events = [
        Event("sgemm", 900, 930, correlation=3, linked=2, gpu=True),
        Event(f"{SPAN_PREFIX}2", 200, 300, correlation=4, annotation=True),
        Event(f"{SPAN_PREFIX}1", 0, 100, correlation=1, annotation=True),
        Event("aten::addmm", 10, 90, correlation=2),
        Event("aten::copy_", 20, 30, correlation=3),
        Event("Memcpy DtoD", 250, 255, linked=3, gpu=True),
        Event("aten::relu", 210, 290, correlation=5),
        Event("at::native::relu", 930, 937, linked=5, gpu=True),
    ]
    assert work_by_span(events) == {1: GpuWork(35, 2), 2: GpuWork(7, 1)}


def test_annotations_api_calls_and_other_threads_add_nothing():
    events = [
        Event(f"{SPAN_PREFIX}1", 0, 100, correlation=1, annotation=True),
        Event("aten::mm", 10, 90, correlation=2),
        Event("sgemm", 500, 530, linked=2, gpu=True),
        Event(f"{SPAN_PREFIX}1", 500, 530, linked=1, gpu=True, annotation=True),
        Event("cudaLaunchKernel", 20, 25, correlation=77, linked=2),
        Event("cudaDeviceSynchronize", 700, 800, correlation=2),  # repeats the id of aten::mm
        Event("aten::add", 50, 60, correlation=3, thread=2),
        Event("add", 530, 540, linked=3, gpu=True),
        Event("aten::mul", 150, 160, correlation=4),  # after the span
        Event("mul", 540, 550, linked=4, gpu=True),
        Event("unlinked", 550, 560, gpu=True),
    ]
    assert work_by_span(events) == {1: GpuWork(30, 1)}


@pytest.mark.parametrize(
    ("calls_by_pass", "expected"),
    [
        ([[(900, 40), (50, 2)], [(10, 2), (20, 2)]], {"time_ns": 15, "launches": 2}),
        ([[(900, 40), (50, 2), (30, 2)]], {"time_ns": 40, "launches": 2}),
        ([[(900, 3)], [(0, 0)]], {"time_ns": 900, "launches": 3}),
        ([[(0, 0)]], {}),
    ],
)
def test_warm_up_is_left_out_where_later_calls_exist(calls_by_pass, expected):
    assert steady_timing([[GpuWork(*call) for call in calls] for calls in calls_by_pass]) == expected


@pytest.fixture
def timed_without_a_gpu(monkeypatch):
    """Runs the real profiler around passes on any device."""
    start = running_pass.RunningPass.__init__

    def start_with_timer(self, *arguments):
        start(self, *arguments)
        self.timer = GpuTimer()

    monkeypatch.setattr(running_pass.RunningPass, "__init__", start_with_timer)


@pytest.fixture
def fabricated_gpu(timed_without_a_gpu, monkeypatch):
    """Adds a GPU event for some operators of the real profile."""
    durations = {"aten::addmm": 700, "aten::relu": 20, "aten::_to_copy": 3000}

    def with_gpu_events(events):
        launched = [
            Event("work", 0, durations[event.name()], linked=event.correlation_id(), gpu=True)
            for event in events
            if event.name() in durations
        ]
        return work_by_span([*events, *launched])

    monkeypatch.setattr(gpu_timing, "work_by_span", with_gpu_events)


@pytest.mark.usefixtures("fabricated_gpu")
def test_times_reach_the_kernels_and_the_offloaders_copies_are_summed_apart():
    model = nn.Sequential(nn.Linear(8, 4), nn.ReLU())
    accelerate.cpu_offload(model, torch.device("meta"))
    with offsim.record(model) as recording:
        for _ in range(2):
            model(torch.ones(2, 8, device="meta"))
    workload = recording.to_dict()
    timings = [(each["op"], each["time_ns"], each["launches"]) for each in kernels(workload["components"][0])]
    assert timings == [("addmm", 700, 1), ("relu", 20, 1)]
    assert workload["pass_times"] == [{"component": 0, "kernel_ns": 720}] * 2
    assert workload["transfers"] == [
        {"component": 0, "module": 1, "direction": "h2d", "pinned": False, "copies": 4,
         "bytes": 2 * (32 + 4) * 4, "time_ns": 4 * 3000}
    ]  # fmt: skip


@pytest.mark.usefixtures("timed_without_a_gpu")
def test_a_profile_without_gpu_work_is_an_error():
    with pytest.raises(offsim.RecordingError, match="saw no GPU work"):
        recorded(nn.Linear(2, 2), torch.ones(2))


@pytest.mark.usefixtures("timed_without_a_gpu")
def test_another_active_profiler_is_an_error():
    with torch.profiler.profile(), pytest.raises(offsim.RecordingError, match=r"another torch\.profiler"):
        recorded(nn.Linear(2, 2), torch.ones(2))
