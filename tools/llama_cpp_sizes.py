"""Asks the real llama.cpp for the sizes that tests/python/language/test_gguf.py expects.

    ./run python tools/llama_cpp_sizes.py FOLDER_OF_ITS_PROGRAMS

The models are sparse files, whose weights nothing reads.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TESTS = Path(__file__).parents[1] / "tests"
MIXES = [
    "q8_0",
    "q6_k",
    "q5_k_m",
    "q4_k_m",
    "q4_k_s",
    "q4_0",
    "iq4_xs",
    "q3_k_m",
    "iq3_m",
    "q2_k",
    "mxfp4_moe",
]
CONTEXT, MICRO_BATCH = 8000, 256
ROOM_FOR_WEIGHTS = 1 << 38  # bytes


def output_of(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr


def cache_mib(programs: Path, file: Path, kind: str) -> float:
    options = [
        "-c",
        CONTEXT,
        "-ub",
        MICRO_BATCH,
        "-fa",
        "on",
        "-ctk",
        kind,
        "-ctv",
        kind,
        "--fit-print",
        "on",
        "-v",
    ]
    log = output_of(programs / "llama-fit-params", "-m", file, *options)
    return round(
        sum(map(float, re.findall(r"llama_(?:kv_cache|memory_recurrent): size = *([\d.]+) MiB", log))), 2
    )


def weight_mib(programs: Path, file: Path, mix: str) -> float:
    log = output_of(programs / "llama-quantize", "--dry-run", file, mix)
    return float(re.findall(r"quant size *= *([\d.]+) MiB", log)[0])


def main(programs: Path) -> None:
    sys.path.insert(0, str(TESTS / "python/support"))
    files, models = map(importlib.import_module, ["gguf_files", "gguf_architectures"])
    version = re.findall(r"version: (.*)", output_of(programs / "llama-fit-params", "--version"))[0]
    sizes: dict[str, Any] = {"build": version, "ctx_size": CONTEXT, "ubatch_size": MICRO_BATCH, "models": {}}
    with tempfile.TemporaryDirectory() as folder:
        for name, model in (models.SMALL | models.CATALOG).items():
            (file,) = files.write_gguf(Path(folder) / "model.gguf", **model)
            os.truncate(file, ROOM_FOR_WEIGHTS)
            sizes["models"][name] = {
                "cache_mib": {kind: cache_mib(programs, file, kind) for kind in ("f16", "q8_0")},
                "weight_mib": {mix: weight_mib(programs, file, mix) for mix in MIXES},
            }
    (TESTS / "data/llama_cpp_sizes.json").write_text(json.dumps(sizes, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
