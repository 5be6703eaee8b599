"""Fused attention does about half of the work under a causal mask."""

import pytest
import torch
from torch.nn import functional

import offsim
from command_line import result
from record_helpers import Lambda

TOKENS, HEADS, WIDTH = 8192, 32, 128
DENSE_FLOPS = 4 * HEADS * TOKENS**2 * WIDTH
TILES = TOKENS // 128


@pytest.mark.parametrize(("is_causal", "share"), [(False, 1), (True, TILES * (TILES + 1) / 2 / TILES**2)])
def test_only_the_tiles_up_to_the_diagonal_take_time(is_causal, share, tmp_path):
    model = Lambda(lambda _, x: functional.scaled_dot_product_attention(x, x, x, is_causal=is_causal))
    with offsim.record(model) as recording:
        model(torch.empty(1, HEADS, TOKENS, WIDTH, dtype=torch.bfloat16, device="meta"))
    recording.save(path := tmp_path / "attention.json")
    assert result("show", path)["matmul_flops"] == DENSE_FLOPS  # as FlopCounterMode counts
    total = result("simulate", path, "--gpu", "ideal", "-s", "resident")["total_s"]
    assert total == pytest.approx(share * DENSE_FLOPS / 100e12, rel=1e-4)
