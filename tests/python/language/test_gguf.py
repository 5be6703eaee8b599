"""GGUF files as workloads. The real `gguf` package writes them, and the sizes are the real llama.cpp's."""

import json
import os
import struct

import gguf
import pytest

from command_line import ROOT, result, run
from gguf_architectures import CATALOG, SMALL, TIED
from gguf_files import (
    ATTENTION,
    DENSE,
    ENDS,
    HIDDEN,
    MIXTURE,
    ROUTED,
    dense_file,
    mixture_file,
    stored_bytes,
    tensors_of,
    write_gguf,
)

MIB = 2**20
PRINTED = 0.011 * MIB  # llama.cpp prints two sizes, each to a hundredth
REAL = json.loads((ROOT / "tests/data/llama_cpp_sizes.json").read_text())
LAYER = ATTENTION | DENSE


def bytes_of(layers, ends=ENDS, kind="F16"):
    return sum(stored_bytes(name, shape, kind) for name, shape in tensors_of(layers, ends).items())


def refusal(*arguments):
    done = run(*arguments)
    assert done.returncode == 2, done.stdout
    assert len(done.stderr.splitlines()) == 1
    return done.stderr


@pytest.mark.parametrize("name", SMALL | CATALOG)
def test_caches_and_mixes_have_the_sizes_that_llama_cpp_gives_them(name, tmp_path):
    (file,) = write_gguf(tmp_path / "model.gguf", **(SMALL | CATALOG)[name])
    schedule = f"llama-cpp:ctx_size={REAL['ctx_size']},ubatch_size={REAL['ubatch_size']}"
    for kind, size in REAL["models"][name]["cache_mib"].items():
        found = result("simulate", file, "--gpu", "ideal", "--kv-type", kind, "-s", schedule)
        assert found["kv_bytes"] == pytest.approx(size * MIB, abs=PRINTED)
    for mix, size in REAL["models"][name]["weight_mib"].items():
        if (name, mix) == ("latent attention", "mxfp4_moe"):
            size = 34.46  # at f5e6915c2; the older build takes every stack of matrices for experts
        assert result("show", file, "--weights", mix)["weight_bytes"] == pytest.approx(
            size * MIB, abs=PRINTED
        ), mix


@pytest.mark.parametrize("name", CATALOG)
def test_a_catalog_model_in_a_mix_has_the_size_of_its_file(name):
    for mix in ("q4_k_m", "q8_0", "q2_k"):
        size = REAL["models"][name]["weight_mib"][mix] * MIB
        assert result("show", name, "--weights", mix)["weight_bytes"] == pytest.approx(size, abs=PRINTED)


def test_every_type_of_the_gguf_package_has_its_size(tmp_path):
    for kind in gguf.GGMLQuantizationType:
        file = dense_file(tmp_path / f"{kind.name}.gguf", 1, kind=kind.name)
        assert result("show", file)["weight_bytes"] == bytes_of([LAYER], kind=kind.name)


def test_a_header_says_that_it_is_cut_off_and_answers_as_the_whole_file_does(tmp_path):
    file = mixture_file(tmp_path / "model.gguf")
    cut = result("simulate", file, "--gpu", "ideal", "-s", "llama-cpp:n_cpu_moe=2")
    os.truncate(file, 64 * MIB)
    whole = result("simulate", file, "--gpu", "ideal", "-s", "llama-cpp:n_cpu_moe=2")
    assert cut["total_s"] == whole["total_s"]
    assert ["cut off" in "".join(each["assumptions"]) for each in (cut, whole)] == [True, False]


def test_version_2_a_large_vocabulary_and_any_file_name_are_read(tmp_path):
    def add_vocabulary(writer):
        writer.add_token_list([f"token {n}" for n in range(50_000)])
        writer.add_token_scores([0.5] * 50_000)
        writer.add_array("general.nested", [[1, 2], [3]])
        writer.add_custom_alignment(64)

    file = dense_file(tmp_path / "sha256-0123", change=add_vocabulary)
    file.write_bytes(b"GGUF" + struct.pack("<I", 2) + file.read_bytes()[8:])
    assert result("show", file)["weight_bytes"] == bytes_of([LAYER] * 4)


