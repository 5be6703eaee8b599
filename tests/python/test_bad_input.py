"""Bad input is refused in one line, under a memory cap of 2 GB, and a failed write loses nothing."""

import gzip
import json
import resource
import subprocess

import pytest

from command_line import BINARY, ROOT

SAMPLES = ROOT / "tests/data/formats"
TABLE, RUN, RESULT = (SAMPLES / name for name in ("layers.csv", "run.json", "result.json"))
SIMULATE = ("simulate", TABLE, "-s", "prefetch")
FILE = object()
# Each place where a command reads a file, with a sample of what belongs there.
READERS = {
    "show": (("show", FILE), "workload.json"),
    "check": (("check", FILE, "-s", "resident"), "workload.json"),
    "machine": ((*SIMULATE, "--machine", FILE), "machine.json"),
    "plan": (("simulate", TABLE, "-s", FILE), "plan.json"),
    "import": (("import", FILE), "trace.json"),
    "export": (("export", FILE, "-o", "out.json"), "run.json"),
    "calibrate": (("calibrate", "--from", FILE), "trace.json"),
    "compare": (("compare", RESULT, FILE), "result.json"),
}


def limited(arguments, folder, limits):
    def apply():
        for kind, most in limits.items():
            resource.setrlimit(kind, (most, most))

    command = [BINARY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, preexec_fn=apply, check=False)


def refusal(arguments, folder, cap=resource.RLIMIT_AS):
    done = limited(arguments, folder, {cap: 2 * 10**9, resource.RLIMIT_CPU: 30})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


def refusal_of(content, reader, folder, name="input.json", **cap):
    (folder / name).write_bytes(content)
    return refusal([name if word is FILE else word for word in READERS[reader][0]], folder, **cap)


