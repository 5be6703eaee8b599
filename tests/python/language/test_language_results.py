"""The figures of a language model's run, and transformers' offloaded cache."""

import shlex
from unittest import mock

import pytest
import torch
from transformers import cache_utils

import offsim
from command_line import result, run
from tiny_decoders import generate, real_model

GPU, LINK = 1e12, 1e10  # of `ideal`
LLAMA_CACHE = 32 * 2 * 8 * 128 * 2  # bytes for each token
LLAMA_READS = 2 * (8_030_261_248 - 128_256 * 4096)  # all but the embedding


def llama(schedule, *more):
    return result("simulate", "llama-3-8b", "--gpu", "ideal", "--schedule", schedule, *more)


def test_the_rates_are_the_tokens_over_their_stages_time():
    found = llama("resident", "--steps", 100)
    prefill, decode = (stage["time_s"] for stage in found["stages"])
    assert found["first_token_s"] == prefill
    assert found["prompt_tokens_per_s"] == pytest.approx(512 / prefill)
    assert found["tokens_per_s"] == pytest.approx(100 / decode)
    assert found["tokens_per_s"] == pytest.approx(GPU / LLAMA_READS, rel=0.03)
    assert found["kv_bytes"] == 612 * LLAMA_CACHE
    assert found["expert_hit_rate"] is None


def test_a_model_that_generates_no_text_has_no_rates():
    found = result("simulate", "two-block", "--gpu", "ideal", "--schedule", "resident")
    assert [found[name] for name in ("tokens_per_s", "first_token_s", "kv_bytes")] == [None] * 3


def test_the_offloaded_cache_crosses_the_link_twice_for_each_token():
    found, resident = llama("offloaded-cache", "--steps", 2), llama("resident", "--steps", 2)
    last = found["passes"][-1]
    assert found["safe"]
    assert last["d2h_bytes"] == 514 * LLAMA_CACHE
    assert last["h2d_bytes"] == pytest.approx(513 * LLAMA_CACHE, rel=1e-3)
    # The copy back is on the compute stream, and the uploads run beside it.
    assert last["time_s"] == pytest.approx(
        resident["passes"][-1]["time_s"] + 514 * LLAMA_CACHE / LINK, rel=1e-3
    )
    saved = resident["stages"][1]["peak_allocated_bytes"] - found["stages"][1]["peak_allocated_bytes"]
    assert saved == pytest.approx(514 * LLAMA_CACHE * 29 / 32, rel=0.05)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_moe_text"])
def test_the_offloaded_cache_moves_what_transformers_moves(model_type, tmp_path):
    model = real_model(model_type)
    with offsim.record(model) as recording:
        generate(model, 12, 2)
    recording.save(tmp_path / "model.json")
    found = result("simulate", tmp_path / "model.json", "--gpu", "ideal", "--schedule", "offloaded-cache")
    assert found["safe"] or model_type != "llama"

    moved = {"d2h_bytes": 0, "h2d_bytes": 0}
    on_host = set()

    def offload(layer):
        on_host.add(id(layer))
        moved["d2h_bytes"] += layer.keys.nbytes + layer.values.nbytes

    def prefetch(layer):
        if id(layer) in on_host:
            on_host.remove(id(layer))
            moved["h2d_bytes"] += layer.keys.nbytes + layer.values.nbytes

    with (
        mock.patch.multiple(cache_utils.CacheLayerMixin, offload=offload, prefetch=prefetch),
        mock.patch.object(torch, "Stream", mock.MagicMock),
        mock.patch.object(torch.cuda, "default_stream", mock.MagicMock()),
    ):
        exec(found["python"].replace('.to("cuda")', ""), {"model": model})
        generate(model, 12, 2)
    assert moved["d2h_bytes"] > 0
    assert {name: found["counts"][name] for name in moved} == moved


def test_a_sweep_of_a_gguf_model_ends_in_flags_for_llama_server():
    options = "qwen3-30b-a3b", "--weights", "q4_k_m", "--gpu", "rtx-4070", "--tokens", 600, "--steps", 16
    found = result("sweep", *options)
    assert shlex.split(found["recommended"]["flags"])[0] == "llama-server"
    assert not any(row["python"] for row in found["rows"])
    usable = [row for row in found["rows"] if row["fits"] and row["safe"]]
    assert max(row["tokens_per_s"] for row in usable) <= found["bound"]["tokens_per_s"]
    assert min(row["first_token_s"] for row in usable) >= found["bound"]["first_token_s"]
    text = " ".join(run("sweep", *options).stdout.split())
    share = found["recommended"]["tokens_per_s"] / found["bound"]["tokens_per_s"]
    assert f"That is {share:.0%} of the most that this computer could do" in text
