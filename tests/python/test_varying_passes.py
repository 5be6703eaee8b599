"""Step caches, drawn routing and wasted uploads. Expected values are worked out by hand."""

import json
import math
import statistics

import pytest

from command_line import result, run
from expert_helpers import MB, megabytes, milliseconds
from layer_tables import write_table

IDEAL = ("--gpu", "ideal", "--link", "1GB/s")  # 10 MB take 10 ms
STREAMED = "diffusers:offload_type=block_level,num_blocks_per_group=1,use_stream=true"


@pytest.fixture
def blocks(tmp_path):
    """Four blocks of 10 MB and 2 ms, then 1 ms without weights."""
    rows = [(f"blocks.{index}", 10 * MB, 2) for index in range(4)]
    return write_table(tmp_path / "blocks.csv", [*rows, ("head", 0, 1)])


@pytest.fixture
def experts(tmp_path):
    """Two layers, each with 1 ms of attention and four experts of 10 MB that take 1, 2, 3 and 4 ms."""
    rows = []
    for layer in range(2):
        rows.append((f"layers.{layer}.attention", 5 * MB, 1))
        rows += [(f"layers.{layer}.experts.{index}", 10 * MB, index + 1) for index in range(4)]
    return write_table(tmp_path / "experts.csv", rows)


@pytest.fixture
def decoder(tmp_path):
    """A recording in which 4 tokens all went to the first of three experts, with a 10x10 product."""
    modules = [
        {"name": "", "class": "Mixture", "kind": "other", "children": [1], "tensors": []},
        {"name": "experts", "class": "ModuleList", "kind": "list", "children": [2, 3, 4], "tensors": []},
    ]
    tensors = []
    for index in range(3):
        name = f"experts.{index}"
        modules.append(
            {"name": name, "class": "Linear", "kind": "linear", "children": [], "tensors": [index]}
        )
        tensors.append(
            {"name": f"{name}.weight", "kind": "parameter", "dtype": "float32", "elements": 100, "bytes": 400}
        )
    product = {"op": "mm", "kind": "matmul", "dtype": "float32", "shape": [1, 4, 10, 10], "flops": 800}
    steps = [["enter", 0], ["enter", 2], ["alloc", 0, 160], ["kernel", 0, [0]], ["exit", 2], ["free", 0]]
    component = {
        "name": "model",
        "modules": modules,
        "tensors": tensors,
        "kernels": [product | {"bytes": 720}],
        "passes": [{"entry": "forward", "steps": [*steps, ["exit", 0]]}],
    }
    header = {"format": "offsim-workload", "version": 1, "name": "mixture", "description": "", "pipeline": ""}
    stages = [{"name": "model", "component": 0, "passes": [[0, 1]]}]
    path = tmp_path / "mixture.json"
    path.write_text(
        json.dumps(
            header | {"recorded_on": "cpu", "libraries": {}, "components": [component], "stages": stages}
        )
    )
    return path


def simulate(workload, schedule, steps, *options):
    return result("simulate", workload, *IDEAL, "--schedule", schedule, "--steps", steps, *options)


@pytest.mark.parametrize(
    ("options", "times", "syncs"),
    [
        ((), [9, 1, 1, 9, 1], 1),
        (("--cache", "first-block"), [9, 3, 3, 9, 3], 1),
        (("--cache", "magcache", "--cache-warmup", 2), [9, 9, 1, 9, 1], 0),
        (("--cache", "cache-dit", "--cache-blocks", "2,1", "--cache-warmup", 1), [9, 7, 7, 9, 7], 1),
    ],
)
def test_a_hit_runs_only_the_blocks_that_its_method_keeps(blocks, options, times, syncs):
    prediction = simulate(blocks, "resident", 5, "--cache-pattern", "mhh", *options)
    assert milliseconds(prediction) == times
    assert {each["model_syncs"] for each in prediction["passes"]} == {syncs}
    assert "sampling" not in prediction
    assert "Cache hits are assumed" in prediction["assumptions"][-1]


def test_the_step_is_the_mean_over_the_pattern_and_each_call_starts_with_a_miss(blocks):
    assert simulate(blocks, "resident", 30, "--cache-pattern", "mhh")["step_s"] == pytest.approx(0.011 / 3)
    assert milliseconds(simulate(blocks, "resident", 2, "--cache-pattern", "h", "--calls", 2)) == [9, 1, 9, 1]


