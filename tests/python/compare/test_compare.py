"""`offsim compare` on results and benchmark reports. The `table` has four blocks of 10 MB and 3 ms."""

import gzip
import itertools
import json
from xml.etree import ElementTree

import pytest

import offsim
from command_line import result, run

IDEAL = "--gpu", "ideal", "--link", "1GB/s", "--steps", 2


@pytest.fixture
def saved(tmp_path):
    numbers = itertools.count()

    def save(content):
        path = tmp_path / f"{next(numbers)}.json"
        path.write_text(json.dumps(content))
        return path

    return save


@pytest.fixture
def simulated(table, saved):
    """Saves the result for the table with one piece of its text replaced."""

    def simulate(*options, edit=("", ""), command="simulate", schedule="prefetch:depth=0"):
        edited = table.with_name("edited.csv")
        edited.write_text(table.read_text().replace(*edit))
        return saved(result(command, edited, "-s", schedule, *IDEAL, *options))

    return simulate


def changes(old, new, *options, status):
    findings = result("compare", old, new, *options, status=status)["findings"]
    return {each["metric"]: each for each in findings if each["verdict"] != "unchanged"}


def benchmarks(times, unit="ms", host="one", name="BM_step"):
    rows = [{"name": name, "run_name": name, "real_time": time, "time_unit": unit} for time in times]
    spread = {"name": f"{name}_cv", "run_name": name, "aggregate_name": "cv", "real_time": float("nan")}
    return {"context": {"host_name": host}, "benchmarks": [*rows, spread]}


@pytest.mark.parametrize("command", ["simulate", "sweep"])
def test_a_slower_layer_is_named_and_the_reverse_is_an_improvement(simulated, command):
    old, new = simulated(command=command), simulated(command=command, edit=("2,10MB,3", "2,10MB,8"))
    assert changes(old, old, status=0) == {}
    total = changes(old, new, status=1)["total_s"]
    assert (total["old"], total["new"]) == pytest.approx((2 * 4 * 0.013, 2 * (4 * 0.013 + 0.005)))
    assert total["layers"] == ["blocks.2"]
    assert changes(new, old, status=0)["total_s"]["verdict"] == "improvement"
    assert run("compare", new, old, "--fail-on-change").returncode == 1
    assert changes(old, new, "--tolerance", "10%", status=0) == {}  # 10 ms in 104


@pytest.mark.parametrize("command", ["simulate", "sweep"])
def test_one_more_byte_fails_whatever_the_tolerance(simulated, command):
    old, new = simulated(command=command), simulated(command=command, edit=("1,10MB", "1,10000001"))
    uploads = changes(old, new, "--tolerance", "50%", status=1)["h2d_bytes"]
    assert (uploads["new"] - uploads["old"], uploads["layers"]) == (2, ["blocks.1"])
    assert "blocks.1 +1 B" in run("compare", old, new).stdout


def test_host_waits_and_call_order_are_exact(simulated):
    waits = changes(simulated(schedule="prefetch"), simulated(schedule="prefetch:wait=host"), status=1)
    assert {f"blocks.{index}" for index in range(4)} <= set(waits["copy_waits"]["layers"])
    swapped = simulated(edit=("blocks.1,10MB,3\nblocks.2", "blocks.2,10MB,3\nblocks.1"))
    assert changes(simulated(), swapped, status=1)["call_order"]["layers"] == ["blocks.2", "blocks.1"]


def test_a_new_hazard_fails_though_another_has_gone(simulated, saved):
    safe = json.loads(simulated().read_text())
    old, new = (saved(safe | {"hazards": [{"kind": "reuse", "tensor": name}]}) for name in ("a.w", "b.w"))
    assert changes(old, new, status=1)["hazards"]["layers"] == ["b.w"]
    assert changes(old, saved(safe), status=0)["hazards"]["verdict"] == "improvement"


def test_ceasing_to_fit_fails_and_different_machines_are_a_warning(simulated):
    old, new = simulated("--memory", "1GB"), simulated("--memory", "1MB")
    assert list(changes(old, new, status=1)) == ["fits"]
    assert "warning: the machines differ: device_memory_bytes" in run("compare", old, new).stderr
    assert run("compare", old, old).stderr == ""


def test_compiling_by_blocks_under_hooks_adds_graph_breaks(simulated):
    old, new = (
        simulated("--compile", "regional", schedule=each)
        for each in ("resident", "diffusers:num_blocks_per_group=1")
    )
    breaks = changes(old, new, status=1)["graph_breaks"]
    assert (breaks["old"], breaks["new"]) == (0, 4)


