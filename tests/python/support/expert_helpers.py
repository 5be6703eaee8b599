"""Small mixtures, routing files and the real traces."""

import gzip
import re

import pytest

from command_line import ROOT

MB = 10**6
REAL_ROUTING = ROOT.parent / "shared/routing"
IDEAL = {"gpu": "ideal", "link": "1GB/s"}  # 10 MB take 10 ms


def real_routing(name):
    if not (REAL_ROUTING / name).exists():
        pytest.skip("the real routing is not in ../shared/routing")
    return REAL_ROUTING / name


def expert_sizes(trace):
    """Of each layer, from the remarks at the head of a CSV trace."""
    return [
        int(size)
        for size in re.findall(
            r"# layer=\d+ expert_bytes=(\d+)", gzip.decompress(trace.read_bytes()).decode()
        )
    ]


def mixture_table(path, sizes=(10 * MB,), experts=4):
    """For each size a layer: attention of 5 MB and 1 ms, then experts of that size and 2 ms."""
    rows = ["name,bytes,compute_ms"]
    for layer, size in enumerate(sizes):
        rows.append(f"layers.{layer}.attention,{5 * MB},1")
        rows += [f"layers.{layer}.experts.{index},{size},2" for index in range(experts)]
    path.write_text("\n".join(rows) + "\n")
    return path


def routing_file(path, *steps, prompt=()):
    """Each token is written as "01 23": the first layer chooses 0 and 1, and the second 2 and 3."""
    rows = ["phase,step,layer,expert"]
    for step, token in enumerate([*prompt, *steps]):
        for layer, chosen in enumerate(token.split()):
            rows += [f"{int(step >= len(prompt))},{step},{layer},{expert}" for expert in chosen]
    path.write_text("\n".join(rows) + "\n")
    return path


def milliseconds(result):
    return [round(each["time_s"] * 1000, 6) for each in result["passes"]]


def megabytes(result, field="h2d_bytes"):
    return [each[field] / MB for each in result["passes"]]
