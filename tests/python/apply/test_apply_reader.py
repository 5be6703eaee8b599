"""offsim.apply with a reader thread: on the CPU, and behind a fake GPU that judges races by order alone."""

import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch
from torch import nn

import offsim
from apply_helpers import Subject, uploads
from offsim.runtime.reader import Reader

pytestmark = pytest.mark.filterwarnings("error::offsim.PlanWarning")

LAYER_BYTES = (16 * 16 + 16) * 4
X = torch.linspace(-1, 1, 16)
# The ring holds no whole number of layers, so some go round its end.
STAGED = {"pageable": ["0", "3"], "disk": ["1", "4", "5"], "read_ahead": 5 * LAYER_BYTES // 2}


class Layers(nn.Sequential):
    def forward(self, x, order=range(6), between=lambda index: None):
        for index in order:
            between(index)
            x = self[index](x)
        return x


@pytest.fixture
def subject(tmp_path):
    torch.manual_seed(0)
    return Subject(tmp_path, Layers(*(nn.Linear(16, 16) for _ in range(6))), [lambda it: it(X)] * 4)


def before_each_read(monkeypatch, action):
    def copy(reader, read):
        if read.targets:
            action()
        real(reader, read)

    real = Reader._copy
    monkeypatch.setattr(Reader, "_copy", copy)


@pytest.fixture(params=["quick", "slow"])
def any_pace(request, monkeypatch):
    if request.param == "slow":
        before_each_read(monkeypatch, lambda: time.sleep(0.002))


def is_exact(subject, passes=1, **keywords):
    with torch.no_grad():
        return all(
            torch.equal(subject.model(X, **keywords), subject.reference(X, **keywords)) for _ in range(passes)
        )


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "offsim reader"]


@pytest.mark.usefixtures("any_pace")
@pytest.mark.parametrize(
    "decisions",
    [
        {},
        {"read_ahead": LAYER_BYTES, "depth": 0},
        {"read_ahead": "1MiB", "arena": False, "buffer": "8KiB"},
        {"stage_resident": ["1"], "groups": [["4", "5"]]},
        {"pooled": True},
        {"turns": [["0"], ["1", "2"], ["5"]]},
    ],
    ids=str,
)
def test_staged_weights_arrive_from_pinned_memory_with_no_race(decisions, subject):
    plan = STAGED | decisions
    simulated = offsim.simulate(subject.workload, subject.plan(**plan), gpu="rtx-4090")
    with subject.on_fake_gpu() as gpu, subject.apply(**plan) as applied:
        gpu.take_log()
        subject.check()
        assert sum(uploads(gpu.log)) == sum(it.h2d_bytes for it in simulated.passes)
        assert all(entry[4] for entry in gpu.log if entry[0] == "upload")
        assert not [entry for entry in gpu.log if entry[0] == "host_wait_stream"]
        subject.check()
        assert applied.on_demand_bytes == 0
    assert gpu.registered == {}
    with subject.apply("cpu", **plan):
        assert is_exact(subject, passes=9)
    assert readers() == []


@pytest.mark.usefixtures("any_pace")
@pytest.mark.parametrize("ring_bytes", [1, LAYER_BYTES])
def test_a_group_larger_than_the_ring_passes_it_by(ring_bytes, subject):
    plan = STAGED | {"groups": [["4", "5"]], "read_ahead": ring_bytes}
    with subject.on_fake_gpu() as gpu, subject.apply(**plan):
        subject.check()
        assert ("upload", 2 * LAYER_BYTES, 1, False, False) in gpu.log
        subject.check()


def test_the_fake_gpu_notices_a_read_that_does_not_wait_for_room(subject, monkeypatch):
    def copy(reader, read):
        read.after = None
        real(reader, read)

    real = Reader._copy
    monkeypatch.setattr(Reader, "_copy", copy)
    with subject.on_fake_gpu() as gpu, subject.apply(**STAGED):
        subject.check()
        assert set(gpu.hazards) == {"written before its upload ran"}
        gpu.hazards.clear()


