"""Plans and bounds for language models and mixtures of experts."""

import json
import random
from itertools import pairwise

import pytest

from command_line import result, run
from gguf_files import ATTENTION, DENSE, ENDS, dense_file, mixture_file, stored_bytes, tensors_of

MB = 10**6
QWEN = ("qwen3-30b-a3b", "--weights", "q4_k_m", "--gpu", "rtx-4070", "--ram-rate", "ddr5-6000x2")


def write_plan(path, **keys):
    path.write_text(json.dumps({"format": "offsim-plan", "version": 1, **keys}))
    return path


def planned(*arguments):
    return result("plan", *arguments, "--frontier", 0)


@pytest.fixture
def experts(tmp_path):
    """Four layers: 5 MB and 1 ms of attention, then eight experts of 10 MB and 1 ms. 1 MB uploads in 1 ms."""
    rows = ["name,bytes,compute_ms"]
    for layer in range(4):
        rows.append(f"layers.{layer}.attention,5MB,1")
        rows += [f"layers.{layer}.experts.{index},10MB,1" for index in range(8)]
    path = tmp_path / "experts.csv"
    path.write_text("\n".join(rows) + "\n")
    return (path, "--gpu", "ideal", "--link", "1GB/s", "--routing", "zipf:1", "--steps", 60)


def test_experts_on_the_cpu_take_the_rams_time(experts, tmp_path):
    on_cpu = [f"layers.{layer}.experts" for layer in range(3)]
    plan = write_plan(tmp_path / "plan.json", placement={"decode": {"cpu": on_cpu}})
    got = result("simulate", *experts, "--ram-rate", "2GB/s", "--schedule", plan, "--samples", 1)
    # Four attentions, two experts on the GPU, and six that take 5 ms each.
    assert got["step_s"] == pytest.approx((4 + 2 + 6 * 5) / 1000)
    assert (got["peak_device_bytes"], got["hazards"]) == (100 * MB, [])


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({"decode": {"cached": ["layers.0.attention"]}, "pool": "1GB"}, "no expert's"),
        ({"decode": {"cached": ["layers.0.experts.1"]}, "pool": "1GB"}, "all of them, or none"),
        ({"decode": {"cached": ["layers.0.experts"]}}, "pool"),
        ({"decode": {"cached": ["layers.0.experts"]}, "pool": 0, "eviction": "belady"}, "lru"),
        ({"decode": {"cached": ["layers.0.experts"]}, "pool": 0, "cpu_share": 1.5}, "from 0 to 1"),
        ({"decode": {}, "pool": "1GB"}, "nothing is"),
        ({"decode": {"cpu": ["layers.0"], "streamed": ["layers.0.attention"]}}, "overlaps"),
        ({"decode": {"cpu": ["layers.9"]}}, "layers.9"),
        ({"decode": {}, "micro_batch": 512}, "generates no text"),
        ({"prefill": {}}, "decode"),
    ],
)
def test_a_mistake_in_a_placement_is_named(experts, tmp_path, placement, message):
    done = run("check", *experts, "--schedule", write_plan(tmp_path / "plan.json", placement=placement))
    assert done.returncode == 2
    assert message in done.stderr


def test_a_plan_for_apply_is_no_faster_on_its_own_draw_than_on_others(experts):
    got = result("simulate", *experts, "--memory", "120MB", "--schedule", "plan-for-apply")
    assert got["hazards"] == []
    assert got["step_s"] == pytest.approx(got["sampling"]["step_s"]["median"], rel=0.15)


def test_a_plan_that_apply_cannot_follow_is_not_offered_as_code(experts, tmp_path):
    options = (*experts, "--memory", "120MB", "--ram-rate", "4GB/s")
    plan = planned(*options, "-o", tmp_path / "plan.json")
    assert (plan["python"], plan["runnable"]) == (None, False)
    instead = plan["runnable_instead"]
    assert instead["python"] or instead["flags"]
    assert instead["total_s"] > plan["total_s"]
    rows = {row["schedule"]: row for row in result("sweep", *options)["rows"]}
    assert "offsim.apply" in rows.get("plan-for-apply", rows["plan"])["python"]
    assert min(row["total_s"] for row in rows.values() if row["fits"]) == plan["total_s"]


def test_a_grouped_plan_uploads_blocks_that_a_cache_hit_then_skips(tmp_path):
    table = tmp_path / "blocks.csv"
    table.write_text(
        "name,bytes,compute_ms\n" + "".join(f"blocks.{n},10MB,2\n" for n in range(4)) + "head,0,1\n"
    )
    plan = write_plan(tmp_path / "plan.json", buffer="20MB", resident=["head"])
    got = result(
        "simulate", table, "--gpu", "ideal", "--steps", 4, "--cache-pattern", "mh", "--schedule", plan
    )
    # Before each of the two hits, the buffer has filled with two blocks.
    assert (got["wasted_prefetch_bytes"], got["hazards"]) == (40 * MB, [])


