"""The recorder beside the real torch.compile."""

import json

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

import compile_helpers as helpers
import offsim
from command_line import result, run
from compile_helpers import Branches, Breaks, Tower, line_of
from record_helpers import attributes, entered, recorded, tiny_flux, tiny_flux_inputs

WAYS = [helpers.wrap_model, helpers.model_in_place, helpers.wrap_blocks, helpers.blocks_in_place]
X = torch.ones(2, 4)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad():
        yield


def observed(model, *inputs):
    """A recording with one compiled pass for each input."""
    with offsim.record(model) as recording:
        model(inputs[0])
        with recording.compiled():
            for each in inputs:
                model(each)
    return recording


def events(recording, kind):
    return [event for event in recording.to_dict()["compilation"]["events"] if event["kind"] == kind]


@pytest.mark.parametrize("hooks_first", [True, False])
@pytest.mark.parametrize(
    "offload", [helpers.offload_blocks, helpers.offload_leaves, helpers.offload_sequentially]
)
@pytest.mark.parametrize("way", WAYS)
def test_names_and_order_are_the_eager_ones_with_hooks_before_or_after_compiling(way, offload, hooks_first):
    expected, model = recorded(Tower(), X), Tower()
    if hooks_first:
        offload(model)
    model = way(model)  # Inductor, which an eager pass never starts
    if not hooks_first:
        offload(model)
    component = recorded(model, X, calls=2)
    block = ["blocks.{}", "blocks.{}.linear", "blocks.{}.extra"]
    assert entered(component) == ["", *(name.format(index) for index in (0, 1) for name in block), "head"]
    assert component == expected


@pytest.mark.parametrize(
    ("way", "offload"),
    [
        *((way, None) for way in WAYS),
        (helpers.wrap_model, helpers.offload_whole),
        (helpers.blocks_in_place, helpers.offload_blocks),
    ],
)
def test_attaching_many_times_causes_no_recompile_or_break(way, offload):
    expected, model, counter = recorded(Tower(), X), Tower(), CompileCounter()
    if offload:
        offload(model)
    model = way(model, backend=counter, fullgraph=offload is None)
    output = model(X)
    before = counter.frame_count, dict(counters["graph_break"]), attributes(model)
    for _ in range(10):  # more than Dynamo's recompile limit
        assert observed(model, X).to_dict()["components"][0] == expected
        assert torch.equal(model(X), output)
    assert counter.frame_count > 0
    assert (counter.frame_count, dict(counters["graph_break"]), attributes(model)) == before


def test_code_compiled_while_observed_is_the_same_and_is_kept():
    plain, watched = CompileCounter(), CompileCounter()
    torch.compile(Tower({1: Breaks()}), backend=plain)(X)
    torch.compiler.reset()
    model = torch.compile(Tower({1: Breaks()}), backend=watched)
    observed(model, X)
    model(X)
    assert (watched.frame_count, watched.op_count) == (plain.frame_count, plain.op_count)


def test_a_flux_compiled_by_blocks_with_another_backend_records_as_the_plain_one():
    model, inputs = tiny_flux(), tiny_flux_inputs("cpu")
    del model.transformer_blocks[:]  # one kind of block is enough, and compiles in a third of the time
    expected = recorded(model, *inputs)
    model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    with offsim.record(model) as recording:
        with recording.compiled():
            model(*inputs)
        model(*inputs)
    assert recording.to_dict()["components"][0] == expected
    compiles = events(recording, "compile")
    assert [event["layer"] for event in compiles] == ["single_transformer_blocks.0"]
    assert all(event["time_ns"] > 0 for event in compiles)
    assert events(recording, "graph_break") == events(recording, "eager_fallback") == []


@pytest.mark.parametrize("way", [helpers.model_in_place, helpers.wrap_blocks])
def test_a_graph_break_has_its_layer_and_line_whether_cold_or_warm(way):
    model = way(Tower({1: Breaks()}), backend="eager")
    (cold,), (warm,) = (events(observed(model, X, X), "graph_break") for _ in range(2))
    assert cold["layer"] == warm["layer"] == "blocks.1.extra"
    assert cold["place"].endswith(line_of(Breaks, 2))
    assert warm["place"] == cold["place"]
    assert "graph_break" in cold["reason"]


