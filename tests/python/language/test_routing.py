"""Routing from files, on fused experts, and in a Python policy."""

import gzip
import json

import pytest

import offsim
from command_line import ROOT, run
from expert_helpers import IDEAL, MB, megabytes, milliseconds, mixture_table, real_routing, routing_file

CLEAN = "step,layer,expert\n0,0,1\n0,1,2\n1,0,1\n1,1,3\n"
QWEN = {"weights": "q8_0", "tokens": 8}
QWEN_EXPERT = 3 * 2048 * 768 * 34 // 32  # three matrices, in blocks of 32 weights and 34 bytes


@pytest.fixture
def table(tmp_path):
    return mixture_table(tmp_path / "table.csv", [10 * MB] * 2)


@pytest.fixture
def qwen_routing(tmp_path):
    """Four tokens that take two experts in each of 48 layers, one of them the same throughout."""
    return routing_file(
        tmp_path / "qwen.csv", *(" ".join([chosen] * 48) for chosen in ("01", "02", "03", "01"))
    )


def uploads(table, routing, **options):
    return megabytes(offsim.simulate(table, "expert-cache:slots=8", routing=routing, **IDEAL, **options))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        gzip.compress(CLEAN.encode()),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-16"),
        b"# trace v1\n# layer=0 bytes=5\n"
        b"Expert,weight,Layer,Step\n3,.5,7,21\n1,.5,3,20\n1.0,.5,3,21\n2,.5,7,20\n",
        b'{"meta": {}}\n{"step": 0, "routed": {"0": [1], "1": [2]}}\n'
        b'{"step": 1, "routed": {"0": [1], "1": [3]}}\n',
        b'# title\r{"Step": 0, "Routed": {"0": [1], "1": [2]}}\r{"Step": 1, "Routed": {"0": [1], "1": [3]}}',
        "".join(
            json.dumps(dict(zip(("step", "layer", "expert"), row, strict=True))) + "\n"
            for row in [(0, 0, 1), (0, 1, 2), (1, 0, 1), (1, 1, 3)]
        ).encode(),
    ],
    ids=["clean", "gzipped", "spreadsheet", "other-order", "json-lines", "typed-lines", "lines-of-rows"],
)
def test_a_file_gives_the_run_however_it_is_saved(table, tmp_path, content):
    path = tmp_path / "My Routing, 1"
    path.write_bytes(content)
    assert uploads(table, path) == [20, 10]
    assert uploads(table, path, steps=1) == [20]
    assert uploads(table, path, calls=2) == [20, 10, 0, 0]


