"""The schedule expert-cache. Timelines are worked out by hand, and hit rates are published ones."""

import csv
import random

import pytest

import offsim
from expert_helpers import (
    IDEAL,
    MB,
    expert_sizes,
    megabytes,
    milliseconds,
    mixture_table,
    real_routing,
    routing_file,
)

SLOW_RAM = {"ram_rate": "2GB/s"}  # an expert takes the CPU 5 ms


@pytest.fixture
def run(tmp_path):
    def simulate(options, *steps, prompt=(), **machine):
        table = mixture_table(tmp_path / "table.csv", [10 * MB] * len(steps[0].split()))
        routing = routing_file(tmp_path / "routing.csv", *steps, prompt=prompt)
        result = offsim.simulate(table, f"expert-cache:{options}", routing=routing, **IDEAL, **machine)
        assert (result.hazards, result.fits) == ([], True)
        return result

    return simulate


def test_a_miss_is_uploaded_once_the_router_has_run(run):
    result = run("slots=2", "0", "0", "1", "2", "0", "2")
    assert milliseconds(result) == [1 + 10 + 2, 1 + 2, 13, 13, 13, 3]
    assert (megabytes(result), result.expert_hit_rate) == ([10, 0, 10, 10, 10, 0], pytest.approx(2 / 6))
    assert (result.peak_device_bytes, result.looked_ahead) == ((5 + 2 * 10) * MB, False)


def test_hits_run_during_the_uploads_unless_overlap_is_off(run):
    assert milliseconds(run("slots=3", "01", "12")) == [1 + 20 + 2, 1 + 10 + 2]
    assert milliseconds(run("slots=3,overlap=false", "01", "12")) == [1 + 20 + 4, 1 + 10 + 4]


def test_no_expert_of_a_token_is_evicted_for_another(run):
    # Expert 1 is the least recently used when 0 needs room.
    assert megabytes(run("slots=3", "12", "23", "01", "13")) == [20, 10, 10, 0]


def test_a_pool_smaller_than_a_token_passes_the_rest_through_buffers(run):
    result = run("slots=1", "012", "012")
    assert (megabytes(result), result.peak_device_bytes) == ([30, 20], (5 + 3 * 10) * MB)
    assert megabytes(run("slots=0", "01", "01")) == [20, 20]


def test_one_pool_thrashes_below_a_tokens_working_set_and_pools_by_layer_do_not(run):
    steps = ["0 0 0"] * 3
    assert run("slots=2", *steps).expert_hit_rate == 0
    assert megabytes(run("slots=2,per_layer=true", *steps)) == [30, 10, 10]


@pytest.mark.parametrize(
    ("evict", "uploads"),
    [
        ("lru", [1, 0, 0, 1, 1, 1, 1]),
        ("lfu", [1, 0, 0, 1, 1, 0, 1]),
        ("belady", [1, 0, 0, 1, 1, 0, 1]),
        ("static", [1, 0, 0, 1, 1, 0, 0]),  # keeps 0 and 1, which came first
        (
            "aged",
            [1, 0, 0, 1, 1, 0, 1],
        ),  # age 2 in class 1 ties with age 1 in class 0, which goes
        ("halving", [1, 0, 0, 1, 1, 1, 1]),  # 0 has 1.75 / 4 left, and 1 has 1 / 2
    ],
)
def test_each_rule_evicts_its_own_victim(run, evict, uploads):
    result = run(f"size=20MB,evict={evict}", "0", "0", "0", "1", "2", "0", "1")
    assert (megabytes(result), result.looked_ahead) == ([10 * each for each in uploads], evict == "belady")


def test_static_holds_what_other_runs_choose_most_and_not_this_one(tmp_path):
    table = mixture_table(tmp_path / "table.csv")
    options = {"routing": "1,5,1,3", "top_k": 1, "steps": 1, "samples": 40}
    result = offsim.simulate(table, "expert-cache:slots=2,evict=static", **options, **IDEAL)
    missed = [each["h2d_bytes"] > 0 for each in result.to_dict()["sampling"]["runs"]]
    assert 0 < sum(missed) < 16  # a fifth of the draws, where foresight would never miss


def test_the_cpu_takes_its_share_of_the_misses_once_the_pool_is_full(run):
    result = run("slots=2,cpu_share=0.5", "01", "23", **SLOW_RAM)
    assert megabytes(result) == [20, 10]
    # With no pool, the CPU runs both in turn.
    assert milliseconds(run("slots=0,cpu_share=1", "01", **SLOW_RAM)) == [1 + 5 + 5]
    # The hit runs meanwhile, or afterwards.
    assert milliseconds(run("slots=1,cpu_share=1", "0", "01", **SLOW_RAM)) == [13, 1 + 5]
    assert milliseconds(run("slots=1,cpu_share=1,overlap=false", "0", "01", **SLOW_RAM)) == [13, 1 + 5 + 2]


