"""Turns result files into the Markdown tables, for docs/appendix/accuracy.md.

With no FOLDER, it rewrites that page's tables of the results in tests/data/verified.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]
GIB = 1 << 30
ROOT = Path(__file__).resolve().parents[2]
VERIFIED, PAGE = ROOT / "tests/data/verified", ROOT / "docs/appendix/accuracy.md"
SECTION = re.compile(r"(?<=<!-- verified -->\n).*?(?=<!-- end of verified -->)", re.DOTALL)


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(line) + " |\n" for line in lines)


def code(text: str) -> str:
    """Others wrote it, so it may hold anything."""
    return "`" + " ".join(text.split()).replace("`", "'").replace("|", "\\|") + "`"


def spread(errors: list[float]) -> str:
    sizes = [abs(error) for error in errors]
    return f"median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}"


def compared(predicted: float, measured: float, errors: list[float]) -> list[str]:
    errors.append(predicted / measured - 1)
    return [f"{predicted:.3f}", f"{measured:.3f}", f"{errors[-1]:+.1%}"]


def replays(result: Json) -> str:
    errors: list[float] = []
    rows = [
        [
            code(row["schedule"]),
            *compared(row["predicted_s"], row["measured_s"], errors),
            ("same" if row["outputs_match"] else "differs") + (", unsafe" if row["hazards"] else ""),
        ]
        for row in result["rows"]
        if "measured_s" in row
    ]
    if not rows:
        return ""
    header = ["Schedule", "Predicted, s", "Measured, s", "Error", "Output"]
    return (
        f"Replayed on {result['device']}, {len(rows)} schedules: {spread(errors)}.\n\n{table(header, rows)}"
    )


def hooks(predictions: list[Json], result: Json) -> str:
    """Leaves out miniature runs and settings that were cut short: they did not run what was predicted."""
    time_errors: list[float] = []
    memory_errors: list[float] = []
    rows = []
    for prediction in predictions:
        part = result["parts"].get(f"full {prediction['schedule']}", {})
        if result["miniature"] or len(part.get("passes", ())) != prediction["steps"]:
            continue
        peak = max(each["peak_allocated_bytes"] for each in part["passes"])
        rows.append(
            [
                f"`{prediction['schedule']}`",
                str(prediction["steps"]),
                *compared(prediction["total_s"], part["total_ns"] / 1e9, time_errors),
                *compared(prediction["peak_allocated_bytes"] / GIB, peak / GIB, memory_errors),
            ]
        )
    if not rows:
        return ""
    header = [
        "Setting",
        "Passes",
        "Predicted, s",
        "Measured, s",
        "Error",
        "Predicted, GiB",
        "Measured, GiB",
        "Error",
    ]
    return (
        f"The real hooks on {result['machine']['gpu']}, {len(rows)} settings. "
        f"Time: {spread(time_errors)}. Peak allocated memory: {spread(memory_errors)}.\n\n"
    ) + table(header, rows)


def pipeline(prediction: Json, run: Json) -> str:
    if run["status"] != "ok":
        return ""
    best = prediction["recommended"]
    figures = {
        "Time, s": (best["total_s"], sum(stage["time_s"] for stage in run["stages"])),
        "Set-up, s": (best["setup_s"], run["setup_s"]),
        "Device peak, GiB": (
            best["peak_device_bytes"] / GIB,
            (run["context_bytes"] + run["peak_reserved_bytes"]) / GIB,
        ),
        "Allocated peak, GiB": (best["peak_allocated_bytes"] / GIB, run["peak_allocated_bytes"] / GIB),
        "Pinned, GiB": (best["pinned_bytes"] / GIB, run["after"]["pinned_bytes"] / GIB),
    }
    rows = [[name, *compared(*pair, [])] for name, pair in figures.items()]
    output = "equal" if all(stage["equals_resident"] for stage in run["stages"]) else "DIFFER from"
    heading = (
        f"The best stock setting over {prediction['steps']} steps, whose outputs {output} the resident ones:"
    )
    return f"{heading}\n\n`{best['schedule']}`\n\n" + table(["", "Predicted", "Measured", "Error"], rows)


def verified(results: list[Json]) -> str:
    """Those of `offsim verify`. A setting that ran out of memory has a row, and no error."""
    errors: dict[bool, list[float]] = {True: [], False: []}  # by whether it is the plan
    rows = []
    for result in results:
        shape = {**result.get("settings", {}), **result.get("config_changes", {})}
        model = ", ".join([result["workload"], *(f"{key}={value}" for key, value in shape.items())])
        for row in result["rows"]:
            cells = [code(result["device"]), code(model), f"{result['memory_bytes'] / GIB:.1f}"]
            cells.append(code(row["schedule"]))
            peak = f"{row['predicted_peak_bytes'] / GIB:.2f}"
            if row["measured_s"] is None:
                rows.append([*cells, f"{row['predicted_s']:.3f}", "out of memory", "", peak, "", ""])
                continue
            cells += compared(row["predicted_s"], row["measured_s"], errors[row["schedule"] == "plan"])
            output = "same" if row["outputs_match"] else "DIFFERS"
            rows.append([*cells, peak, f"{row['measured_peak_bytes'] / GIB:.2f}", output])
    if not rows:
        return ""
    header = ["GPU", "Model", "Limit, GiB", "Schedule", "Predicted, s", "Measured, s", "Error"]
    kinds = ("Plans", errors[True]), ("Stock settings", errors[False])
    heading = " ".join(f"{name}: {spread(each)}." for name, each in kinds if each)
    return f"{heading}\n\n" + table([*header, "Predicted, GiB", "Measured, GiB", "Output"], rows)


def overhead(result: Json) -> str:
    if result["miniature"]:
        return ""
    rows = [
        [name, f"{row['median_step_ns'] / 1e6:.1f}", f"{row['overhead']:+.1%}"]
        for name, row in result["settings"].items()
    ]
    return "`offsim record` on a Flux step:\n\n" + table(["Run", "Step, ms", "Overhead"], rows)


def read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        sys.exit(f"{path} is not JSON ({error}); give the file as offsim wrote it")


def from_gpus(files: dict[str, Any], command: str) -> list[Json]:
    found = []
    for name, result in files.items():
        if not isinstance(result, dict) or result.get("command") != command:
            continue
        if result.get("is_gpu_result") is True or result.get("backend") == "cuda":
            found.append(result)
        else:
            print(f"{name}.json is no GPU result, and is left out", file=sys.stderr)
    return found


def summarize(folder: Path) -> str:
    files = {path.stem: read(path) for path in sorted(folder.glob("*.json"))}
    sections = [verified(from_gpus(files, "verify"))]
    replayed = from_gpus(files, "replay")
    for device in dict.fromkeys(it["device"] for it in replayed):
        rows = [it | {"hazards": not it["safe"]} for it in replayed if it["device"] == device]
        sections.append(replays({"device": code(device), "rows": rows}))
    # The next three read the files in tests/data/h100, which scripts of commit 56855ff wrote.
    if "flux_replays" in files:
        sections.append(replays(files["flux_replays"]))
    if {"hooks_predictions", "real_offload"} <= files.keys():
        sections.append(hooks(files["hooks_predictions"], files["real_offload"]))
    if {"pipeline_prediction", "real_pipeline"} <= files.keys():
        sections.append(pipeline(files["pipeline_prediction"], files["real_pipeline"]["parts"]["pipeline"]))
    if "recorder_overhead" in files:
        sections.append(overhead(files["recorder_overhead"]))
    return "\n".join(filter(None, sections))


def with_verified(page: str, folder: Path) -> str:
    tables = summarize(folder) or "No result from a GPU has been added yet.\n"
    return SECTION.sub(lambda _: tables, page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER", help="print its tables instead")
    if (given := parser.parse_args().folder) is None:
        PAGE.write_text(with_verified(PAGE.read_text(), VERIFIED))
    elif given.is_dir():
        print(summarize(given))
    else:
        parser.error(f"{given} is no folder")
