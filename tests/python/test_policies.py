"""Policies in Python. Expected times are worked out by hand, on the ideal machine."""

import dataclasses
import functools
import json
import multiprocessing
import pickle
import random
import subprocess
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest

import offsim
from command_line import BINARY, ROOT, result, run
from layer_tables import write_table

EXAMPLES = ROOT / "docs/examples"
IDEAL = {"gpu": "ideal", "link": "1GB/s"}  # a block of the table takes 10 ms to copy, and 3 ms to run


class Ahead(offsim.Policy):
    def __init__(self, depth=1):
        self.depth = depth

    def enter(self, unit):
        self.upload(unit)
        self.wait(unit)
        for later in self.units[unit.index + 1 : unit.index + 1 + self.depth]:
            self.upload(later)

    def leave(self, unit):
        self.drop(unit)


def test_one_ahead_hides_all_but_the_last_kernel(table):
    prediction = offsim.simulate(table, Ahead(), steps=3, **IDEAL)
    assert prediction.total_s == pytest.approx(3 * (4 * 0.010 + 0.003))
    assert (prediction.safe, prediction.looked_ahead, prediction.peak_device_bytes) == (
        True,
        False,
        20_000_000,
    )
    assert (prediction.policy, prediction.schedule) == ("Ahead", "Ahead:depth=1")


def test_the_example_in_python_has_the_timeline_of_its_twin_in_cpp(tmp_path):
    flux = ("simulate", "flux-dev/transformer", "--steps", "3", "--gpu", "rtx-4090", "--trace")
    twin = BINARY.with_name("offsim_with_own_policy")
    subprocess.run([twin, *flux, tmp_path / "cpp.json", "-s", "one-ahead"], check=True)
    assert run(*flux, tmp_path / "python.json", "-s", f"{EXAMPLES}/one_ahead.py:OneAhead").returncode == 0
    cpp, python = (
        json.loads((tmp_path / it).read_text())["traceEvents"] for it in ("cpp.json", "python.json")
    )
    assert len(cpp) > 3 * 1000
    assert [it for it in python if it["ph"] != "M"] == [it for it in cpp if it["ph"] != "M"]


def test_the_serial_block_swap_pays_for_both_copies(tmp_path):
    """ComfyUI-WanVideoWrapper issue 1375: 37 of 40 blocks take 0.26 s up, 0.58 s to run, 0.12 s back."""
    blocks = write_table(tmp_path / "blocks.csv", [(f"blocks.{index}", "351MB", 580) for index in range(40)])
    machine = {"format": "offsim-machine", "version": 1, "base": "ideal"}
    machine |= {"pinned_upload_bytes_per_s": 1.35e9, "pinned_download_bytes_per_s": 2.925e9}
    (path := tmp_path / "machine.json").write_text(json.dumps(machine))
    swap = f"{EXAMPLES}/block_swap.py:BlockSwap:swapped=37"
    assert offsim.simulate(blocks, swap, machine=path).total_s == pytest.approx(
        40 * 0.58 + 37 * (0.26 + 0.12)
    )
    prediction = result("simulate", blocks, "-s", swap, "--gpu", "ideal", "--link", "1.35GB/s")
    assert (prediction["total_s"], prediction["safe"]) == (pytest.approx(40 * 0.58 + 37 * 2 * 0.26), True)


@pytest.mark.parametrize("seed", range(5))
def test_belady_uploads_as_little_as_any_eviction_can(seed, tmp_path):
    calls = random.Random(seed).choices(range(5), k=14)
    table = write_table(tmp_path / "experts.csv", [(f"experts.{index}", 100, 1) for index in calls])

    @functools.cache
    def fewest(at, cached):
        if at == 2 * len(calls):
            return 0
        expert = calls[at % len(calls)]
        if expert in cached:
            return fewest(at + 1, cached)
        kept = [cached] if len(cached) < 3 else [cached - {victim} for victim in cached]
        return 1 + min(fewest(at + 1, others | {expert}) for others in kept)

    prediction = offsim.simulate(table, f"{EXAMPLES}/belady.py:Belady:slots=3", steps=2, **IDEAL)
    assert prediction.counts.h2d_bytes == 100 * fewest(0, frozenset())
    assert (prediction.safe, prediction.looked_ahead) == (True, True)


class Forgetful(offsim.Policy):
    def __init__(self, uploads):
        self.uploads = uploads

    def enter(self, unit):
        self.upload(unit) if self.uploads else self.wait(unit)