def test_a_split_model_is_read_from_any_part_and_no_part_is_overwritten(tmp_path):
    parts = write_gguf(tmp_path / "model.gguf", "llama", [LAYER] * 4, split_max_tensors=15)
    assert len(parts) == 3
    assert {result("show", part)["weight_bytes"] for part in parts} == {bytes_of([LAYER] * 4)}
    assert str(parts[0]) in result("simulate", parts[2], "--gpu", "ideal", "-s", "llama-cpp")["flags"]
    before = parts[1].read_bytes()
    refusal("plan", parts[0], "--gpu", "ideal", "-o", parts[1])
    assert parts[1].read_bytes() == before
    parts[1].unlink()
    assert "part 2 of 3 is missing" in refusal("show", parts[0])
    assert "one of 3 parts" in refusal("show", parts[0].rename(tmp_path / "renamed.gguf"))


def test_layers_that_draft_tokens_and_an_image_encoder_are_not_read(tmp_path):
    plain = dense_file(tmp_path / "plain.gguf", 2)
    layers, ends = [LAYER] * 3, ENDS | {"v.blk.0.attn_q": (HIDDEN, HIDDEN)}
    (larger,) = write_gguf(tmp_path / "larger.gguf", "llama", layers, {"nextn_predict_layers": 1}, ends=ends)
    assert result("show", larger)["weight_bytes"] == bytes_of(layers, ends)
    one, other = (result("simulate", file, "--gpu", "ideal", "-s", "llama-cpp") for file in (plain, larger))
    assert (one["total_s"], one["peak_device_bytes"]) == (other["total_s"], other["peak_device_bytes"])


def test_a_layer_without_keys_may_have_no_heads(tmp_path):
    layers = [LAYER, DENSE, DENSE | {"attn_norm": (HIDDEN,), "attn_output": (HIDDEN, HIDDEN)}]
    heads = {"attention.head_count": [8, 0, 8], "attention.head_count_kv": [2, 0, 0]}
    (file,) = write_gguf(tmp_path / "model.gguf", "deci", layers, heads)
    found = result("simulate", file, "--gpu", "ideal", "--tokens", 200, "--steps", 56, "-s", "resident")
    assert found["kv_bytes"] == 256 * 512


def test_layers_that_share_a_cache_attend_but_keep_nothing(tmp_path):
    def simulated(shared):
        settings = {"attention.shared_kv_layers": shared}
        (file,) = write_gguf(tmp_path / "model.gguf", "gemma4", [LAYER] * 4, settings, ends=TIED)
        return result("simulate", file, "--gpu", "ideal", "--tokens", 8000, "--steps", 192, "-s", "resident")

    own, shared = simulated(0), simulated(3)
    assert (own["kv_bytes"], shared["kv_bytes"]) == (4 * 8192 * 512, 8192 * 512)
    assert shared["tokens_per_s"] == pytest.approx(own["tokens_per_s"], rel=1e-3)


@pytest.mark.parametrize(
    "schedule", ["accelerate-sequential", "diffusers:offload_type=leaf_level", "prefetch"]
)
def test_hooks_on_modules_find_every_weight(schedule, tmp_path):
    file = mixture_file(tmp_path / "model.gguf", ends=TIED)
    assert result("check", file, "-s", schedule)["safe"]


def test_a_file_that_ends_anywhere_in_its_header_is_refused(tmp_path):
    file = dense_file(tmp_path / "model.gguf", 1)
    whole = file.read_bytes()
    for length in [2, *range(4, len(whole), 53), len(whole) - 1]:
        file.write_bytes(whole[:length])
        assert "ends inside its GGUF header" in refusal("show", file)