def test_both_passes_of_a_guided_step_hit_together():
    options = ("--gpu", "ideal", "--schedule", "resident", "--steps", 3, "--cache-pattern", "mh")
    times = [each["time_s"] for each in result("simulate", "wan-14b", *options)["passes"]][-7:-1]
    assert [time < times[0] / 20 for time in times] == [False, False, True, True, False, False]


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_prefetch_cannot_foresee_a_hit_and_wastes_its_depth(blocks, depth):
    prediction = simulate(
        blocks, f"prefetch:depth={depth}", 4, "--cache", "first-block", "--cache-pattern", "mh"
    )
    assert megabytes(prediction) == [40, 10 + 10 * depth] * 2
    assert prediction["wasted_prefetch_bytes"] == 2 * depth * 10 * MB
    assert prediction["hazards"] == []


def test_a_wasted_upload_delays_the_next_pass(blocks):
    prediction = simulate(blocks, "prefetch", 3, "--cache", "first-block", "--cache-pattern", "mh")
    # A miss takes 40 + 2 + 1 ms. The hit ends after 10 + 2 + 1 ms, with 7 ms of block 1 still to arrive.
    assert milliseconds(prediction) == [43, 13, 7 + 43]


def test_a_block_that_waits_through_a_hit_is_not_wasted(blocks):
    prediction = simulate(blocks, "prefetch:wrap=true", 4, "--cache-pattern", "mhh")
    assert megabytes(prediction) == [50, 0, 0, 30]
    assert prediction["wasted_prefetch_bytes"] == 0


def test_hooks_outside_the_cache_upload_every_skipped_block(blocks):
    schedule = "diffusers:offload_type=block_level,num_blocks_per_group=1"
    options = ("--cache", "first-block", "--cache-pattern", "mh")
    inside = simulate(blocks, schedule, 1000, *options)
    outside = simulate(blocks, schedule, 1000, *options, "--cache-calls-blocks")
    assert (megabytes(inside)[:2], inside["wasted_prefetch_bytes"]) == ([40, 10], 0)
    assert (megabytes(outside)[:2], outside["wasted_prefetch_bytes"]) == ([40, 40], 500 * 30 * MB)


def test_no_schedule_wastes_more_than_its_last_prefetch_when_passes_are_equal(blocks):
    for schedule in result("list")["schedules"]:
        if schedule["name"] in ("llama-cpp", "ktransformers", "offloaded-cache"):
            continue  # they are for language models
        short, long = (
            simulate(blocks, schedule["name"], steps)["wasted_prefetch_bytes"] for steps in (4, 40)
        )
        assert 0 <= short == long <= 40 * MB, schedule["name"]


def test_samples_follow_the_binomial_distribution(blocks):
    prediction = simulate(blocks, "resident", 21, "--cache-hit-rate", "25%", "--samples", 400, "--seed", 5)
    sampling = prediction["sampling"]
    totals = sorted(each["total_s"] for each in sampling["runs"])
    assert sampling["total_s"] == pytest.approx(
        {"min": totals[0], "median": statistics.median(totals), "p95": totals[379], "max": totals[-1]}
    )
    # 21 ms and 8 ms for each miss: the first, and those of 20 steps that miss with a chance of 3/4.
    deviation = 0.008 * math.sqrt(20 * 0.75 * 0.25)
    assert statistics.mean(totals) == pytest.approx(0.021 + 0.008 * 16, abs=4 * deviation / math.sqrt(400))
    assert statistics.stdev(totals) == pytest.approx(deviation, rel=0.15)
    assert prediction["total_s"] == sampling["runs"][0]["total_s"]
    again = simulate(blocks, "resident", 21, "--cache-hit-rate", 0.25, "--samples", 3, "--seed", 105)
    assert again["sampling"]["runs"] == sampling["runs"][100:103]


def test_routing_calls_only_the_chosen_experts(experts):
    options = ("--routing", "0,1,0,1", "--samples", 2)
    assert milliseconds(simulate(experts, "resident", 2, *options)) == [2 * (1 + 2 + 4)] * 2
    on_demand = simulate(experts, "accelerate-sequential", 2, *options)
    assert (megabytes(on_demand), on_demand["wasted_prefetch_bytes"]) == ([2 * 25] * 2, 0)
    by_layer = simulate(experts, "prefetch", 2, *options)
    assert (megabytes(by_layer), by_layer["wasted_prefetch_bytes"]) == ([2 * 45] * 2, 2 * 2 * 20 * MB)
    assert "routing is assumed, not recorded: 2 of 4 experts" in by_layer["assumptions"][-1]


@pytest.mark.parametrize(
    ("options", "expert_ms"),
    [
        (("--routing", "uniform"), 2 * 2.5),
        (("--routing", "zipf:1", "--top-k", 1), 4 / (1 + 1 / 2 + 1 / 3 + 1 / 4)),
        (("--routing", "uniform", "--top-k", 1, "--routed-tokens", 3), 10 * (1 - 0.75**3)),
    ],
)
def test_experts_are_drawn_as_often_as_their_shares_say(experts, options, expert_ms):
    prediction = simulate(experts, "resident", 2000, *options, "--samples", 1)
    assert prediction["step_s"] * 1000 == pytest.approx(2 * (1 + expert_ms), rel=0.03)


