"""The rows of published.toml and of the project's own GPU runs, and what offsim predicts for each."""

import functools
import json
import math
import os
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ROOT = Path(__file__).parents[2]
STUDIES = ROOT / "tools/accuracy/published.toml"
BINARY = os.environ.get("OFFSIM_BIN", str(ROOT / "build/bin/offsim"))

GIB = 1 << 30
# Nothing here is a rate or a cost, so a row cannot be fitted by itself. A `link` is a slot, as pcie3x8.
ROW_OPTIONS = ("schedule", "gpu", "link", "weights", "compile", "steps")
ROW_KEYS = {*ROW_OPTIONS, "name", "workload", "time_s", "peak_gib", "ram_gib", "fits"}
HOSTS = {"desktop": "rtx-4090", "server": "h100", "older server": "a100"}  # and a preset of each
PYTHON_COSTS = [
    f"{name}_s"
    for name in (
        *("launch", "copy_call", "event", "sync", "wake", "hook", "hook_tensor", "parameter"),
        *("quantized_call", "quantized_tensor", "device_malloc", "device_free"),
    )
]
REFERENCE_LAUNCH_S = 40e-6  # on the server of tests/data/h200
PROBE_FACTOR = 1.25  # by which a cost is raised, to find its share of a time


@dataclass(frozen=True)
class Row:
    study: Json
    facts: Json

    @property
    def key(self) -> str:
        return f"{self.study['id']}: {self.facts['name']}"

    @property
    def interval(self) -> tuple[float, float]:
        time = self.facts["time_s"]
        return (time[0], time[1]) if isinstance(time, list) else (time, time)

    @property
    def time_s(self) -> float:
        return sum(self.interval) / 2

    @property
    def is_offloaded(self) -> bool:
        return bool(self.facts["schedule"] != "resident")


def own_study(gpu: str) -> Json:
    parts = json.loads((ROOT / f"tests/data/{gpu}/real_offload.json").read_text())["parts"]
    rows = [
        {
            "name": part["schedule"],
            "schedule": part["schedule"],
            "steps": len(part["passes"]),
            "time_s": sum(each["pass_gpu_ns"] for each in part["passes"]) / 1e9,
        }
        for name, part in parts.items()
        if name.startswith("full")
    ]
    workload = ["flux-dev/transformer", "--gpu", gpu]
    return {"id": f"own-{gpu}", "own": True, "workload": workload, "span": "call", "row": rows}


@functools.cache
def published() -> Json:
    return tomllib.loads(STUDIES.read_text())


def all_rows() -> list[Row]:
    studies = [*published()["study"], own_study("h100"), own_study("h200")]
    return [Row(study, facts) for study in studies for facts in study["row"]]


def run_offsim(arguments: list[str], what: str) -> Json:
    command = [BINARY, *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)
    if done.returncode != 0:
        sys.exit(f"{what}: {done.stderr.strip()}")
    result: Json = json.loads(done.stdout)
    return result


def simulate(row: Row, figures: dict[str, float] | None = None) -> Json:
    """On the row's preset, with `figures` in place of its own."""
    if unknown := row.facts.keys() - ROW_KEYS:
        sys.exit(f"{STUDIES}: {row.key}: a row cannot have {', '.join(sorted(unknown))}")
    arguments = ["simulate", *row.facts.get("workload", ()), *row.study["workload"]]
    for key in ROW_OPTIONS:
        arguments += [f"--{key}", str(row.facts[key])] if key in row.facts else []
    arguments += ["--precompiled"] if "compile" in row.facts else []
    if figures is None:
        return run_offsim(arguments, row.key)
    if "--link" in arguments:  # it would change the pageable rates once more
        at = arguments.index("--link")
        del arguments[at : at + 2]
    at = arguments.index("--gpu")
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"format": "offsim-machine", "version": 1, "base": arguments[at + 1], **figures}, file)
        file.flush()
        arguments[at : at + 2] = ["--machine", file.name]
        return run_offsim(arguments, row.key)


def timed_span(row: Row, result: Json) -> float:
    spans = {stage["name"]: stage["time_s"] for stage in result["stages"]}
    spans |= {"call": result["first_call_s"], "later call": result["later_call_s"], "pass": result["step_s"]}
    return float(spans[row.study["span"]])


def staging_seconds_a_byte(figures: dict[str, float], direction: str) -> float:
    """The inverse of workloads/machines/pageable_copy.hpp."""
    pageable, link = (figures[f"{kind}_{direction}_bytes_per_s"] for kind in ("pageable", "pinned"))
    return math.sqrt(pageable**-2 - link**-2)


def costs_of(figures: dict[str, float]) -> dict[str, float]:
    """The fitted constants as costs: a multiple of one server's Python time, and seconds for a GB."""
    return {
        "python": figures["launch_s"] / REFERENCE_LAUNCH_S,
        "staging": 1e9 * staging_seconds_a_byte(figures, "upload"),
        "faults": 1e9 / figures["first_touch_bytes_per_s"],
        "copy": 1e9 / figures["host_copy_bytes_per_s"],
    }


def with_raised_cost(figures: dict[str, float], cost: str) -> dict[str, float]:
    if cost == "python":
        return {key: figures[key] * PROBE_FACTOR for key in PYTHON_COSTS}
    if cost == "staging":
        return {
            f"pageable_{direction}_bytes_per_s": 1
            / math.hypot(
                PROBE_FACTOR * staging_seconds_a_byte(figures, direction),
                1 / figures[f"pinned_{direction}_bytes_per_s"],
            )
            for direction in ("upload", "download")
        }
    names = ("first_touch", "host_free") if cost == "faults" else ("host_copy",)
    return {f"{name}_bytes_per_s": figures[f"{name}_bytes_per_s"] / PROBE_FACTOR for name in names}


@functools.cache
def shipped_costs(host: str) -> dict[str, float]:
    arguments = ["simulate", "two-block", "--schedule", "resident", "--gpu", HOSTS[host]]
    return costs_of(run_offsim(arguments, host)["machine"]["figures"])


def host_of(result: Json) -> str:
    python = costs_of(result["machine"]["figures"])["python"]
    return min(HOSTS, key=lambda host: abs(shipped_costs(host)["python"] - python))


def shares_of(row: Row, result: Json) -> dict[str, float]:
    """How much of the row's time follows each cost."""
    split = result["time_split"]
    matters = {
        "python": True,
        "staging": row.is_offloaded,
        "faults": split["copy_back_s"] > 0,
        "copy": split["pinning_s"] + split["disk_s"] > 0,
    }
    figures = result["machine"]["figures"]
    link_rates = {key: rate for key, rate in figures.items() if key.startswith(("pinned_", "pageable_"))}
    shares = {}
    for cost in filter(matters.__getitem__, matters):
        raised = timed_span(row, simulate(row, link_rates | with_raised_cost(figures, cost)))
        shares[cost] = round((raised / timed_span(row, result) - 1) / (PROBE_FACTOR - 1), 3)
    return shares


def summary_of(row: Row, result: Json) -> Json:
    time = timed_span(row, result)
    sizes = {
        "time_s": time,
        "low_s": result["range_s"][0] * time / result["total_s"],
        "high_s": result["range_s"][1] * time / result["total_s"],
        "peak_gib": result[row.study.get("peak", "peak_device_bytes")] / GIB,
        "ram_gib": result["peak_resident_bytes"] / GIB,
    }
    return {key: float(f"{size:.4g}") for key, size in sizes.items()} | {
        "fits": result["fits"],
        "pinned": result["pinned_bytes"] > result["peak_resident_bytes"] / 3,
        "host": host_of(result),
    }