def test_a_read_holds_up_only_the_layer_that_needs_it_and_its_upload_waits_for_no_hook(subject, monkeypatch):
    def between(index):
        if index == 5:  # the five before it have run, so the upload can only be the reader's doing
            gpu.take_log()
            may_read.set()
            deadline = time.monotonic() + 60
            while not uploads(gpu.log) and time.monotonic() < deadline:
                time.sleep(0.001)
            assert uploads(gpu.log)[0] == LAYER_BYTES

    may_read = threading.Event()
    before_each_read(monkeypatch, lambda: may_read.wait(60))
    with subject.on_fake_gpu() as gpu, subject.apply(disk="5", read_ahead=LAYER_BYTES, buffer="16KiB"):
        torch.testing.assert_close(subject.model(X, between=between), subject.reference(X))


@pytest.mark.usefixtures("any_pace")
def test_a_write_takes_effect_though_the_old_values_are_in_the_ring(subject):
    with subject.apply("cpu", **STAGED) as applied, torch.no_grad():
        for index in range(6):
            assert is_exact(subject)
            for model in subject.model, subject.reference:
                model[index].weight.mul_(1.5)
        assert is_exact(subject)
        assert applied.on_demand_bytes == 0


@pytest.mark.usefixtures("any_pace")
@pytest.mark.parametrize("order", [[0, 5], [5, 4, 3], [0, 1, 1, 2, 4], []], ids=str)
def test_the_plan_goes_on_after_a_departure(order, subject):
    with subject.on_fake_gpu(), subject.apply(**STAGED) as applied:
        subject.check(subject.calls[0])
        with warnings.catch_warnings(action="ignore"):
            subject.check(lambda it: it(X, order))
        before = applied.on_demand_bytes
        subject.check()
        assert applied.on_demand_bytes == before


@pytest.mark.usefixtures("any_pace")
def test_the_plan_goes_on_after_an_exception_in_the_model(subject):
    with subject.on_fake_gpu(), subject.apply(**STAGED):
        for failing in range(6):
            with pytest.raises(ZeroDivisionError):
                subject.model(X, between=lambda index, failing=failing: 1 / (index - failing))
            subject.check(subject.calls[0])


def test_a_read_that_fails_raises_in_the_caller_and_the_next_call_is_right(subject, monkeypatch):
    def fail_once():
        if failures:
            raise failures.pop()

    failures = [OSError("the disk has gone")]
    before_each_read(monkeypatch, fail_once)
    with subject.apply("cpu", **STAGED):
        with pytest.raises(OSError, match="the disk has gone"):
            is_exact(subject)
        assert is_exact(subject, passes=2)


def test_ctrl_c_ends_the_wait_for_a_read(subject, monkeypatch):
    def interrupt_once():
        if not may_read.is_set():
            assert caller_waits.wait(60)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            may_read.wait(60)

    def wait_for(reader, read):
        if read > reader._ended and is_called:
            caller_waits.set()
        real(reader, read)

    may_read, caller_waits, real, is_called = threading.Event(), threading.Event(), Reader._wait_for, False
    monkeypatch.setattr(Reader, "_wait_for", wait_for)
    before_each_read(monkeypatch, interrupt_once)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with subject.apply("cpu", **STAGED):
        is_called = True
        with pytest.raises(KeyboardInterrupt):
            is_exact(subject)
        signal.signal(signal.SIGINT, handler)
        may_read.set()
        assert is_exact(subject, passes=2)


def test_a_model_that_is_dropped_takes_its_reader_along(subject):
    subject.apply("cpu", **STAGED)
    assert is_exact(subject)
    (thread,) = readers()
    del subject.model
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_told_that_it_has_no_reader(subject):
    def call():
        with pytest.raises(offsim.UnavailableError, match="fork"):
            subject.model(X)

    with subject.apply("cpu", **STAGED):
        child = multiprocessing.get_context("fork").Process(target=call, daemon=True)
        child.start()
        child.join(60)
    assert child.exitcode == 0


def test_python_exits_cleanly_with_reads_queued_and_serves_a_thread_that_outlives_the_main_one(subject):
    script = """if True:
        import sys, threading, torch, offsim
        class Layers(torch.nn.Sequential): ...
        model, x = Layers(*(torch.nn.Linear(16, 16) for _ in range(6))), torch.ones(16)
        expected = model(x)
        offsim.apply(model, sys.argv[1], workload=sys.argv[2], device="cpu")
        def call():
            threading.main_thread().join()
            print(torch.equal(model(x), expected))
        threading.Thread(target=call).start()
    """
    command = [sys.executable, "-c", script, subject.plan(**STAGED), subject.workload]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")