@pytest.mark.parametrize(("uploads", "kind"), [(True, "unwaited"), (False, "absent")])
def test_a_call_left_out_is_a_hazard_that_names_the_unit(table, uploads, kind):
    hazard = offsim.check(table, Forgetful(uploads)).hazards[0]
    assert (hazard.kind, hazard.module) == (kind, "blocks.0")


class Erratic(offsim.Policy):
    """Makes any move on any stream, and then what the unit needs."""

    granularity = "leaf"

    def __init__(self, seed):
        self.random = random.Random(seed)

    def leave(self, unit):
        for other in self.random.choices(self.units, k=3):
            how = {"stream": self.random.randrange(3), "blocking": self.random.random() < 0.3}
            move = self.random.choice([self.upload, self.upload, self.copy_back, self.drop, self.wait])
            move(other, **how if move in (self.upload, self.copy_back) else {})

    def enter(self, unit):
        self.leave(unit)
        self.upload(unit, stream=self.random.randrange(3))
        self.wait(unit)


def test_a_policy_that_uploads_and_waits_cannot_race_whatever_else_it_does(table):
    rows = offsim.sweep(table, [Erratic(seed) for seed in range(200)], steps=6, gpu="t4").rows
    assert (len(rows), [row.hazards for row in rows if not row.safe]) == (200, [])
    assert offsim.replay(table, Erratic(0), steps=3, scale=0.01, repeats=1, **IDEAL).outputs_match


class Counting(Ahead):
    """Keeps the first block in every seventh pass only."""

    passes = 0

    def leave(self, unit):
        self.passes += unit.index == 0
        if unit.index > 0 or self.passes % 7 != 0:
            self.drop(unit)


class DescribedCounting(Counting):
    def state_key(self):
        return self.passes % 7


@pytest.mark.parametrize("policy", [Counting(), DescribedCounting()])
def test_state_in_self_is_followed_through_every_pass_and_each_run_starts_afresh(table, policy):
    expected = [30_000_000 if step % 7 == 0 and step else 40_000_000 for step in range(50)]
    for _ in range(2):
        assert [it.h2d_bytes for it in offsim.simulate(table, policy, steps=50, **IDEAL).passes] == expected
    assert policy.passes == 0


def test_only_a_policy_with_a_state_key_is_spared_its_steady_passes(table):
    entered = []

    class Watched(Ahead):
        def leave(self, unit):
            entered.append(unit)
            self.drop(unit)

    class Stateless(Watched):
        def state_key(self):
            return ()

    for policy, passes in (Watched(), 100), (Stateless(), 1):
        entered.clear()
        assert offsim.simulate(table, policy, steps=100, **IDEAL).total_s == pytest.approx(4.3)
        assert len(entered) == 4 * passes


class Broken(offsim.Policy):
    def __init__(self, mistake):
        self.mistake = mistake

    def enter(self, unit):
        self.mistake(self, unit)


@pytest.mark.parametrize(
    "function", [offsim.simulate, offsim.sweep, offsim.check, offsim.study, offsim.timeline]
)
@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda self, unit: self.units[unit.index + 9], IndexError),
        (lambda self, unit: self.upload("blocks.0"), TypeError),
        (lambda self, unit: self.upload(dataclasses.replace(unit, index=99)), TypeError),
        (lambda self, unit: self.upload(unit, stream=-1), ValueError),
        (lambda self, unit: self.uplaod(unit), AttributeError),
        (lambda self, unit: self.enter(unit), RecursionError),
    ],
)
def test_a_mistake_raises_with_its_own_traceback(table, function, mistake, error):
    with pytest.raises(error) as caught:
        function(table, Broken(mistake), gpu="ideal")
    assert "enter" in [frame.name for frame in traceback.extract_tb(caught.tb)]


def test_the_command_shows_a_policys_traceback_and_guards_its_file(table, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "import offsim\nclass Mine(offsim.Policy):\n    def enter(self, unit):\n        1 / 0\n"
    )
    for schedule, more, said in [
        (f"{file}:Mine", (), 'mine.py", line 4, in enter'),
        (f"{file}:Mien", (), "with one of: Mine"),
        (f"{tmp_path}/absent.py:Mine", (), "no such file"),
        (f"{file}:Mine", ("-o", file), "would replace the input"),
    ]:
        done = run("simulate", table, "-s", schedule, *more)
        assert (done.returncode, said in done.stderr) == (2, True), done.stderr
    assert set(tmp_path.iterdir()) == {table, file}