def patched(data, after, offset, form, value):
    start = data.index(after) + len(after) + offset
    return data[:start] + struct.pack(form, value) + data[start + struct.calcsize(form) :]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"<!doctype html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: patched(data, b"GGUF", 0, "<I", 1), "version 1"),
        (lambda data: patched(data, b"GGUF", 0, ">I", 3), "big-endian"),
        (lambda data: patched(data, b"GGUF", 4, "<Q", 2**63), "tensors, above the limit"),
        (lambda data: patched(data, b"GGUF", 12, "<Q", 2**40), "keys, above the limit"),
        (lambda data: patched(data, b"GGUF", 20, "<Q", 2**40), "a key has"),
        (lambda data: patched(data, b"general.architecture", 0, "<I", 77), "unknown type 77"),
        (lambda data: patched(data, b"general.architecture", 4, "<Q", 2**64 - 1), "limit of 256 MiB"),
        (lambda data: patched(data, b"llama.block_count", 4, "<I", 100_000), "claims 100000 layers"),
        (lambda data: patched(data, b"llama.block_count", 4, "<I", 3), "no tensor of the layer blk.2"),
        (lambda data: patched(data, b"llama.block_count", 4, "<I", 1), "claims 1 layers"),
        (lambda data: patched(data, b"llama.block_count", 0, "<I", 6), "must be a count"),
        (lambda data: data.replace(b"embedding_length", b"embedding_lengtX"), 'embedding_length" is missing'),
        (lambda data: patched(data, b"token_embd.weight", 0, "<I", 9), "9 dimensions"),
        (lambda data: patched(data, b"token_embd.weight", 4, "<Q", 2**62), "more than 2^48 elements"),
        (lambda data: patched(data, b"token_embd.weight", 4, "<Q", 100), "no whole number of q4_k blocks"),
        (lambda data: patched(data, b"token_embd.weight", 20, "<I", 200), "unknown type 200"),
        (lambda data: patched(data, b"token_embd.weight", 24, "<Q", 3), "impossible offset"),
        (lambda data: patched(data, b"token_embd.weight", 24, "<Q", 4096), "overlaps"),
        (lambda data: data.replace(b"blk.1.attn_q.", b"blk.0.attn_q."), "appears twice"),
    ],
)
def test_a_damaged_file_is_refused_with_the_reason(damage, words, tmp_path):
    file = dense_file(tmp_path / "model.gguf", 2, kind="Q4_K")
    file.write_bytes(damage(file.read_bytes()))
    message = refusal("show", file)
    assert words in message
    assert "model.gguf" in message


@pytest.mark.parametrize(
    ("architecture", "layers", "settings", "ends", "words"),
    [
        ("flux", [], {"block_count": None}, {"img_in": (HIDDEN, 64)}, "with --weights"),
        ("clip", [], {}, {"v.blk.0.attn_q": (HIDDEN, HIDDEN)}, "mmproj"),
        ("bert", [LAYER], {"attention.causal": False}, ENDS, "not a language model that generates text"),
        ("llama", [], {}, {}, "no tensors"),
        ("llama", [{f"norm_{n}": (HIDDEN,) for n in range(513)}], {}, ENDS, "513 tensors in blk.0"),
        ("llama", [ATTENTION | {"ffn_down.0": (HIDDEN, HIDDEN)}], ROUTED, ENDS, "no longer loads"),
        ("llama", [ATTENTION | MIXTURE], ROUTED | {"expert_count": 16}, ENDS, "claims 16 experts"),
        ("llama", [ATTENTION | MIXTURE], ROUTED | {"expert_used_count": 9}, ENDS, "9 of 8 experts"),
        ("llama", [LAYER] * 3, {"attention.head_count_kv": [2, 2]}, ENDS, "for each layer"),
        ("llama", [LAYER], {"attention.head_count": 0}, ENDS, 'head_count" is missing or 0'),
        ("llama", [LAYER] * 2, {"attention.head_count_kv": [2, 0]}, ENDS, 'head_count_kv" is missing or 0'),
        ("llama", [LAYER], {"attention.head_count_kv": 16}, ENDS, "16 heads of keys, and only 8"),
        ("llama", [LAYER], {"attention.key_length": 0}, ENDS, 'key_length" is missing or 0'),
    ],
)
def test_a_file_that_llama_cpp_would_not_generate_from_is_refused(
    architecture, layers, settings, ends, words, tmp_path
):
    (file,) = write_gguf(tmp_path / "model.gguf", architecture, layers, settings, ends=ends)
    assert words in refusal("show", file)
