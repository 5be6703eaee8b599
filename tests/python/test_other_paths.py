"""`safe` holds on every path of a step cache or a router. The expected answer comes from trying them."""

import itertools

import pytest

import offsim
from command_line import run
from layer_tables import write_table

STREAMED = "use_stream=true,num_blocks_per_group=1"
SCHEDULES = [
    "prefetch:depth=2",
    f"diffusers:offload_type=block_level,{STREAMED}",
    "diffusers:offload_type=leaf_level",
    "diffusers:offload_type=leaf_level,use_stream=true",
    "accelerate-sequential",
    "vllm:offload_prefetch_step=1|2|3",
    "vllm:offload_group_size=2,offload_prefetch_step=1|2",
    "sglang:prefetch=1|2",
    "musubi:blocks_to_swap=2|3",
    "musubi:blocks_to_swap=3,block_swap_h2d_only=true",
    "cache-dit:async_transfer=false|true",
    *("vllm-omni", "lightx2v", "mmgp:budgets=25MB", "flexgen", "zero-inference", "comfyui:novram=true"),
]


def equal_layers(path, names):
    return write_table(path, [(name, "10MB", 1) for name in names])


@pytest.fixture
def blocks(tmp_path):
    return equal_layers(tmp_path / "blocks.csv", [f"blocks.{index}" for index in range(6)])


def write_experts(path, count):
    parts = ["attention", *(f"experts.{index}" for index in range(count))]
    return equal_layers(path, [f"layers.{layer}.{part}" for layer in range(4) for part in parts])


def write_expert_blocks(path, count):
    """The runtimes take these experts for the model's blocks, and many count on each being called."""
    return equal_layers(path, ["router", *(f"experts.{index}" for index in range(count))])


def unsafe_rows(table, **options):
    rows = offsim.sweep(table, SCHEDULES, gpu="ideal", **options).rows
    return {row.schedule for row in rows if not row.safe}, {row.schedule for row in rows}


@pytest.mark.parametrize("steps", [2, 4, 8])
@pytest.mark.parametrize(
    "cache",
    [{"cache": "teacache"}, {"cache": "first-block"}, {"cache_blocks": "2,1"}, {"cache_calls_blocks": True}],
    ids=str,
)
def test_a_drawn_cache_is_safe_exactly_where_every_pattern_is(blocks, cache, steps):
    unsafe = set()
    for letters in itertools.product("mh", repeat=steps - 1):
        unsafe |= unsafe_rows(blocks, steps=steps, cache_pattern="m" + "".join(letters), **cache)[0]
    # This rate draws no hit, so the drawn run itself shows nothing.
    found, tried = unsafe_rows(blocks, steps=steps, cache_hit_rate=1e-9, **cache)
    assert found == unsafe != tried


@pytest.mark.parametrize(("experts", "top_k", "tokens"), [(5, 4, 1), (5, 1, 1), (6, 2, 3), (12, 3, 1)])
@pytest.mark.parametrize("write", [write_experts, write_expert_blocks])
def test_drawn_routing_is_safe_exactly_where_every_seed_is(tmp_path, write, experts, top_k, tokens):
    table = write(tmp_path / "experts.csv", experts)
    options = {"steps": 4, "top_k": top_k, "routed_tokens": tokens}
    # So steep that every seed takes the same experts.
    found, tried = unsafe_rows(table, routing="zipf:30", **options)
    for schedule in tried:
        runs = offsim.simulate(table, schedule, gpu="ideal", routing="uniform", samples=40, **options)
        assert (schedule in found) == any(not run.safe for run in runs.sampling.runs), schedule
    assert set() != found != tried


def test_an_idle_expert_is_a_path_however_unlikely(tmp_path):
    table = write_expert_blocks(tmp_path / "experts.csv", 4)
    assert offsim.check(table, "vllm", routing="1,1,1,1", top_k=4).safe
    assert not offsim.check(table, "vllm", routing="1,1,1,1", top_k=3, routed_tokens=4096).safe


def test_a_hazard_names_a_pattern_that_shows_it(blocks):
    options = ("--steps", 4, "--cache", "first-block", "-s", "vllm:offload_prefetch_step=2")
    done = run("check", blocks, *options, "--cache-hit-rate", "1e-9")
    assert done.returncode == 1
    pattern = done.stdout.split("where the cache's steps go ")[1].split(",")[0]
    assert run("check", blocks, *options, "--cache-pattern", pattern).returncode == 1
    assert run("check", blocks, *options, "--cache-hit-rate", 0).returncode == 0


@pytest.mark.parametrize("drawn", [{"routing": "zipf:30"}, {"cache_hit_rate": 0.5}], ids=str)
def test_a_plan_is_safe_on_paths_that_it_was_not_made_for(tmp_path, drawn):
    table = write_experts(tmp_path / "experts.csv", 4)
    plan = offsim.plan(table, gpu="ideal", link="1GB/s", memory="45MB", steps=3, **drawn)
    assert plan.safe
    assert offsim.check(table, plan, steps=3, seed=5, **drawn).safe