def test_a_prompt_is_one_pass_that_warms_the_cache_and_is_not_counted(table, tmp_path):
    routing = routing_file(tmp_path / "routing.csv", "0 3", prompt=["0 1", "1 1"])
    result = offsim.simulate(table, "expert-cache:slots=8", routing=routing, **IDEAL)
    assert (megabytes(result), result.expert_hit_rate) == ([30, 10], 0.5)
    tokens = [("prefill", 0, 1), (0, 1, 1), (1, 0, 3)]
    lines = [{"phase": p, "step": n, "routed": {"0": [a], "1": [b]}} for n, (p, a, b) in enumerate(tokens)]
    routing.write_text("\n".join(map(json.dumps, lines)))
    assert uploads(table, routing) == [30, 10]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, ("--steps", 3), "holds the routing of 2 steps"),
        (CLEAN, ("--top-k", 2), "--top-k contradicts"),
        (CLEAN + "2,0,1\n", (), "step 2 has no expert for layer 1"),
        (CLEAN + "0,2,1\n1,2,1\n", (), "routes 3 layer(s), but table has 2"),
        (CLEAN + "1,1,4\n", (), "expert 4 of layers.1.experts, which has experts 0 to 3"),
        (CLEAN + "1,1,x\n", (), "routing.csv:6: expert"),
        (CLEAN + "1,1,-1\n", (), "routing.csv:6: expert"),
        ("step,layer,expert\n", (), "holds no decoded token"),
        ("step,layer\n0,0\n", (), "the header lacks expert"),
        ('[{"step": 0, "routed": {"0": [1], "1": [2]}}]', (), "each of its objects on a line"),
        (CLEAN + "0,0,1\n0,1,0\n", (), "step 0 chooses expert 1 of layer 0 twice"),
        ("step,layer,expert,phase\n0,0,1,warm\n", (), "write 0 or prefill for the prompt"),
        ("step,layer,expert\n" + "".join(f"0,{n},0\n" for n in range(4097)), (), "limit of 4096 layers"),
        ("step,layer,expert,phase\n" + "".join(f"{n},{n},0,0\n" for n in range(9)), (), "has no expert"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_file_that_does_not_fit_says_why(table, tmp_path, content, options, message):
    (tmp_path / "routing.csv").write_text(content)
    done = run("simulate", table, "-s", "resident", "--routing", tmp_path / "routing.csv", *options)
    assert done.returncode == 2
    assert message in done.stderr


def test_no_output_replaces_the_routing(table, tmp_path):
    path = tmp_path / "routing.csv"
    path.write_text(CLEAN)
    assert run("simulate", table, "-s", "resident", "--routing", path, "--report", path).returncode == 2
    assert path.read_text() == CLEAN


def test_a_recording_of_lists_lends_its_routing(tmp_path):
    modules = [
        {"name": "", "class": "Mixture", "kind": "other", "children": [1], "tensors": []},
        {"name": "experts", "class": "ModuleList", "kind": "list", "children": [2, 3], "tensors": []},
        *(
            {"name": f"experts.{n}", "class": "E", "kind": "other", "children": [], "tensors": []}
            for n in "01"
        ),
    ]
    passes = [
        {"entry": "forward", "steps": [["enter", 0], ["enter", member], ["exit", member], ["exit", 0]]}
        for member in (2, 3)
    ]
    content = {"format": "offsim-workload", "version": 1, "name": "m", "description": "", "pipeline": ""} | {
        "recorded_on": "cpu",
        "libraries": {},
        "components": [{"name": "model", "modules": modules, "tensors": [], "kernels": [], "passes": passes}],
        "stages": [{"name": "model", "component": 0, "passes": [[1, 2], [0, 1]]}],
    }
    table, recording = mixture_table(tmp_path / "table.csv"), tmp_path / "recording.json"
    recording.write_text(json.dumps(content))
    assert uploads(table, recording) == [10, 0, 10]
    recording.write_text(json.dumps(content | {"assumptions": ["Expert routing is assumed, not recorded."]}))
    with pytest.raises(offsim.InputError, match="holds no real routing"):
        uploads(table, recording)


def test_drawn_runs_may_be_long(table):
    for drawn in ({"routing": "realistic"}, {"cache_hit_rate": 0.5}):
        result = offsim.simulate(table, "resident", steps=5000, samples=1, **drawn, **IDEAL)
        assert len(milliseconds(result)) == 5000


def test_fused_experts_upload_their_misses_and_nothing_else(qwen_routing):
    result = offsim.simulate("qwen3-30b-a3b", "expert-cache:slots=144", routing=qwen_routing, **QWEN, **IDEAL)
    # With three slots to a layer, expert 1 has gone by the last token. The drawn prompt leaves nothing.
    assert megabytes(result)[1:] == [48 * misses * QWEN_EXPERT / MB for misses in (2, 1, 1, 1)]
    assert (result.expert_hit_rate, result.hazards) == (3 / 8, [])
    assert any("top-k of 8" in sentence for sentence in result.assumptions)


@pytest.mark.parametrize(("weights", "expert"), [("q8_0", QWEN_EXPERT), (None, 3 * 2048 * 768 * 2)])
def test_another_top_k_changes_what_a_token_reads(qwen_routing, weights, expert):
    def step(**options):
        return offsim.simulate(
            "qwen3-30b-a3b", "resident", weights=weights, steps=4, gpu="ideal", **options
        ).step_s

    saved = 48 * (8 - 2) * expert / 1e12
    assert step() - step(routing=qwen_routing) == pytest.approx(saved, rel=0.02)
    assert step(routing="uniform", top_k=2, samples=1) == pytest.approx(step(routing=qwen_routing))


def test_default_draws_are_sampled_only_on_request_and_follow_the_seed():
    model = offsim.load("qwen3-30b-a3b", steps=8, **QWEN)

    def simulate(**options):
        return offsim.simulate(model, "expert-cache:slots=600", gpu="ideal", **options).to_dict()

    first, sampled = simulate(), simulate(samples=2)
    assert not first.get("sampling")
    runs = [each["total_s"] for each in sampled["sampling"]["runs"]]
    assert runs == [first["total_s"], simulate(seed=1)["total_s"]]
    assert runs[0] != runs[1]


def test_a_trace_brings_its_prompt_to_the_real_model():
    trace = real_routing("qwen.route.csv.gz")
    options = {"weights": "q4_k_m", "routing": trace, "gpu": "ideal"}
    result = offsim.simulate("qwen3-30b-a3b", "expert-cache:size=4000MiB", **options)
    assert result.expert_hit_rate == pytest.approx(0.803, abs=0.005)  # published
    assert result.prompt_tokens_per_s * result.first_token_s == pytest.approx(28)


class OnDemand(offsim.Policy):
    granularity = "expert"

    def enter(self, unit):
        self.upload(unit)
        self.wait(unit)

    def leave(self, unit):
        self.drop(unit)


class OddOnesOnCpu(offsim.Policy):
    granularity = "expert"

    def route(self, chosen):
        for unit, tokens in chosen.items():
            if unit.expert % 2 and tokens == 1:
                self.run_on_cpu(unit)
            else:
                self.upload(unit)
                self.wait(unit)


def test_a_policy_moves_fused_experts_one_by_one(qwen_routing):
    result = offsim.simulate("qwen3-30b-a3b", OnDemand(), routing=qwen_routing, **QWEN, **IDEAL)
    assert megabytes(result)[1:] == [48 * 2 * QWEN_EXPERT / MB] * 4
    assert (result.hazards, result.looked_ahead) == ([], False)


def test_a_policy_sees_the_choice_and_sends_experts_to_the_cpu(table, tmp_path):
    routing = routing_file(tmp_path / "routing.csv", "1 0", "1 0", prompt=["3 2", "3 2"])
    result = offsim.simulate(table, OddOnesOnCpu(), routing=routing, ram_rate="2GB/s", **IDEAL)
    assert milliseconds(result) == [13 + 13, (1 + 5) + 13, (1 + 5) + 3]
    assert (result.hazards, result.peak_device_bytes) == ([], (10 + 30) * MB)


def test_a_policys_mistakes_on_fused_experts_are_found_on_any_path():
    class NeverWaits(OnDemand):
        def enter(self, unit):
            self.upload(unit)

    class ForgetsOne(OnDemand):
        def enter(self, unit):
            if (unit.layer, unit.expert) != (5, 7):
                super().enter(unit)

    class TooLate(OnDemand):
        def enter(self, unit):
            self.run_on_cpu(unit)

    model = offsim.load("mixtral-8x7b", weights="q8_0", tokens=1, steps=1, routing="zipf:30")
    assert offsim.check(model, OnDemand()).safe
    assert "unwaited" in {hazard.kind for hazard in offsim.check(model, NeverWaits()).hazards}
    assert {hazard.kind for hazard in offsim.check(model, ForgetsOne()).hazards} == {"absent"}
    with pytest.raises(ValueError, match="call it in route"):
        offsim.check(model, TooLate())


def test_the_example_admits_an_expert_at_its_second_use(table, tmp_path):
    routing = routing_file(tmp_path / "routing.csv", "0 0", "0 1", "0 1", "0 0")
    schedule = f"{ROOT}/docs/examples/second_use.py:SecondUse:slots=2"
    result = offsim.simulate(table, schedule, routing=routing, **IDEAL)
    assert (megabytes(result), result.hazards) == ([0, 10, 10, 10], [])
