"""Asks quantprobe and llmfit, which must be installed, for the decoding rates of published_language.toml.

Each gets the card's and the RAM's nominal rates. Neither takes a number of layers, so a row's time lies
between those of its two nearest placements, in proportion; quantprobe's own splits are computed that way.
Rows with a cache of experts or another runtime than llama.cpp are not asked.
"""

import argparse
import contextlib
import importlib.metadata
import io
import json
import subprocess
from pathlib import Path

from quantprobe import plan

from published_gguf import FILES
from published_language import PEERS
from published_language_runs import Case, all_cases, file_of, scratch
from published_runs import ROOT

CARDS = {card["name"]: card for card in json.loads((ROOT / "workloads/gpus.json").read_text())["cards"]}
USUAL_RAM = "ddr5-5200x2"  # the presets', where a source names none
AMPLE_GB = 2000  # so that every placement is offered
LLMFIT_NAMES = {
    "llama-7b": "meta-llama/Llama-2-7b-hf",
    "llama-13b": "meta-llama/Llama-2-13b-hf",
    "llama-3-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "qwen3-8b": "Qwen/Qwen3-8B",
    "qwen3-14b": "Qwen/Qwen3-14B",
    "qwen3-30b-a3b": "Qwen/Qwen3-30B-A3B",
    "qwen3.6-35b-a3b": "Qwen/Qwen3.6-35B-A3B",
    "qwen3.8-27b": "Qwen/Qwen3.8-27B",
    "qwen3-coder-next": "Qwen/Qwen3-Coder-Next",
    "gpt-oss-20b": "openai/gpt-oss-20b",
    "gpt-oss-120b": "openai/gpt-oss-120b",
}
LLMFIT_TYPES = {"q4_0": "Q4_0", "iq3_xxs": "Q3_K_M"}  # the others are nearest to Q4_K_M


def ram_gb_per_s(case: Case) -> float:
    speed, channels = case.facts.get("ram_rate", USUAL_RAM).split("-")[1].split("x")
    return int(speed) * int(channels) * 8 / 1000


def between(case: Case, resident: float, experts_in_ram: float, on_cpu: float) -> float:
    layers = FILES[case.facts["model"]][0].layers
    if "n_cpu_moe" in case.options:
        share, offloaded = min(1, int(case.options["n_cpu_moe"]) / layers), experts_in_ram
    else:
        share, offloaded = max(0, 1 - int(case.options.get("n_gpu_layers", 99)) / (layers + 1)), on_cpu
    return 1 / ((1 - share) / resident + share / offloaded)


def by_quantprobe(case: Case) -> float | None:
    unset = ("model", "machine", "bits", "total", "active", "always_active", "kv_per_pos", "disk_bw")
    arguments = argparse.Namespace(
        **dict.fromkeys(unset), gguf=str(file_of(case.facts["model"])), no_anchors=True
    )
    arguments.vram, arguments.vram_bw = AMPLE_GB, CARDS[case.facts["gpu"]]["gb_per_s"]
    arguments.ram, arguments.ram_bw, arguments.ctx = AMPLE_GB, ram_gb_per_s(case), case.prompt
    with contextlib.redirect_stdout(io.StringIO()):
        rates = {row[0].split()[0]: row[1] for row in plan.build_rows(arguments)["rows"]}
    return between(case, rates["all"], rates.get("hybrid:", 0), rates["pure"])


def by_llmfit(case: Case) -> float | None:
    """It has no way to read a file, so None for a model that its list lacks."""
    model, weights = case.facts["model"].split()[:2]
    if model not in LLMFIT_NAMES:
        return None
    hardware = {"total_ram_gb": AMPLE_GB, "unified_memory": False, "ddr_bandwidth_gbps": ram_gb_per_s(case)}
    hardware["gpu_memory_bandwidth_gbps"] = CARDS[case.facts["gpu"]]["gb_per_s"]
    profile = Path(scratch().name, "study.json")
    profile.write_text(json.dumps({"schema_version": 1, "name": "study", "hardware": hardware}))
    command = ["llmfit", "--no-dashboard", "--profile", str(profile), "plan", LLMFIT_NAMES[model], "--json"]
    command += ["--context", str(max(case.prompt, 256)), "--quant", LLMFIT_TYPES.get(weights, "Q4_K_M")]
    answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    rates = {path["path"]: path["estimated_tps"] for path in answer["run_paths"]}
    # Its rate for the CPU alone does not follow the RAM's, so it gets whichever of its answers is nearer.
    answers = [between(case, rates["gpu"], rates["cpu_offload"], rates["cpu_only"])]
    answers += [rates["cpu_offload"]] if case.is_offloaded else []
    return min(answers, key=lambda rate: abs(rate - case.measured))


def main() -> None:
    cases = [
        case
        for case in all_cases()
        if case.kind == "decode" and "policy" not in case.facts and "moe_cache_mib" not in case.options
    ]
    answers = {
        f"`{name}` {importlib.metadata.version(name)}": {
            case.key: round(rate, 2) for case in cases if (rate := ask(case))
        }
        for name, ask in (("quantprobe", by_quantprobe), ("llmfit", by_llmfit))
    }
    PEERS.write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    main()
