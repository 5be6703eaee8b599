"""The llama-cpp policy, mostly on `ideal`, whose rates are below.

The sums count weights alone; activations and the cache add less than 1%.
"""

import re
import shlex

import pytest

from command_line import result, run
from gguf_architectures import CATALOG, full_size
from gguf_files import tensors_of, write_gguf

GPU, CPU, LINK, FLOPS = 1e12, 1e11, 1e10, 1e14
MIB = 2**20
# Four layers of Llama 3 8B's shape in f16, and four of Qwen3-30B-A3B's with 32 experts.
DENSE = full_size("llama", 4, 4096, 14336, 32, 8, 32000)
ATTENTION, MATRIX, OUTPUT = 2 * 4096 * (2 * 4096 + 2 * 1024), 2 * 4096 * 14336, 2 * 4096 * 32000
LAYER, CELL = ATTENTION + 3 * MATRIX, 2 * 2 * 1024
MIXTURE = full_size("qwen3moe", 4, 2048, 768, 32, 4, 32000, 32, 8)
EXPERT = 2 * 3 * 2048 * 768
BESIDE_EXPERTS = 4 * (2 * 2048 * (2 * 4096 + 2 * 512) + 4 * 2048 * 32) + 2 * 2048 * 32000


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("dense") / "my model's.gguf", **DENSE)[0]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("mixture") / "model.gguf", **MIXTURE)[0]


def simulate(file, options="", *more, tokens=1, steps=4):
    found = result(
        "simulate",
        file,
        "--gpu",
        "ideal",
        "--tokens",
        tokens,
        "--steps",
        steps,
        "-s",
        f"llama-cpp:{options}",
        *more,
    )
    assert found["safe"]
    return found


def near(value):
    return pytest.approx(value, rel=0.01)


@pytest.mark.parametrize(
    ("options", "on_cpu"),
    [
        ("", 0),
        ("n_gpu_layers=all", 0),
        ("n_gpu_layers=5", 0),
        ("n_gpu_layers=4", LAYER),
        ("ngl=1", 4 * LAYER),
        ("ngl=0", 4 * LAYER + OUTPUT),
        ("n_cpu_ffn=3", 9 * MATRIX),
        (r"override_tensor=blk\.(?:0|2)\.ffn_(?:up|down)=CPU", 4 * MATRIX),
        (r"override_tensor=blk\.1\..*=CPU+^output\.=CPU", LAYER + OUTPUT),
        (r"ot=blk\.0\.=CUDA0,ffn_up=CPU,ubatch_size=64", 3 * MATRIX),
        (r"ngl=1,ot='attn=CUDA0,ffn_gate=CUDA0'", 8 * MATRIX),
    ],
)
def test_a_token_takes_the_gpus_reading_plus_the_cpus(dense, options, on_cpu):
    found = simulate(dense, options)
    assert 1 / found["tokens_per_s"] == near((4 * LAYER + OUTPUT - on_cpu) / GPU + on_cpu / CPU)
    assert found["counts"]["h2d_bytes"] == 0


@pytest.mark.parametrize(
    ("options", "layers"), [("", 0), ("n_cpu_moe=1", 1), ("cpu_moe=true", 4), ("ncmoe=99", 4)]
)
def test_only_the_chosen_experts_are_read(mixture, options, layers):
    found = simulate(mixture, options)
    on_gpu = BESIDE_EXPERTS + (4 - layers) * 8 * EXPERT
    assert 1 / found["tokens_per_s"] == near(on_gpu / GPU + layers * 8 * EXPERT / CPU)
    assert found["expert_hit_rate"] == 1 - layers / 4


def test_attention_reads_the_filled_cache_in_its_type_and_on_its_processor(dense):
    def reading(options):
        return 1 / simulate(dense, f"ctx_size=65536,ubatch_size=2048,{options}", tokens=32768)["tokens_per_s"]

    weights, cache = (4 * LAYER + OUTPUT) / GPU, 4 * 32768 * CELL
    assert reading("") == near(weights + cache / GPU)
    assert reading("cache_type_k=q8_0,cache_type_v=q4_0") == near(weights + cache * (34 + 18) / 128 / GPU)
    assert reading("no_kv_offload=true") == near(weights + cache / CPU)


