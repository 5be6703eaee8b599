"""Times the real llama.cpp's decoding on this CPU, beside what offsim predicts after `calibrate`.

It needs the package llama-cpp-python, compiled for this processor, and an idle computer.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

from published_gguf import Mix, Model, mix, q4_k_m, shapes_of, size_of, types_of, write_header
from published_runs import Json, run_offsim

# A few layers of Llama 3 8B and of Qwen3-30B-A3B. A token reads several times what a CPU's caches hold.
DENSE = Model("llama", 6, 4096, 32000, 32, 8, 128, 14336, context=8192)
MIXTURE = Model("qwen3moe", 12, 2048, 32000, 32, 4, 128, 6144, 32, 8, 768, context=8192)
FILES: dict[str, tuple[Model, Mix]] = {
    "Dense, Q4_K_M": (DENSE, q4_k_m),
    "Mixture, Q4_K_M": (MIXTURE, q4_k_m),
    "Dense, Q8_0": (DENSE, mix("q8_0")),
}
PROMPT, STEPS = 8, 32
ROUNDS = 3  # each side keeps its best, since a virtual machine's speed comes and goes
SCALE_OFFSETS = {"Q4_K": (0, 2), "Q6_K": (208,), "Q8_0": (0,)}  # of the 16-bit scales in a block
SCALE = 1e-4  # small, so that the token still decides what the routers choose


def random_tensor(
    shape: tuple[int, ...], kind: gguf.GGMLQuantizationType, random: np.random.Generator
) -> Any:
    if kind.name == "F32":
        return np.ones(shape, np.float32) if len(shape) == 1 else random.standard_normal(shape, np.float32)
    block = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.frombuffer(bytearray(random.bytes(size_of(shape, kind))), np.uint8).reshape(-1, block)
    for offset in SCALE_OFFSETS[kind.name]:
        blocks[:, offset : offset + 2] = np.array([SCALE], np.float16).view(np.uint8)
    return blocks


def write_random(path: Path, model: Model, weights: Mix) -> None:
    writer, types, random = (
        write_header(path, model, weights),
        types_of(model, weights),
        np.random.default_rng(0),
    )
    for name, shape in shapes_of(model).items():
        writer.write_tensor_data(random_tensor(shape, types[name], random))
    writer.close()


def measured_rate(path: Path, vocabulary: int, threads: int) -> float:
    """From the median step. One thread is timed by its CPU time, which other programs disturb less."""
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    context = llama_cpp.llama_init_from_model(model, settings)
    clock = time.process_time if threads == 1 else time.perf_counter
    steps = []
    for token in np.random.default_rng(0).integers(vocabulary, size=PROMPT + STEPS):
        tokens = (llama_cpp.llama_token * 1)(token)
        start = clock()
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, 1)) != 0:
            raise RuntimeError(f"llama.cpp could not decode with {path}")
        llama_cpp.llama_synchronize(context)
        steps.append(clock() - start)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return 1 / statistics.median(steps[PROMPT:])


def calibrated_result(path: Path, threads: int | None) -> Json:
    machine = str(path.with_suffix(".json"))
    run_offsim(["calibrate", "--gpu", "rtx-4090", "-o", machine], "calibrate")  # which measures only the CPU
    arguments = ["simulate", str(path), "--machine", machine, "-s", "llama-cpp:n_gpu_layers=0"]
    arguments += ["--tokens", str(PROMPT), "--steps", str(STEPS)]
    return run_offsim(arguments + (["--cpu-cores", str(threads)] if threads else []), str(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, help="default: the cores that calibrate finds")
    options = parser.parse_args()
    quiet = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(quiet, None)
    llama_cpp.llama_backend_init()
    print("| Model | Threads | Measured tokens/s | Predicted | Error |\n|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        for name, (model, weights) in FILES.items():
            write_random(path, model, weights)
            predicted = measured = 0.0
            for _ in range(ROUNDS):
                result = calibrated_result(path, options.threads)
                threads = result["machine"]["cpu_cores"]
                predicted = max(predicted, result["tokens_per_s"])
                measured = max(measured, measured_rate(path, model.vocabulary, threads))
            print(
                f"| {name} | {threads} | {measured:.1f} | {predicted:.1f} | {predicted / measured - 1:+.0%} |"
            )


if __name__ == "__main__":
    main()