def test_a_replay_is_judged_by_its_samples_with_the_stretch_taken_out(table, saved):
    replay = result("replay", table, *IDEAL, "--scale", 0.01, "--repeats", 2)
    assert len(replay["measured_samples_s"]) == 2
    replay |= {"predicted_s": 1, "measured_s": 1, "inconclusive": False}

    def timed(factor, stretch=1, **more):
        samples = [factor * (1 + index / 1000) for index in range(5)]
        return saved(replay | {"measured_samples_s": samples, "stretch": stretch} | more)

    assert list(changes(timed(1), timed(1.1), status=1)) == ["measured_s"]
    assert changes(timed(1), timed(1.5, measured_s=3), status=0)["measured_s"]["verdict"] == "inconclusive"
    assert changes(timed(1), timed(3, measured_s=3), status=1)["measured_s"]["verdict"] == "regression"
    disturbed = changes(timed(1), timed(1.5, inconclusive=True), status=0)
    assert disturbed["measured_s"]["verdict"] == "inconclusive"
    assert changes(timed(1), timed(2, stretch=2), status=0) == {}
    assert list(changes(timed(1), timed(1, outputs_match=False), status=1)) == ["outputs_match"]
    wrong = timed(1, outputs_match=False)
    assert list(changes(wrong, wrong, status=1)) == ["outputs_match"]
    untimed = timed(1, measured_s=None)
    assert run("compare", untimed, untimed).returncode == 2


def test_benchmarks_are_ranked_in_any_unit_and_noise_is_inconclusive(saved):
    old = saved(benchmarks([10.0, 10.1, 10.2, 10.3, 10.4]))
    slower = changes(old, saved(benchmarks([11200, 11300, 11400, 11500, 11600], unit="us")), status=1)
    assert slower["real_time"]["p_value"] == pytest.approx(2 / 252)  # two of the ways to choose 5 of 10
    assert len(slower["real_time"]["new_samples"]) == 5
    noisy = run("compare", old, saved(benchmarks([8, 9, 11.5, 13, 15], host="two")))
    assert (noisy.returncode, noisy.stdout.split()[:2]) == (1, ["BM_step", "inconclusive"])
    assert "machines differ: host_name was one and is two" in noisy.stderr
    failed = {"benchmarks": [{"name": "BM_step", "error_occurred": True, "error_message": "no device"}]}
    assert "no device" in changes(old, saved(failed), status=1)["errors"]["detail"]


def test_markdown_and_junit_hold_any_name(saved, tmp_path):
    name = 'BM<a&b>|"層"\x01'
    old, new = (saved(benchmarks(range(start, start + 5), name=name)) for start in (100, 200))
    assert run("compare", old, new, "-o", tmp_path / "r.md", "-o", tmp_path / "r.xml").returncode == 1
    assert (tmp_path / "r.xml").read_text() == run("compare", old, new, "--format", "junit").stdout
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == (str(len(suite.findall("testcase"))), "1")
    assert suite.find("testcase[failure]").get("classname") == 'BM<a&b>|"層" '
    row = (tmp_path / "r.md").read_text().splitlines()[-1]
    cells = [cell.strip() for cell in row.replace(r"\|", "").split("|")]
    assert (cells[1], *cells[3:6]) == ("regression", "102 ms", "202 ms", "+98.0%")


def test_folders_are_paired_by_name(simulated, tmp_path):
    for folder, names in ("old", "ab"), ("new", "bc"):
        (tmp_path / folder).mkdir()
        for name in names:
            simulated().rename(tmp_path / folder / f"{name}.json")
    old, new = tmp_path / "old", tmp_path / "new"
    found = changes(old, new, status=1)
    assert {key: each["subject"] for key, each in found.items()} == {"removed": "a", "added": "c"}
    (old / "a.json").unlink()
    assert list(changes(old, new, status=0)) == ["added"]
    assert run("compare", old, new, "--fail-on-change").returncode == 1
    (new / "c.json").write_text('{"total_s": NaN}')
    assert changes(old, new, status=1)["total_s"]["subject"] == "c"