def test_the_bound_shares_the_missing_weights_between_the_link_and_the_cpu(tmp_path):
    model = dense_file(tmp_path / "dense.gguf", layers=32)
    shapes = tensors_of([ATTENTION | DENSE] * 32, ENDS)
    read = sum(stored_bytes(name, shape) for name, shape in shapes.items() if "token_embd" not in name)
    memory, gpu, cpu, link = read // 2, 1e12, 5e10, 2e10
    plan = planned(
        model,
        "--gpu",
        "ideal",
        "--link",
        "20GB/s",
        "--cpu-cores",
        5,
        "--memory",
        memory,
        "--tokens",
        1,
        "--steps",
        4,
    )
    # The CPU reads x = read - memory - link * step, and step = (read - x) / gpu + x / cpu.
    extra = 1 / cpu - 1 / gpu
    assert plan["bound_s"] == pytest.approx(
        (read / gpu + (read - memory) * extra) / (1 + link * extra), rel=0.03
    )
    assert plan["bound"]["scope"] == "any-processor"
    assert plan["bound_s"] <= plan["step_s"] <= 1.06 * (memory / gpu + (read - memory) / cpu)


@pytest.mark.parametrize("seed", range(12))
def test_no_schedule_beats_the_bound(tmp_path, seed):
    draw = random.Random(seed)
    model = mixture_file(tmp_path / "mixture.gguf", layers=6)  # 44 MB, of which 38 are experts
    memory = draw.randint(10, 50)
    options = [model, "--gpu", "ideal", "--seed", seed, "--memory", f"{memory}MB"]
    options += ["--tokens", draw.choice([1, 7, 60]), "--steps", draw.choice([1, 5, 40])]
    options += [
        "--link",
        f"{draw.choice([2, 25, 200])}GB/s",
        "--ram-rate",
        f"{draw.choice([20, 80, 400])}GB/s",
    ]
    plan = planned(*options)
    schedules = [
        "resident",
        "llama-cpp:n_gpu_layers=0..7,ctx_size=256,ubatch_size=16",
        "llama-cpp:n_gpu_layers=99,n_cpu_moe=0..6,ctx_size=256,ubatch_size=16",
        "ktransformers:num_gpu_experts=0..8",
        "expert-cache:slots=2|8|16|32|40,evict=belady|counted,cpu_share=0|0.5",
        "vllm:cpu_offload_gb=0.01|0.02|0.03|0.04",
    ]
    rows = result("sweep", *options, *(word for each in schedules for word in ("--schedule", each)))["rows"]
    steps = [row["step_s"] for row in rows if row["fits"] and not row["hazards"]]
    assert steps
    assert 0 < plan["bound_s"] <= min(plan["step_s"], *steps)


def test_more_memory_is_never_slower(tmp_path):
    model = (
        mixture_file(tmp_path / "mixture.gguf", layers=6),
        "--gpu",
        "ideal",
        "--tokens",
        48,
        "--steps",
        48,
    )
    totals = [planned(*model, "--memory", f"{size}MB")["total_s"] for size in range(1, 56, 6)]
    assert all(after <= before for before, after in pairwise(totals))


def test_a_large_mixture_streams_its_prompt_and_its_file_is_a_schedule(tmp_path):
    options, path = (*QWEN, "--tokens", 16384, "--steps", 8), tmp_path / "plan.json"
    plan = planned(*options, "-o", path)
    layers = plan["placement"]["layers"][1:-1]
    assert {layer["decode_dense"] for layer in layers} == {"resident"}
    assert "streamed" in {layer["prefill_experts"] for layer in layers}
    assert "streamed" not in {layer["decode_experts"] for layer in layers}
    assert plan["python"] is None
    assert "llama-server" in plan["runnable_instead"]["flags"]

    again = result("simulate", *options, "--schedule", path, "--samples", 1)
    assert (again["total_s"], again["fits"], again["hazards"]) == (plan["total_s"], True, [])
    assert result("check", *options, "--schedule", path)["safe"]


def test_a_plan_file_keeps_the_home_of_each_weight(tmp_path):
    model = dense_file(tmp_path / "dense.gguf", layers=16)  # 23 MB
    options = (model, "--gpu", "ideal", "--tokens", 64, "--steps", 8, "--memory", "8MB")
    options += ("--ram", "9MB", "--pinned", "3MB")
    plan = planned(*options, "-o", tmp_path / "plan.json")
    assert 2 * MB < plan["pinned_bytes"] <= 3 * MB
    assert plan["pinned_bytes"] + plan["placement"]["pageable_bytes"] == pytest.approx(9 * MB, rel=0.02)
    assert plan["placement"]["disk_bytes"] > 0
    again = result("simulate", *options, "--schedule", tmp_path / "plan.json")
    assert (again["total_s"], again["fits"], again["hazards"]) == (plan["total_s"], True, [])


def test_a_plan_keeps_within_the_ram_and_the_pinned_memory():
    options = (*QWEN, "--tokens", 256, "--steps", 8)
    free, tight = planned(*options), planned(*options, "--pinned", "1GiB", "--ram", "12GiB")
    assert tight["fits"]
    assert tight["pinned_bytes"] <= 2**30 < free["pinned_bytes"]
    assert tight["total_s"] > free["total_s"]
