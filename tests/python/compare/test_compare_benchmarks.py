"""`offsim compare` on Google Benchmark's reports: real ones from tests/compare/sample, and older forms."""

import json
import subprocess
from xml.etree import ElementTree

import pytest

from command_line import BINARY, result, run

LOOP = "loop/100/iterations:1/manual_time"
REPEATED = "--benchmark_repetitions=3"
FORMS = {
    "once": (),
    "repeated": (REPEATED,),
    "aggregates": (REPEATED, "--benchmark_report_aggregates_only=true"),
}


def measure(path, *options, **environment):
    command = [BINARY.with_name("sample_benchmarks"), f"--benchmark_out={path}", *options]
    subprocess.run(command, env=environment, capture_output=True, check=True)
    return path


def verdicts(old, new, status):
    findings = result("compare", old, new, status=status)["findings"]
    return {each["subject"]: each["verdict"] for each in findings if each["verdict"] != "unchanged"}


@pytest.fixture
def reports(tmp_path):
    def save(*sides):
        paths = tmp_path / "old.json", tmp_path / "new.json"
        for path, rows in zip(paths, sides, strict=True):
            path.write_text(json.dumps({"benchmarks": rows}))
        return paths

    return save


def rows(name, *times, **more):
    return [{"name": name, "real_time": time, **more} for time in times]


@pytest.mark.parametrize("form", FORMS)
def test_a_real_report_has_one_time_for_each_benchmark(tmp_path, form):
    old = measure(tmp_path / "old.json", *FORMS["repeated"])
    findings = result("compare", old, measure(tmp_path / "new.json", *FORMS[form]))["findings"]
    times = {each["subject"].replace("/iterations:1/manual_time", ""): each["new"] for each in findings}
    expected = {"loop/100": 101e-6, "loop/100 (2)": 101e-6, "steady/10": 10.1e-6, "steady/80": 80.8e-6}
    assert times == pytest.approx(expected, rel=0.011)
    assert {each["verdict"] for each in findings} == {"unchanged"}


@pytest.mark.parametrize(("form", "slowdown"), [("once", "2"), ("repeated", "1.2"), ("aggregates", "1.2")])
def test_a_real_slowdown_or_failure_is_a_regression(tmp_path, form, slowdown):
    old = measure(tmp_path / "old.json", *FORMS[form])
    slow = measure(tmp_path / "slow.json", *FORMS[form], SLOWDOWN=slowdown)
    assert verdicts(old, slow, 1) == {LOOP: "regression"}
    assert verdicts(slow, old, 0) == {LOOP: "improvement"}
    failed = measure(tmp_path / "failed.json", *FORMS[form], FAIL="1")
    assert verdicts(old, failed, 1) == {LOOP: "regression"}
    assert verdicts(failed, failed, 1) == {LOOP: "unusable"}
    assert verdicts(failed, old, 0) == {LOOP: "improvement"}


def test_many_benchmarks_three_times_slower_fail_though_one_sample_overlaps(reports):
    def side(*times):
        return [row for index in range(20) for row in rows(f"B{index}", *times)]

    found = verdicts(*reports(side(100, 101, 102, 103, 104), side(103.5, 300, 301, 302, 303)), 1)
    assert list(found.values()) == ["regression"] * 20


def test_aggregates_marked_only_by_their_names_are_no_benchmarks(reports):
    def side(spread):
        statistics = rows("copy_mean", 100) + rows("copy_median", 100) + rows("copy_stddev", spread)
        return rows("copy", 99, 100, 101) + statistics + rows("running_mean", 7) + [{"name": "copy_BigO"}]

    findings = result("compare", *reports(side(1), side(5)))["findings"]
    assert [each["subject"] for each in findings] == ["copy", "running_mean"]


FAILING = {"error_occurred": True, "error_message": "no device"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (rows("B", 1), []),
        (rows("B", 1), rows("B", 0, skipped=True, skip_message="no device")),
        (rows("B", 0, skipped=True), rows("B", 0, skipped=True)),
        (rows("B", 1), rows("renamed", 0, **FAILING)),
        ([], rows("B", 0, **FAILING)),
        (rows("B", 1, 1), rows("B", 1) + rows("B", 0, **FAILING)),
        (rows("B", 1, 1, 1), rows("B", 1, float("nan"), 1)),
        (rows("B", float("inf")), rows("B", 1)),
        ([], rows("B", float("inf"))),
        (rows("B", 1), [{"name": "B"}]),
    ],
)
def test_a_benchmark_without_a_time_fails_beside_one_that_is_unchanged(reports, before, after):
    found = verdicts(*reports(rows("A", 1) + before, rows("A", 1) + after), 1)
    assert {"unusable", "regression"} & set(found.values())
    assert "A" not in found


def test_no_report_passes_when_nothing_could_be_judged(reports):
    paths = reports(rows("A", 100), rows("A", 130))
    found = result("compare", *paths, status=1)
    assert (found["verdict"], found["passed"]) == ("inconclusive", False)
    printed = {form: run("compare", *paths, "--format", form) for form in ("text", "markdown", "junit")}
    for done in printed.values():
        assert done.returncode == 1
        assert "no figure could be judged" in done.stdout
        assert "Passed" not in done.stdout
    suite = ElementTree.fromstring(printed["junit"].stdout).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("2", "1", "1")
    assert (len(suite.findall("testcase")), len(suite.findall("testcase/failure"))) == (2, 1)
    beside = reports(rows("A", 100) + rows("B", 100), rows("A", 130) + rows("B", 101))
    assert verdicts(*beside, 0) == {"A": "inconclusive"}


def test_a_name_makes_no_emphasis_or_link_in_markdown(reports):
    name = "BM_a __init__ https://a.example www.a.example [b](c)"
    printed = run("compare", *reports(rows(name, 1), rows(name, 2)), "--format", "markdown").stdout
    assert r"BM_a \_\_init\_\_ https\://a.example www\.a.example \[b](c)" in printed