def test_subfolders_are_compared_and_two_files_of_one_name_are_refused(tmp_path):
    for folder, total in ("old", 1), ("new", 2):
        (tmp_path / folder / "deep/er").mkdir(parents=True)
        (tmp_path / folder / "y.json").write_text('{"total_s": 1}')
        (tmp_path / folder / "deep/er/y.JSON").write_text(json.dumps({"total_s": total}))
    assert changes(tmp_path / "old", tmp_path / "new", status=1)["total_s"]["subject"] == "deep/er/y"
    (tmp_path / "new/y.json.gz").write_bytes(gzip.compress(b'{"total_s": 1}'))
    done = run("compare", tmp_path / "old", tmp_path / "new")
    assert (done.returncode, done.stdout) == (2, "")
    assert "y.json.gz" in done.stderr


@pytest.mark.parametrize("command", ["simulate", "sweep"])
@pytest.mark.parametrize("value", [float("inf"), float("nan"), None, "absent"])
def test_a_total_that_is_no_finite_number_fails_on_either_side(simulated, saved, command, value):
    good = simulated(command=command)
    content = json.loads(good.read_text())
    prediction = content["rows"][0] if command == "sweep" else content
    prediction["total_s"] = value
    if value == "absent":
        del prediction["total_s"]
    bad = saved(content)
    for pair in (good, bad), (bad, good), (bad, bad):
        assert changes(*pair, status=1)["total_s"]["verdict"] == "unusable"


@pytest.mark.parametrize("key", ["step_s", "peak_device_bytes", "fits", "hazards", "call_order"])
def test_a_figure_that_new_lacks_fails_and_one_that_old_lacks_does_not(simulated, saved, key):
    whole = simulated()
    part = saved({name: value for name, value in json.loads(whole.read_text()).items() if name != key})
    assert list(changes(whole, part, status=1)) == [key]
    assert changes(part, whole, status=0) == {}


@pytest.mark.parametrize("steps", [1, 6])
def test_simulated_run_files_are_judged_as_predictions(table, tmp_path, steps):
    def run_file(link):
        options = "--gpu", "ideal", "--link", link, "--steps", steps, "-o", tmp_path / "run.json"
        result("simulate", table, "-s", "prefetch:depth=0", *options)
        return (tmp_path / "run.json").rename(tmp_path / f"{link.removesuffix('/s')}.json")

    step = changes(run_file("1GB/s"), run_file("0.95GB/s"), status=1)["span_s_per_step"]
    assert (step["old"], step["new"]) == pytest.approx((4 * 0.013, 4 * (0.01 / 0.95 + 0.003)))
    assert all(row["time_s"] > 0 for row in result("show", tmp_path / "1GB.json")["step_times"])


def test_the_steps_of_a_simulated_pipeline_are_timed_as_the_simulator_times_them(tmp_path):
    paths = tmp_path / "old.json", tmp_path / "new.json"
    simulate = "simulate", "flux-dev", "--gpu", "h100", "--steps", 2, "-s", "resident", "--compute-scale"
    old, new = (result(*simulate, scale, "-o", path) for scale, path in zip((1, 3), paths, strict=True))
    vae = changes(*paths, status=1)["step_s of vae"]
    assert (vae["old"], vae["new"]) == pytest.approx([it["passes"][-1]["time_s"] for it in (old, new)])


def test_in_python_a_comparison_is_true_only_if_it_passed(saved):
    fast, slow = saved({"total_s": 1}), saved({"total_s": 2})
    assert offsim.compare(slow, fast)
    assert not offsim.compare(fast, slow)
    assert not offsim.compare(saved(benchmarks([100])), saved(benchmarks([130])))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({}, "", "cannot be compared"),
        ([1], "", "cannot be compared"),
        ({"total_s": -1}, "", "total_s is -1"),
        ({"format": "offsim-result", "version": 9}, "", "newer"),
        ({"format": "offsim-result", "version": 1}, "", "no figure to compare"),
        ({"benchmarks": []}, "", "no benchmark that ran"),
        ({"rows": []}, "", "rows is empty"),
        (benchmarks([1], name="other"), "", "in common"),
        ({"total_s": 1}, "", "two of one kind"),
        (benchmarks([1]), "--tolerance 2", "such as 2%"),
        (benchmarks([1]), "--format markdwn", "did you mean markdown"),
        (benchmarks([1]), "-o report.pdf", ".md"),
        (benchmarks([1]), "-o 0.json", "would replace the input"),
    ],
)
def test_bad_input_is_refused_and_never_passes(saved, tmp_path, content, options, message):
    done = run("compare", saved(benchmarks([1])), saved(content), *options.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
