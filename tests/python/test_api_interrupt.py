"""Long calls: other threads run, progress shows, and Ctrl-C stops them."""

import importlib
import os
import select
import signal
import subprocess
import sys
import time

import pytest

import offsim
from command_line import BINARY

# Hours of work, unless it is stopped.
ENDLESS = ("flux-dev/transformer", "prefetch:group=1..57,depth=1..50,resident=0..56")
PATIENCE_S = 60


def test_a_long_call_shows_progress_and_stops_on_ctrl_c():
    code = f"""
import signal, threading, offsim
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    offsim.sweep(*{ENDLESS}, steps=1000, progress=True)
except KeyboardInterrupt:
    print([thread.name for thread in threading.enumerate() if "offsim" in thread.name])
    print(offsim.show("two-block").workload)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as python:
        try:
            shown = b""
            while b"sweep: " not in shown:  # Python draws the bar, so the call has released the GIL
                shown += (more := python.stderr.read1())
                assert more, shown
            python.send_signal(signal.SIGINT)
            assert python.communicate(timeout=PATIENCE_S)[0].split() == [b"[]", b"two-block"]
        finally:
            python.kill()


def test_the_program_shows_a_long_sweeps_progress_on_a_terminal():
    screen, terminal = os.openpty()
    command = [BINARY, "sweep", ENDLESS[0], "--schedule", ENDLESS[1], "--steps", "1000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal) as program:
        try:
            shown = b""
            while b"sweep: " not in shown:
                assert select.select([screen], [], [], PATIENCE_S)[0], shown
                shown += os.read(screen, 1000)
        finally:
            program.kill()
            os.close(screen)
            os.close(terminal)


def test_ctrl_c_stops_the_python_that_records_a_new_shape(tmp_path, monkeypatch):
    recorder = tmp_path / "python"
    recorder.write_text(f"#!/bin/sh\nkill -INT $PPID\nexec sleep {PATIENCE_S}\n")
    recorder.chmod(0o755)
    monkeypatch.setenv("OFFSIM_PYTHON", str(recorder))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            offsim.show("flux-dev", height=48)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - start < PATIENCE_S


def test_nothing_is_drawn_into_a_log(table, capfd, monkeypatch):
    monkeypatch.setattr("offsim.progress._QUIET_S", 0)
    importlib.import_module("ipykernel")  # which does not make this a notebook
    offsim.study(table, "resident")
    assert capfd.readouterr() == ("", "")
    offsim.study(table, "resident", progress=True)
    assert "1/1" in capfd.readouterr().err