@pytest.mark.parametrize(
    ("options", "batches"), [("", 4), ("ubatch_size=2048", 1), ("ub=2048,batch_size=1024", 2)]
)
def test_each_micro_batch_uploads_the_hosts_weights_and_then_runs(dense, options, batches):
    found = simulate(dense, f"n_cpu_ffn=4,{options}", tokens=2048)
    uploads = batches * 12 * MATRIX + 2048 * 4096 * 4  # with the embedded tokens
    flops = 2048 * 4 * LAYER + 4 * 2048**2 / 2 * 32 * 512  # products, and causal attention
    # Norms, sums and the activation pass over 16 vectors of a layer's width and 3 of its inner width.
    traffic = 4 * 2048 * 4 * (16 * 4096 + 3 * 14336)
    assert found["counts"]["h2d_bytes"] == batches * 12 * MATRIX
    assert found["first_token_s"] == near(uploads / LINK + flops / FLOPS + traffic / GPU)


@pytest.mark.parametrize(
    ("tokens", "options", "uploads"),
    [(31, "", 0), (32, "", 1), (512 + 31, "", 1), (512, "no_op_offload=true", 0), (512, "ub=16", 0)],
)
def test_weights_are_uploaded_for_batches_of_32_tokens_or_more(dense, tokens, options, uploads):
    assert (
        simulate(dense, f"n_cpu_ffn=1,{options}", tokens=tokens)["counts"]["h2d_bytes"]
        == uploads * 3 * MATRIX
    )


def routing_file(folder, prompt, answer):
    """Every layer chooses the eight experts from each of these on."""
    rows = [(0, first) for first in prompt] + [(1, first) for first in answer]
    lines = [
        f"{phase},{step},{layer},{first + n}\n"
        for step, (phase, first) in enumerate(rows)
        for layer in range(4)
        for n in range(8)
    ]
    path = folder / "routing.csv"
    path.write_text("phase,step,layer,expert\n" + "".join(lines))
    return path


def test_a_prompt_uploads_only_the_experts_that_it_uses(mixture, tmp_path):
    routing = routing_file(tmp_path, [0, 4] * 16, [0] * 4)
    assert (
        simulate(mixture, "n_cpu_moe=3", "--routing", routing, tokens=32)["counts"]["h2d_bytes"]
        == 3 * 12 * EXPERT
    )


def test_the_expert_cache_uploads_misses_and_with_a_cpu_share_computes_them_there(mixture, tmp_path):
    routing = routing_file(tmp_path, [0] * 32, [0, 0, 8, 8])
    options = f"cpu_moe=true,moe_cache_mib={32 * EXPERT // MIB}"
    hits, misses = (BESIDE_EXPERTS + 32 * EXPERT) / GPU, 32 * EXPERT
    found = simulate(mixture, options, "--routing", routing, tokens=32)
    assert found["expert_hit_rate"] == 0.5
    assert 4 / found["tokens_per_s"] == near(4 * hits + 2 * misses / LINK)
    # The first token fills the cache, which then never changes.
    found = simulate(mixture, options + ",moe_cache_cpu_share=1", "--routing", routing, tokens=32)
    assert found["expert_hit_rate"] == 0.25
    assert 4 / found["tokens_per_s"] == near(
        2 * hits + misses / LINK + 2 * (BESIDE_EXPERTS / GPU + misses / CPU)
    )


@pytest.mark.parametrize(
    ("model", "context", "micro_batch", "real_mib"),
    [
        (full_size("llama", 4, 4096, 14336, 32, 8, 32000), 4096, 512, 128.02),
        (full_size("llama", 4, 8192, 28672, 64, 8, 32000), 32768, 2048, 1120.07),
        (full_size("qwen3moe", 4, 2048, 768, 32, 4, 32000, 128, 8), 131072, 512, 216.02),
        (full_size("qwen3moe", 4, 4096, 14336, 32, 8, 32000, 8, 2), 32768, 2048, 960.07),
    ],
)
def test_the_device_holds_the_weights_the_whole_cache_and_the_compute_buffer(
    model, context, micro_batch, real_mib, tmp_path
):
    # The buffers are those of libllama at f5e6915c2 on a CPU, with flash attention and one output.
    (file,) = write_gguf(tmp_path / "model.gguf", **model)
    found = simulate(file, f"ctx_size={context},ubatch_size={micro_batch}")
    weights = result("show", file)["weight_bytes"] - 2 * 32000 * model["settings"]["embedding_length"]
    assert found["kv_bytes"] == 4 * context * model["settings"]["attention.head_count_kv"] * 128 * 4
    assert found["peak_device_bytes"] - weights - found["kv_bytes"] == pytest.approx(
        real_mib * MIB, rel=0.001
    )