@pytest.mark.parametrize("reader", READERS)
def test_an_empty_cut_or_deeply_nested_file_is_refused_by_name(reader, tmp_path):
    sample = (SAMPLES / READERS[reader][1]).read_bytes()
    assert "empty" in refusal_of(b"", reader, tmp_path)
    assert "input.json" in refusal_of(sample[: len(sample) // 2], reader, tmp_path)
    assert "cut short" in refusal_of(gzip.compress(sample)[:-20], reader, tmp_path)
    assert "limit of 200" in refusal_of(b'{"a":' * 100_000, reader, tmp_path)


@pytest.mark.parametrize(
    ("reader", "head", "cap"),
    [
        ("import", b'{"traceEvents":[', resource.RLIMIT_AS),
        ("show", b'{"format":"offsim-workload",', resource.RLIMIT_AS),
        ("machine", b"{", resource.RLIMIT_DATA),
    ],
)
def test_a_gzip_bomb_is_refused_with_the_limit(reader, head, cap, tmp_path):
    nine_gib = gzip.compress(head) + gzip.compress(b" " * 2**24) * (9 * 64)
    assert "8 GiB" in refusal_of(nine_gib, reader, tmp_path, "input.json.gz", cap=cap)


def test_each_count_is_refused_beyond_a_million(tmp_path):
    rows = b"name,bytes,compute_ms\n" + b"a,1,1\n" * 1_000_001
    assert "limit of 1000000 rows" in refusal_of(rows, "show", tmp_path, "input.csv")
    workload = json.loads((SAMPLES / "workload.json").read_text())
    for key in ("modules", "tensors"):
        large = workload | {"components": [workload["components"][0] | {key: [0] * 1_000_001}]}
        assert "limit of 1000000 modules or tensors" in refusal_of(
            json.dumps(large).encode(), "show", tmp_path
        )
    assert "limit of 1000000" in refusal((*SIMULATE, "--steps", 1_000_001), tmp_path)
    sweep = ("sweep", TABLE, "-s", "prefetch:group=1..1000,depth=1..1001")
    assert "limit of 1,000,000 sweep points" in refusal(sweep, tmp_path)


@pytest.mark.parametrize("rows", [b"a,9e18,1\nb,9e18,1\n", b"a,1,9e12\nb,1,9e12\n"])
def test_a_sum_that_overflows_is_an_error(rows, tmp_path):
    (tmp_path / "t.csv").write_bytes(b"name,bytes,compute_ms\n" + rows)
    for command in (("simulate", "-s", "prefetch"), ("sweep",), ("plan", "--memory", "1GB")):
        assert "overflows 64 bits" in refusal((*command, "t.csv", "--gpu", "t4"), tmp_path)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (SIMULATE, "--steps --calls --link --memory --ram --pinned --resident-time --compute-scale"),
        (("plan", TABLE, "--memory", "2GB"), "--margin --target --frontier"),
        (("replay", TABLE, "-s", "prefetch"), "--scale --repeats"),
        (("compare", RESULT, RESULT), "--tolerance --measured-tolerance"),
    ],
)
def test_a_number_that_is_negative_nan_or_too_large_names_its_option(command, options, tmp_path):
    for option in options.split():
        for value in ("-1", "nan", "1e400", "1e"):
            assert option in refusal((*command, f"{option}={value}"), tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        (*SIMULATE, "--trace", "out.json"),
        (*SIMULATE, "--trace", "out.json.gz"),
        (*SIMULATE, "--trace", "out.sqlite"),
        (*SIMULATE, "-o", "out.json"),
        ("plan", TABLE, "--memory", "2GB", "-o", "out.json"),
        ("import", SAMPLES / "trace.json", "-o", "out.json"),
        ("export", RUN, "-o", "out.json"),
        ("calibrate", "--from", RUN, "-o", "out.json"),
        ("compare", RESULT, RESULT, "-o", "out.xml"),
    ],
    ids=lambda command: f"{command[0]} {command[-2]} {command[-1]}",
)
def test_a_failed_write_leaves_the_earlier_file_and_a_good_one_keeps_its_permissions(command, tmp_path):
    output = tmp_path / command[-1]
    output.write_text("earlier")
    output.chmod(0o600)
    done = limited(command, tmp_path, {resource.RLIMIT_FSIZE: 64})
    assert (done.returncode, "cannot write" in done.stderr) == (2, True), done.stderr
    assert (output.read_text(), list(tmp_path.iterdir())) == ("earlier", [output])

    assert limited(command, tmp_path, {}).returncode == 0
    assert output.stat().st_size > 64
    assert (output.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o600, [output])


@pytest.mark.parametrize(
    "command",
    [
        "simulate two-block -s prefetch --trace t.json",
        "simulate two-block -s prefetch -o run.json",
        "sweep two-block -s prefetch --trace t.sqlite",
        "replay two-block",
    ],
)
def test_a_timeline_that_would_fill_the_memory_is_refused(command, tmp_path):
    done = limited([*command.split(), "--steps", 1_000_000], tmp_path, {})
    assert (done.returncode, "limit of 10000000" in done.stderr) == (2, True), done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["slow.json", "models/Qwen.GGUF", "./my-model/", "../run.json.gz"])
def test_a_missing_file_is_not_taken_for_a_misspelt_model(name, tmp_path):
    assert refusal(["show", name], tmp_path) == f"offsim: {name}: no such file or folder\n"


def test_a_misspelt_model_with_a_dot_gets_a_suggestion(tmp_path):
    assert "did you mean flux-dev?" in refusal(["show", "flux.1-dev"], tmp_path)


def test_vram_leads_to_memory_and_not_to_ram(tmp_path):
    message = refusal([*SIMULATE, "--vram=8GiB"], tmp_path)
    assert "--memory" in message
    assert "--ram" not in message


def test_ram_in_powers_of_ten_gets_a_note(tmp_path):
    decimal, binary = (
        limited([*SIMULATE, "--gpu", "rtx-4070", "--ram", size], tmp_path, {}) for size in ("32GB", "32GiB")
    )
    assert (decimal.returncode, binary.returncode) == (0, 0)
    assert "--ram 32GB is only 29.8 GiB" in decimal.stderr
    assert "--ram" not in binary.stderr