def test_a_break_inside_the_block_loop_makes_the_root_fall_back_to_eager():
    model = torch.compile(Tower({1: Breaks()}), backend="eager")
    (cold,), (warm,) = (events(observed(model, X), "eager_fallback") for _ in range(2))
    assert cold["layer"] == warm["layer"] == ""
    assert "loop" in cold["reason"]


def test_each_offload_hook_is_a_break():
    model = Tower()
    helpers.offload_blocks(model)
    breaks = events(observed(helpers.blocks_in_place(model, backend="eager"), X), "graph_break")
    assert sorted(event["layer"] for event in breaks) == ["blocks.0", "blocks.0", "blocks.1", "blocks.1"]
    assert all(event["place"].startswith("diffusers/hooks/group_offloading.py:") for event in breaks)


@pytest.mark.parametrize(("dynamic", "recompiles"), [(False, 2), (None, 1), (True, 0)])
def test_a_new_shape_is_a_recompile_unless_shapes_are_dynamic(dynamic, recompiles):
    model = helpers.blocks_in_place(Tower(), backend="eager", dynamic=dynamic)
    found = events(observed(model, *(torch.ones(rows, 4) for rows in (2, 3, 5))), "recompile")
    assert [event["layer"] for event in found] == ["blocks.0"] * recompiles
    assert all("size mismatch" in event["reason"] for event in found)


def test_the_recompile_limit_is_an_eager_fallback():
    model = torch.compile(Tower(), backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        fallbacks = events(observed(model, X, torch.ones(3, 4)), "eager_fallback")
    assert fallbacks[0]["layer"] == ""
    assert "recompile limit" in fallbacks[0]["reason"]


def test_removing_the_order_tracing_hooks_recompiles_in_pass_2_and_no_later():
    model = Tower()
    helpers.offload_blocks(model)
    helpers.trace_order(model)
    counter, graphs = CompileCounter(), []
    helpers.blocks_in_place(model, backend=counter)
    for _ in range(3):
        model(X)
        graphs.append(counter.frame_count)
    assert 0 < graphs[0] < graphs[1] == graphs[2]


@pytest.mark.parametrize(
    ("offload", "schedule"),
    [
        (helpers.offload_blocks, "diffusers:num_blocks_per_group=1"),
        (helpers.offload_leaves, "diffusers:offload_type=leaf_level"),
        (helpers.offload_sequentially, "accelerate-sequential"),
        (helpers.offload_whole, "accelerate-model"),
    ],
)
@pytest.mark.parametrize(
    ("way", "mode"), [(helpers.model_in_place, "full"), (helpers.blocks_in_place, "regional")]
)
def test_the_simulator_refuses_fullgraph_where_pytorch_does(way, mode, offload, schedule, tmp_path):
    model = Tower()
    with offsim.record(model) as recording:
        model(X)
    recording.save(tmp_path / "tower.json")
    offload(model)
    try:
        way(model, backend="eager", fullgraph=True)(X)
        expected_status = 0
    except torch._dynamo.exc.Unsupported:
        expected_status = 2
    done = run("simulate", tmp_path / "tower.json", "-s", schedule, "--compile", mode, "--fullgraph")
    assert done.returncode == expected_status, done.stderr
    assert ("breaks the graph" in done.stderr) == (expected_status == 2)


def test_show_reports_what_the_compiled_passes_did(tmp_path):
    model = helpers.blocks_in_place(Tower({0: Branches()}), backend="eager")
    observed(model, X, X, X).save(tmp_path / "model.json")
    seen = result("show", tmp_path / "model.json/model")["compilation"]
    assert (seen["passes"], seen["graph_breaks"], seen["host_syncs"], seen["eager_fallbacks"]) == (3, 1, 3, 0)
    assert seen["compile_s"] > 0
    assert "host sync x3 in model.blocks.0.extra at " in run("show", tmp_path / "model.json").stdout

    damaged = json.loads((tmp_path / "model.json").read_text())
    damaged["compilation"]["events"][0]["kind"] = "break"
    (tmp_path / "model.json").write_text(json.dumps(damaged))
    refusal = run("show", tmp_path / "model.json")
    assert refusal.returncode == 2
    assert "compilation.events[0].kind" in refusal.stderr


def test_compiled_passes_alone_give_no_order():
    model = Tower()
    with offsim.record(model) as recording, recording.compiled():
        model(X)
    with pytest.raises(offsim.RecordingError, match="outside `compiled"):
        recording.to_dict()
