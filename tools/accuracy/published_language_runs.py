"""The figures of published_language.toml, and what offsim predicts for each."""

import functools
import json
import tempfile
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from published_fit import Costs
from published_gguf import FILES, write_sparse
from published_runs import PROBE_FACTOR, ROOT, Json, run_offsim

STUDIES = ROOT / "tools/accuracy/published_language.toml"
MIB = 1 << 20
BENCH_STEPS = 128  # llama-bench's
STEPS_FOR_SHARES = 256
RATES = {"decode": "tokens_per_s", "prefill": "prompt_tokens_per_s"}
# Nothing here is a fitted rate or cost, so a row cannot be fitted by itself.
OPTIONS = ("gpu", "host", "link", "ram", "ram_rate", "cpu_cores", "kv_type")


@dataclass(frozen=True)
class Constant:
    title: str
    figure: str  # its key in a machine file
    unit: float  # of the value shown
    prior: float  # where the fit starts, in that unit; no fitted row is behind it
    machine: tuple[str, ...] = ()  # on which it is read

    def cost(self, value: float) -> float:
        """What a time is linear in. This is its own inverse."""
        return value if self.figure.endswith("latency_s") or self.figure == "native_call_s" else 1 / value


# fmt: off
CONSTANTS = {
    "launch": Constant("A kernel's latency on an RTX 4090, µs", "ggml_latency_s", 1e-6, 2),
    "gpu_read": Constant("Share of the GPU's memory rate", "ggml_memory_share", 1, 1),
    "gpu_product": Constant("Quantised over 16-bit products on an RTX 4090", "ggml_matmul_share", 1, 2),
    "call": Constant("A copy's call or a wait, µs", "native_call_s", 1e-6, 5),
    "ram": Constant("Share of the RAM's nominal rate, two channels", "ram_bytes_per_s", 96e9, 0.75,
                    ("--ram-rate", "ddr5-6000x2")),
    "wide_ram": Constant("The same, four channels", "ram_bytes_per_s", 192e9, 0.65,
                         ("--ram-rate", "ddr5-6000x4")),
    "core_read": Constant("A core's Q4_K weights, GB/s", "core_read_bytes_per_s", 1e9, 11),
    "core_product": Constant("A desktop core's products, GFLOP/s", "core_flops_per_s", 1e9, 100),
    "barrier": Constant("A CPU kernel's latency, µs", "cpu_kernel_latency_s", 1e-6, 5),
}
# fmt: on
PRIOR: Costs = {name: each.cost(each.prior) for name, each in CONSTANTS.items()}


@dataclass(frozen=True)
class Case:
    facts: Json  # the row's, over its study's
    kind: str  # decode, prefill, peak_mib or fits
    measured: float
    prompt: int

    @property
    def key(self) -> str:
        figure = f"prefill {self.prompt}" if self.kind == "prefill" else self.kind
        return f"{self.facts['id']}: {self.facts['name']}: {figure}"

    @property
    def computer(self) -> str:
        """Studies on one computer are left out together."""
        return str(self.facts.get("computer", self.facts["id"]))

    @property
    def options(self) -> dict[str, str]:
        return dict(each.split("=") for each in self.facts.get("options", "").split(",") if each)

    @property
    def is_offloaded(self) -> bool:
        layers = int(self.options.get("n_gpu_layers", 99))
        return "policy" in self.facts or "n_cpu_moe" in self.options or layers < 99

    @property
    def channels(self) -> int:
        return int(self.facts.get("ram_rate", "x2").split("x")[-1])


@functools.cache
def published() -> Json:
    return tomllib.loads(STUDIES.read_text())


def all_cases() -> list[Case]:
    cases = []
    for study in published()["study"]:
        for facts in (study | row for row in study["row"]):
            for kind in (kind for kind in ("decode", "peak_mib", "fits") if kind in facts):
                cases.append(Case(facts, kind, facts[kind], facts.get("depth", 1)))
            cases += [Case(facts, "prefill", rate, int(at)) for at, rate in facts.get("prefill", {}).items()]
    return cases


@functools.cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@functools.cache
def file_of(model: str) -> Path:
    path = Path(scratch().name, f"{model}.gguf")
    write_sparse(path, *FILES[model])
    return path


def simulate(case: Case, machine: Json | None = None) -> Json:
    """On the row's preset, or on this machine file."""
    facts = case.facts
    steps = facts.get("steps", BENCH_STEPS) if case.kind == "decode" else 1
    policy, options = facts.get("policy", "llama-cpp"), case.options
    if policy == "llama-cpp":
        options = {"n_gpu_layers": "99", "ctx_size": str(case.prompt + steps)} | options
    schedule = f"{policy}:" + ",".join(f"{name}={value}" for name, value in options.items())
    arguments = ["simulate", str(file_of(facts["model"])), "--schedule", schedule]
    arguments += ["--tokens", str(case.prompt), "--steps", str(steps)]
    if machine:
        path = Path(scratch().name, "machine.json")
        path.write_text(
            json.dumps({"format": "offsim-machine", "version": 1, "base": facts["gpu"]} | machine)
        )
        arguments += ["--machine", str(path)]
    for option in ("ram", "kv_type") if machine else OPTIONS:
        arguments += [f"--{option.replace('_', '-')}", str(facts[option])] if option in facts else []
    return run_offsim(arguments, case.key)


def predicted_figure(case: Case, result: Json) -> float:
    if case.kind == "peak_mib":
        return round(int(result["peak_device_bytes"]) / MIB)
    return bool(result["fits"]) if case.kind == "fits" else float(f"{result[RATES[case.kind]]:.4g}")


def constants_behind(case: Case) -> list[str]:
    """Those that may take more than a percent or two of its time."""
    decodes, policy = case.kind == "decode", case.facts.get("policy")
    names = ["gpu_read", "launch" if decodes else "gpu_product"]
    if not case.is_offloaded:
        return names
    if not decodes:
        return [*names, "core_product"] if "no_op_offload" in case.options or policy else names
    if "moe_cache_mib" in case.options or policy in ("expert-cache", "vllm"):
        return [*names, "call"]
    return [
        *names,
        "call",
        "wide_ram" if case.channels > 2 else "ram",
        "core_read",
        "core_product",
        "barrier",
    ]


def shares_of(case: Case, result: Json) -> Costs:
    """How much of the figure's time follows each constant. A short run shows that as well as a long one."""
    if case.kind == "decode" and case.facts.get("steps", 0) > STEPS_FOR_SHARES:
        case = replace(case, facts=case.facts | {"steps": STEPS_FOR_SHARES})
        result = simulate(case)
    machine = result["machine"]["figures"] | {"cpu_cores": result["machine"]["cpu_cores"]}
    shares = {}
    for name in constants_behind(case):
        constant = CONSTANTS[name]
        slower = constant.cost(constant.cost(machine[constant.figure]) * PROBE_FACTOR)
        ratio = (
            result[RATES[case.kind]] / simulate(case, machine | {constant.figure: slower})[RATES[case.kind]]
        )
        shares[name] = round((ratio - 1) / (PROBE_FACTOR - 1), 3)
    return {name: share for name, share in shares.items() if share}


@functools.cache
def shipped_costs() -> Costs:
    costs = {}
    for name, constant in CONSTANTS.items():
        arguments = [
            "simulate",
            "two-block",
            "--schedule",
            "resident",
            "--gpu",
            "rtx-4090",
            *constant.machine,
        ]
        costs[name] = constant.cost(
            run_offsim(arguments, name)["machine"]["figures"][constant.figure] / constant.unit
        )
    return costs