def test_mixtral_offloading_copies_back_and_prefetches(run):
    options = "slots=2,per_layer=true,copy_back=true"
    result = run(options, "0 0", "1 0")
    assert (milliseconds(result), megabytes(result, "d2h_bytes")) == ([26, 13 + 3], [0, 10])
    # The next layer's upload follows this one's, and ends after 1 + 10 + 10 ms.
    right = run(options + ",prefetch=true,accuracy=1", "0 0")
    assert (milliseconds(right), right.looked_ahead) == ([21 + 2], True)
    # The true expert waits behind the wrong one.
    wrong = run(options + ",prefetch=1,accuracy=0", "0 0")
    assert (milliseconds(wrong), wrong.wasted_prefetch_bytes, wrong.looked_ahead) == (
        [31 + 2],
        10 * MB,
        False,
    )


def test_fiddler_uploads_an_expert_only_for_many_tokens(run):
    options = "slots=0,evict=static,split=cheaper,upload_cost=3,overlap=false"
    result = run(options, "2", prompt=["0", "0", "0", "1"], **SLOW_RAM)
    assert (milliseconds(result), megabytes(result)) == ([1 + 5 + 10 + 2, 1 + 5], [10, 0])


def test_hybrimoe_balances_the_cpu_against_the_link(run):
    # The CPU takes two in the time of one upload, and the RAM is fast enough for both at once.
    result = run("slots=4,evict=halving,split=balanced,upload_cost=2", "012", ram_rate="100GB/s")
    assert (milliseconds(result), megabytes(result)) == ([pytest.approx(1 + 10 + 2, abs=0.2)], [10])


def test_every_combination_is_safe_and_within_its_pool(run):
    dice = random.Random(0)
    choices = {
        "slots": [0, 1, 3, 7, 12],
        "per_layer": ["true", "false"],
        "evict": ["lru", "lfu", "static", "belady", "aged", "halving"],
        "prefetch": [0, 0, 1, 2],
        "copy_back": ["true", "false"],
        "overlap": ["true", "false"],
    }

    def tokens(count):
        return [" ".join("".join(dice.sample("0123", 2)) for _ in range(3)) for _ in range(count)]

    for _ in range(150):
        options = [f"{name}={dice.choice(values)}" for name, values in choices.items()]
        options.append(
            dice.choice(["cpu_share=0", "cpu_share=0.4", "cpu_share=1", "split=balanced", "split=cheaper"])
        )
        run(",".join(options), *tokens(8), prompt=tokens(dice.choice([0, 5])))


def test_without_a_size_it_fills_the_memory_and_has_a_row_in_the_sweep(tmp_path):
    table = mixture_table(tmp_path / "table.csv", [10 * MB] * 2)
    options = {"routing": "uniform", "steps": 8, "memory": "55MB", **IDEAL}
    (row,) = [row for row in offsim.sweep(table, **options).rows if row.policy == "expert-cache"]
    assert row.fits
    assert 50 * MB <= row.peak_device_bytes <= 55 * MB
    assert "expert-cache" not in [
        row.policy for row in offsim.sweep(table, **IDEAL).rows
    ]  # no expert is idle


@pytest.mark.parametrize(("name", "budget"), [("qwen", 4000), ("gptoss", 2000)])
def test_a_published_point_is_reproduced_from_end_to_end(tmp_path, name, budget):
    trace = real_routing(f"{name}.route.csv.gz")
    table = mixture_table(tmp_path / "model.csv", expert_sizes(trace), experts=128)
    with real_routing(f"{name}-curve.csv").open() as curve:
        (row,) = [
            row for row in csv.DictReader(curve) if (row["policy"], row["budget_mib"]) == ("lru", str(budget))
        ]
    result = offsim.simulate(table, f"expert-cache:size={budget}MiB", routing=trace, gpu="ideal")
    assert result.expert_hit_rate * 100 == pytest.approx(float(row["hit_pct_decode"]), abs=0.5)
    assert sum(megabytes(result)) * MB / 2**20 == pytest.approx(float(row["read_mib"]), rel=0.005)
    assert result.hazards == []


def test_a_static_cache_fills_before_it_leaves_misses_to_the_cpu(run):
    result = run("slots=2,evict=static,split=cheaper,overlap=false", "0", "1", "2", "0", "1", **SLOW_RAM)
    assert (megabytes(result), result.expert_hit_rate) == ([10, 10, 0, 0, 0], pytest.approx(2 / 5))


def test_each_member_of_a_partly_resident_layer_is_a_hit_or_a_miss(tmp_path):
    table, routing = mixture_table(tmp_path / "table.csv"), routing_file(tmp_path / "routing.csv", "03", "23")
    # The attention and the first expert are read over the link.
    result = offsim.simulate(table, f"vllm:cpu_offload_gb={15 * MB}B", routing=routing, **IDEAL)
    assert result.expert_hit_rate == 3 / 4