def test_a_tied_output_is_copied_to_the_gpu_and_the_embedding_stays(dense, tmp_path):
    ends = {name: shape for name, shape in DENSE["ends"].items() if name != "output"}
    (tied,) = write_gguf(tmp_path / "tied.gguf", **DENSE | {"ends": ends})
    for field in ("peak_device_bytes", "tokens_per_s"):
        assert simulate(tied)[field] == simulate(dense)[field]


def test_the_load_mode_maps_or_pins_the_hosts_weights(dense):
    mapped, pinned = simulate(dense, "n_cpu_ffn=4"), simulate(dense, "n_cpu_ffn=4,no_mmap=true")
    assert mapped["peak_host_bytes"] < MATRIX
    assert mapped["mapped_bytes"] == near(12 * MATRIX)  # of the embedding, only a few rows are read
    assert pinned["pinned_bytes"] == near(12 * MATRIX + OUTPUT)
    assert "--load-mode none" in pinned["flags"]


def flag(found, name):
    words = shlex.split(found["flags"])
    return words[words.index(name) + 1]


def test_fit_first_shrinks_the_context_and_then_takes_layers_off(dense):
    def fitted(memory, options="", **shape):
        return simulate(dense, f"fit_target=100,{options}", "--memory", memory + 100 * MIB, **shape)

    weights, compute = 4 * LAYER + OUTPUT, 124 * MIB
    for_each_cell = 4 * CELL + 2 * 512  # with the mask
    assert flag(fitted(weights + compute + 9000 * for_each_cell), "-c") == "8192"
    shrunk = fitted(weights + compute + 6100 * for_each_cell)
    assert (flag(shrunk, "-c"), flag(shrunk, "-ngl")) == ("5888", "99")
    smaller = fitted(weights - LAYER)
    assert (flag(smaller, "-c"), flag(smaller, "-ngl")) == ("4096", "3")
    assert flag(fitted(weights - LAYER, tokens=5000), "-c") == "5120"
    assert flag(fitted(weights - LAYER, "ctx_size=0"), "-c") == "8192"
    for options in ("fit=off", "n_cpu_ffn=1", "ngl=5"):
        arguments = ("--gpu", "ideal", "--memory", weights - LAYER, "-s", f"llama-cpp:{options}", "--json")
        assert '"fits": false' in run("simulate", dense, *arguments).stdout


def test_fit_keeps_the_first_layers_experts_and_part_of_one_more(mixture):
    least = simulate(mixture, "cpu_moe=true,ctx_size=4096")["peak_device_bytes"] + 1024 * MIB
    found = simulate(mixture, "", "--memory", least + 32 * EXPERT * 3 // 2)
    patterns = [each.removesuffix("=CPU") for each in flag(found, "-ot").split(",")]
    names = [
        name for name in tensors_of(MIXTURE["layers"]) if any(re.search(each, name) for each in patterns)
    ]
    wanted = {
        f"blk.{layer}.ffn_{matrix}_exps.weight" for layer in (1, 2, 3) for matrix in ("gate", "up", "down")
    }
    assert set(names) == wanted - {"blk.1.ffn_up_exps.weight"} | {"blk.1.ffn_gate_inp.weight"}
    again = simulate(mixture, f"ctx_size=4096,override_tensor={flag(found, '-ot')}")
    assert (again["total_s"], again["peak_device_bytes"]) == (found["total_s"], found["peak_device_bytes"])


def test_the_flags_are_a_command_to_paste(dense):
    found = simulate(
        dense, r"ngl=3,c=2048,ub=1024,ot=ffn_(up|gate)\.=cpu,nkvo=true", "--kv-type", "q8_0", "--batch", 2
    )
    rest = "-c 2048 -np 2 -ngl 3 -fa on -ot ffn_(up|gate)\\.=CPU -ub 1024"
    rest += " --cache-type-k q8_0 --cache-type-v q8_0"
    assert shlex.split(found["flags"]) == ["llama-server", "-m", str(dense), *rest.split(), "--no-kv-offload"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("ctx_size=512", "544 tokens, which exceeds the context of 512; give ctx_size=768"),
        ("ctx_size=1024,parallel=2", "give ctx_size=1536"),
        ("override_tensor=ffn_(up=CPU", "is no regular expression"),
        ("override_tensor=ffn_up", "names no place"),
        ("override_tensor=ffn_up=CUDA1", "unknown place"),
        ("override_tensor=x{1,2}=CPU", "llama-cpp"),
        ("n_gpu_layers=some", "n_gpu_layers"),
        ("moe_cache_mib=100", "needs a mixture of experts"),
        ("flash_attn=off", "only flash attention"),
    ],
)
def test_what_llama_cpp_refuses_is_refused(dense, options, words):
    done = run("simulate", dense, "--gpu", "ideal", "-s", f"llama-cpp:{options}")
    assert done.returncode == 2
    assert words in done.stderr