def test_a_files_policy_takes_one_value_for_each_option(table, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "import offsim\nclass Mine(offsim.Policy):\n"
        "    def __init__(self, kept=0, wrap=False, names=''):\n"
        "        self.kept, self.wrap, self.names = kept, wrap, names\n"
    )
    checked = offsim.check(table, f"{file}:Mine:wrap,kept=2,names=attn|ff")
    assert checked.schedule == "Mine:kept=2,wrap=true,names=attn|ff"
    for settings, said in [
        ("kept=0..8", "several values"),
        ("kept=0|8", "several values"),
        ("wrap=false|true", "several values"),
        ("kep=2", "'kep'. Its options: kept, wrap, names"),
    ]:
        with pytest.raises(offsim.InputError, match=said):
            offsim.sweep(table, f"{file}:Mine:{settings}", gpu="ideal")


def test_a_sweep_tells_policies_apart_and_reports_them(table, tmp_path):
    sweep = offsim.sweep(
        table, [Ahead(0), Ahead(1), Ahead(1), "prefetch"], report=tmp_path / "r.csv", **IDEAL
    )
    rows = {row.schedule: (row.policy, row.total_s) for row in sweep.rows}
    assert rows["Ahead:depth=0"] == ("Ahead", pytest.approx(0.052))
    assert rows["Ahead:depth=1"] == rows["Ahead:depth=1 #2"] == ("Ahead", pytest.approx(0.043))
    assert {policy for policy, _ in rows.values()} == {"Ahead", "prefetch"}
    offsim.sweep(table, Ahead(), report=tmp_path / "own.csv", **IDEAL)
    assert (tmp_path / "own.spans.csv").read_text().count(",upload,") == 4


def test_each_component_of_a_pipeline_gets_its_own_turn():
    turns = []

    class Noting(Ahead):
        def set_up(self):
            turns.append((self.component, any(map(self.on_device, self.units))))

    assert offsim.simulate("sd15", Noting(), steps=3, calls=2, gpu="t4").safe
    assert turns == [("text_encoder", False), ("unet", False), ("vae", False)] * 2


def test_a_study_runs_policies_on_workers_and_draws_a_line_for_each(table):
    loaded = offsim.load(table, steps=2)
    grid = {"gpu": "ideal", "link": ["4GB/s", "1GB/s", "2GB/s"]}
    schedules = [Ahead(0), Ahead(1), f"{EXAMPLES}/one_ahead.py:OneAhead", "accelerate-sequential"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        study = offsim.study(loaded, schedules, executor=executor, **grid)
    assert study.to_dict() == offsim.study(loaded, schedules, **grid).to_dict()
    lines = {line.get_label(): line for line in study.plot("link", by="policy").axes[0].lines}
    assert lines.keys() == {"Ahead", "OneAhead", "accelerate-sequential"}
    assert list(lines["Ahead"].get_xdata()) == [1, 2, 4]
    assert list(lines["Ahead"].get_ydata()) == pytest.approx([0.086, 0.046, 2 * (0.0025 + 4 * 0.003)])


def test_a_checkpoint_is_not_reused_for_a_changed_policy(table, tmp_path):
    def total_with(depth):
        class Changing(Ahead):
            def set_up(self):
                self.depth = depth

        return offsim.study(table, Changing(), checkpoint=tmp_path / "parts", **IDEAL).rows[0].total_s

    assert [total_with(0), total_with(1), total_with(0)] == pytest.approx([0.052, 0.043, 0.052])
    assert len(list((tmp_path / "parts").iterdir())) == 2


def test_a_result_has_its_program_and_its_timeline(table):
    prediction = offsim.simulate(table, Ahead(), **IDEAL)
    copies = prediction.program.to_pandas().query("operation == 'copy'")
    assert list(copies["name"]) == [f"blocks.{index}.weight" for index in range(4)]
    uploads = prediction.timeline.to_pandas().query("kind == 'upload'")
    assert list(uploads["end_s"]) == pytest.approx([0.01, 0.02, 0.03, 0.04])
    assert pickle.loads(pickle.dumps(prediction)) == prediction


def test_a_policy_runs_on_a_live_model():
    import torch

    model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)]).requires_grad_(False)
    with offsim.record(model) as recording:
        expected = model(torch.ones(1, 8))
    with offsim.apply(model, Ahead(), workload=recording, device="cpu") as applied:
        assert all(torch.equal(model(torch.ones(1, 8)), expected) for _ in range(3))
        assert applied.on_demand_bytes == 0
    with pytest.raises(offsim.InputError, match="not safe"):
        offsim.apply(model, Forgetful(uploads=True), workload=recording, device="cpu")
    with offsim.apply(model, Ahead(), device="cpu") as applied:  # with no recording, its hooks run live
        assert all(torch.equal(model(torch.ones(1, 8)), expected) for _ in range(3))
        assert applied.on_demand_bytes == 0
