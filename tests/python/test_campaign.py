"""The GPU campaign's list of commands, and the tables that its results go into."""

import json
import os
import subprocess
import sys

import pytest

from campaign import summary
from command_line import ROOT, run

CAMPAIGN = ROOT / "tools/campaign"
GIB = 1 << 30

# Stands in for `timeout --kill-after N SECONDS COMMAND...`. The verifying of Flux fails.
TIMEOUT = """#!/bin/sh
shift 2; echo "$@" >> "$COMMANDS"
case "$*" in *calibrate*) echo {} > machine.json;; *"verify flux-dev/transformer --memory 12GiB"*) exit 3;;
*) echo {};; esac
"""


def commands_of(part, folder):
    """The status, and the time limit and the words of each command."""
    (folder / "timeout").write_text(TIMEOUT)
    (folder / "timeout").chmod(0o755)
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", "COMMANDS": folder / "commands"}
    done = subprocess.run([CAMPAIGN / "run.sh", folder / "out", part], env=variables, check=False)
    lines = map(str.split, (folder / "commands").read_text().splitlines())
    return done.returncode, [(int(limit), words) for limit, *words in lines]


@pytest.mark.parametrize("part", ["apply", "language", "replay", "reader", "hooks"])
def test_a_part_is_commands_that_the_program_knows_and_ends_within_ten_minutes(part, tmp_path):
    _, commands = commands_of(part, tmp_path)
    assert commands[0][1] == ["offsim", "calibrate", "-o", "machine.json"]
    assert sum(limit + 5 for limit, _ in commands) <= 600
    assert len(list((tmp_path / "out").iterdir())) <= 8
    for _, (program, command, workload, *options) in commands[1:]:
        assert (program, options[-3], options[-1]) == ("offsim", "--machine", "--json")
        assert (tmp_path / "out" / options[-2]).exists()
        known = run(command, "--help").stdout.replace(",", " ").split()
        assert {word for word in options if word.startswith("-")} <= set(known)
        schedule = options[options.index("-s") + 1] if "-s" in options else "resident"
        if schedule.endswith(".json"):
            schedule = tmp_path / "out" / schedule
        assert run("check", workload, "--steps", 2, "-s", schedule).returncode == 0


def test_a_command_that_fails_leaves_no_file_and_does_not_stop_the_rest(tmp_path):
    assert commands_of("apply", tmp_path)[0] == 1
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["machine.json", "verify-sdxl.json"]


def test_the_recorders_overhead_runs_in_miniature_and_does_not_pass_for_a_gpu_result(tmp_path):
    script = [sys.executable, CAMPAIGN / "recorder_overhead.py", "--miniature"]
    subprocess.run([*script, "--out", tmp_path / "recorder_overhead.json"], check=True)
    assert len(json.loads((tmp_path / "recorder_overhead.json").read_text())["settings"]) == 4
    assert summary.summarize(tmp_path) == ""


def test_results_from_gpus_go_into_the_page_and_those_from_cpus_do_not(tmp_path, capsys):
    def row(schedule, measured_s):
        peaks = {"predicted_peak_bytes": 11 * GIB, "measured_peak_bytes": measured_s and 10 * GIB}
        return {
            "schedule": schedule,
            "predicted_s": 0.9,
            "measured_s": measured_s,
            "outputs_match": True,
            **peaks,
        }

    verified = {
        "command": "verify",
        "workload": "flux",
        "memory_bytes": 12 * GIB,
        "config_changes": {"layers": 3},
    }
    verified |= {"rows": [row("plan", 1), row("leaf", None)]}
    replayed = {"command": "replay", "safe": True, **row("prefetch", 0.75)}
    files = {
        "card": verified | {"is_gpu_result": True, "device": "a made-up | GPU"},
        "trial": verified | {"is_gpu_result": False, "device": "cpu"},
        "cuda": replayed | {"backend": "cuda", "device": "another"},
        "host": replayed | {"backend": "host", "device": "the host"},
    }
    for name, result in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(result))
    lines = summary.with_verified(summary.PAGE.read_text(), tmp_path).splitlines()
    start = r"| `a made-up \| GPU` | `flux, layers=3` | 12.0 |"
    assert f"{start} `plan` | 0.900 | 1.000 | -10.0% | 11.00 | 10.00 | same |" in lines
    assert f"{start} `leaf` | 0.900 | out of memory |  | 11.00 |  |  |" in lines
    assert lines.count("| `prefetch` | 0.900 | 0.750 | +20.0% | same |") == 1
    assert not any("`cpu`" in line or "`the host`" in line for line in lines)
    assert "trial.json is no GPU result" in capsys.readouterr().err


def test_the_page_has_the_results_that_were_added():
    page = summary.PAGE.read_text()
    assert summary.SECTION.search(page)
    assert summary.with_verified(page, summary.VERIFIED) == page