def test_a_pattern_is_no_range_and_cannot_hang_the_match(dense):
    pattern = r"llama-cpp:ngl=1|2,override_tensor=(?:up|gate)\..*=CPU+(.*)*(.*)*(.*)*!=CPU"
    assert len(result("sweep", dense, "--gpu", "ideal", "-s", pattern)["rows"]) == 2


def test_a_config_and_its_gguf_file_give_one_answer(tmp_path):
    (file,) = write_gguf(tmp_path / "model.gguf", **CATALOG["qwen3-30b-a3b"])
    options = ("n_cpu_moe=24,ctx_size=4096", "--weights", "q4_k_m")
    one, other = (simulate(source, *options, tokens=100) for source in (file, "qwen3-30b-a3b"))
    for field in ("peak_device_bytes", "kv_bytes", "tokens_per_s", "first_token_s"):
        assert one[field] == other[field]


@pytest.mark.parametrize("weights", [(), ("--weights", "mxfp4")])
def test_the_usual_pattern_finds_experts_that_transformers_fuses(weights):
    by_pattern = simulate("gpt-oss-20b", "ot=ffn_(gate|up|down)_exps=CPU", *weights)
    assert (
        by_pattern["peak_device_bytes"]
        == simulate("gpt-oss-20b", "cpu_moe=true", *weights)["peak_device_bytes"]
    )


def test_a_recording_runs_as_an_unquantised_file_would():
    weights = 2 * (8_030_261_248 - 128_256 * 4096)  # all but the embedding
    assert 1 / simulate("llama-3-8b", "ngl=0")["tokens_per_s"] == near(weights / CPU)
    assert "no awq weights" in simulate("llama-3-8b", "", "--weights", "awq")["why_not_runnable"]


def test_other_workloads_are_refused_and_their_sweep_does_not_mention_it(table):
    assert "language models" in run("simulate", table, "--gpu", "ideal", "-s", "llama-cpp").stderr
    assert "llama" not in run("sweep", table, "--gpu", "ideal", "--json").stdout


@pytest.mark.parametrize(
    ("model", "memory", "dial"), [("mixture", "1GiB", "n_cpu_moe=0..4"), ("dense", "1.5GiB", "ngl=0..5")]
)
def test_the_default_sweep_finds_a_setting_as_fast_as_any_by_hand(model, memory, dial, request):
    arguments = (
        "sweep",
        request.getfixturevalue(model),
        "--gpu",
        "ideal",
        "--memory",
        memory,
        "--tokens",
        2048,
    )
    by_hand = result(*arguments, "-s", f"llama-cpp:{dial},ctx_size=2304,ubatch_size=256|512|1024|2048")[
        "rows"
    ]
    (tuned,) = (row for row in result(*arguments)["rows"] if row["policy"] == "llama-cpp" and row["tuned"])
    assert tuned["fits"]
    assert tuned["flags"].startswith("llama-server")
    assert tuned["total_s"] <= min(row["total_s"] for row in by_hand if row["fits"])