def test_an_expert_that_was_never_recorded_runs_like_one_that_was(decoder):
    def flops(*options):
        return result("show", decoder, *options)["matmul_flops"]

    assert flops("--routing", "0,0,1", "--top-k", 1) == 800
    assert flops("--routing", "uniform", "--top-k", 3, "--routed-tokens", 7) == 3 * 7 * 200
    prediction = simulate(decoder, "prefetch", 1, "--routing", "0,1,1", "--routed-tokens", 1, "--samples", 1)
    assert (prediction["passes"][0]["h2d_copies"] >= 2, prediction["hazards"]) == (True, [])


def test_a_traced_order_breaks_when_later_passes_choose_other_experts(experts):
    schedule = (
        "--schedule",
        "diffusers:offload_type=leaf_level,use_stream=true,version=0.35.2",
        "--steps",
        9,
    )
    assert simulate(experts, schedule[1], 9, "--routing", "uniform")["wasted_prefetch_bytes"] > 0
    assert result("check", experts, *schedule, "--routing", "uniform", status=1)["hazards"]


def test_hidream_keeps_its_arithmetic_and_syncs_under_any_routing():
    def first_pass(*options):
        workload = ("hidream-i1/transformer", "--steps", 1, *options)
        checked = result("check", *workload, "--schedule", "accelerate-sequential")["passes"][0]
        return result("show", *workload)["matmul_flops"], checked["model_syncs"], checked["h2d_bytes"]

    flops, syncs, uploaded = first_pass()
    idle_bytes = 48 * 2 * 3 * 2560 * 6912 * 2  # layers, idle experts, matrices, their sides, bf16
    assert first_pass("--routing", "1,0,0,1") == (pytest.approx(flops), syncs, uploaded - idle_bytes)
    # The other branch masks twice for each of 4 experts, where this one waits twice in all.
    expected = (pytest.approx(flops), syncs + 48 * (8 - 2), uploaded)
    assert first_pass("--experts", "all", "--routing", "1,0,0,1") == expected


@pytest.mark.parametrize(
    "options",
    [
        ("--cache-pattern", "mhh"),
        ("--cache-hit-rate", 0.5, "--cache-blocks", 1),
        ("--routing", "zipf:1"),
        ("--routing", "uniform", "--cache-hit-rate", 0.3, "--seed", 3),
    ],
)
def test_no_schedule_that_fits_beats_the_bound_of_a_plan(experts, options):
    common = (experts, *IDEAL, "--memory", "50MB", "--steps", 30, *options)
    plan = result("plan", *common, "--frontier", 0)
    rows = [row for row in result("sweep", *common)["rows"] if row["fits"] and not row["hazards"]]
    assert (plan["fits"], plan["hazards"]) == (True, [])
    assert 0 < plan["bound_s"] <= min(row["step_s"] for row in [plan, *rows]) + 1e-9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--cache-hit-rate", 40), "from 0 to 1"),
        (("--cache-pattern", "101"), "write m for a step that computes"),
        (("--cache-pattern", "mh", "--cache-hit-rate", 0.5), "contradict"),
        (("--cache", "teacache"), "needs --cache-hit-rate or --cache-pattern"),
        (("--cache-pattern", "mh", "--cache-blocks", "1,1"), "none to skip"),
        (("--cache-pattern", "mh", "--cache-warmup", 4), "give more --steps"),
        (("--cache-pattern", "mh", "--samples", 9), "needs something to draw"),
        (("--seed", 1), "needs something to draw"),
        (("--routing", "1,2"), "has 4 experts"),
        (("--routing", "0,0,0,0"), "give uniform"),
        (("--routing", "1,0,0,0", "--top-k", 2), "1 experts that can be chosen"),
    ],
)
def test_mistakes_say_what_to_do(experts, options, message):
    done = run("simulate", experts, "--schedule", "resident", "--steps", 4, *options)
    assert done.returncode == 2
    assert message in done.stderr


def test_skipping_experts_cannot_be_one_graph():
    assert "give --experts all" in run("show", "hidream-i1", "--compile", "full", "--fullgraph").stderr


def test_routing_needs_experts(blocks):
    assert "calls no experts" in run("show", blocks, "--routing", "uniform").stderr


def test_people_are_told_the_waste_and_the_spread(blocks):
    done = run("simulate", blocks, *IDEAL, "--schedule", STREAMED, "--steps", 9, "--cache-hit-rate", 0.5)
    for words in ("is never read", "Over 20 drawn runs", "95th percentile"):
        assert words in done.stdout
    assert "Cache hits are assumed, not recorded" in done.stderr
