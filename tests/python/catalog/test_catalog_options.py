"""Shapes, weight storage and repeated calls on the command line."""

import json
import sys

import pytest

from command_line import result, run

TOKENS, WIDTH, HIDDEN, LAYERS, WORDS = 8, 64, 128, 2, 100
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "vocab_size": WORDS,
}
# two-block's matrices, their rows, and its biases and norms.
MATRICES, ROWS, VECTORS = 26 * 1024 * 1024, (2 + 2 * (4 + 5)) * 1024, 28 * 1024


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OFFSIM_PYTHON", sys.executable)
    return tmp_path / "cache/offsim/recordings"


def test_a_config_is_recorded_once_and_then_read_from_the_cache(tmp_path, cache):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    first = result("show", tmp_path, "--tokens", TOKENS)
    matrices = LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * HIDDEN)
    logits = 2 * WORDS * WIDTH  # generate() wants those of the last token alone
    assert first["matmul_flops"] == 2 * TOKENS * matrices + logits + LAYERS * 4 * TOKENS * TOKENS * WIDTH
    [kept] = cache.iterdir()
    written = kept.stat().st_mtime_ns
    assert result("show", tmp_path / "config.json", "--tokens", TOKENS) == first
    assert [path.stat().st_mtime_ns for path in cache.iterdir()] == [written]


def test_only_a_new_shape_needs_python(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFSIM_PYTHON", str(tmp_path / "absent"))
    assert result("show", "sd15", "--height", 512, "--guidance") == result("show", "sd15")
    refused = run("show", "sd15", "--height", 768)
    assert refused.returncode == 3
    assert "OFFSIM_PYTHON" in refused.stderr


@pytest.mark.parametrize(
    ("storage", "matrix_bytes"),
    [
        ("bf16", 2 * MATRICES),
        ("fp8", MATRICES),
        ("int8", MATRICES + 2 * ROWS),
        ("4-bit", MATRICES // 2 + 4 * MATRICES // 64),
    ],
)
def test_weight_storage_sets_the_bytes_and_leaves_the_products(storage, matrix_bytes):
    stored, plain = result("show", "two-block", "--weights", storage), result("show", "two-block")
    assert stored["weight_bytes"] == matrix_bytes + 4 * VECTORS
    assert (stored["parameters"], stored["matmul_flops"]) == (plain["parameters"], plain["matmul_flops"])


def test_quantising_t5_spares_the_layers_that_transformers_spares():
    plain, stored = (
        result("show", "flux-dev/text_encoder_2", *options)["weight_bytes"]
        for options in ([], ["--weights", "4bit"])
    )
    quantised = 24 * (4 * 4096 * 4096 + 2 * 4096 * 10240)  # attention, wi_0 and wi_1, but not wo
    assert plain - stored == 2 * quantised - (quantised // 2 + 4 * quantised // 64)


def test_narrow_weights_copy_less_and_compute_longer():
    def predicted(schedule, storage):
        return result(
            "simulate",
            "flux-dev/transformer",
            "-s",
            schedule,
            "--gpu",
            "h100",
            "--steps",
            2,
            "--weights",
            storage,
        )

    assert predicted("resident", "fp8")["total_s"] > predicted("resident", "bf16")["total_s"]
    narrow, wide = (
        predicted("accelerate-sequential", each)["passes"][1]["h2d_bytes"] for each in ("fp8", "bf16")
    )
    assert narrow / wide == pytest.approx(0.5, abs=0.001)


def test_a_pipelines_vae_is_quantised_only_when_named():
    def sizes(*options):
        return {each["name"]: each["weight_bytes"] for each in result("show", "sd15", *options)["components"]}

    plain, every, named = sizes(), sizes("--weights", "fp8"), sizes("--weights", "vae=fp8")
    assert [name for name in plain if every[name] < plain[name]] == ["text_encoder", "unet"]
    assert [name for name in plain if named[name] < plain[name]] == ["vae"]


def test_a_sweep_has_the_rows_of_each_shape(table):
    common = table, "--gpu", "ideal", "--link", "1GB/s", "-s", "accelerate-sequential"
    swept = result("sweep", *common, "--weights", "bf16|fp8")
    rows = [(row["shape"], row["settings"]["weights"], row["total_s"]) for row in swept["rows"]]
    assert rows == [
        ("--weights fp8", "fp8", pytest.approx(4 * (0.005 + 0.003))),
        ("--weights bf16", "bf16", pytest.approx(4 * (0.010 + 0.003))),
    ]
    assert swept["skipped"] == []
    assert [shape["recommended"]["total_s"] for shape in swept["shapes"]] == [rows[1][2], rows[0][2]]


def test_a_step_with_guidance_is_two_of_wans_passes():
    def passes(name):
        return result("simulate", name, "-s", "resident", "--steps", 3)["steps"]

    assert (passes("wan-14b"), passes("wan-14b/transformer")) == (6, 3)


def test_only_the_first_call_uploads_what_then_stays(table):
    got = result(
        "simulate",
        table,
        "--gpu",
        "ideal",
        "--link",
        "1GB/s",
        "-s",
        "accelerate-model",
        "--steps",
        2,
        "--calls",
        3,
    )
    assert (got["first_call_s"], got["later_call_s"]) == pytest.approx((0.040 + 0.024, 0.024))
    assert got["total_s"] == pytest.approx(0.040 + 3 * 0.024)


def test_model_offload_empties_the_device_after_each_call_of_a_pipeline():
    passes = result("simulate", "sd15", "-s", "accelerate-model", "--steps", 1, "--calls", 2)["passes"]
    weights = result("show", "sd15")["weight_bytes"]
    for call in passes[:4], passes[4:]:
        assert sum(each["h2d_bytes"] for each in call) == sum(each["d2h_bytes"] for each in call) == weights


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "sd15", "--frames", 9], "sd15 has no --frames"),
        (["show", "sd15", "--height", 0], "--height"),
        (["show", "wan-14b", "--frames", 1_000_000], "--frames"),
        (["show", "sd15", "--height", "512|768"], "use `sweep`"),
        (["show", "sd15", "--guidance=maybe"], "--guidance"),
        (["show", "sd15", "--weights", "fp3"], "bf16, fp8, int8, 4bit"),
        (["show", "sd15", "--weights", "transformer=fp8"], "unet"),
        (["show", "sd15", "--calls", 1_000_000], "limit"),
        (["sweep", "sd15", "--batch", "4..2"], "empty"),
        (["sweep", "sd15", "--batch", "1..100", "--height", "1..100"], "limit of 1000 shapes"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_recorded(arguments, message, cache):
    refused = run(*arguments)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert message in refused.stderr
    assert not cache.exists()


def test_a_table_has_no_shape_to_change(table):
    refused = run("show", table, "--batch", 2)
    assert refused.returncode == 2
    assert "--batch cannot change" in refused.stderr
