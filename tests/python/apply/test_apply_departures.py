"""offsim.apply where the model does what the recording did not, and where it must refuse."""

import copy
import inspect
import itertools

import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn
from torch._dynamo.testing import CompileCounter

import offsim
from apply_helpers import CASES, Subject, host_waits, subject_of, uploads
from offsim.catalog import flux_dev
from offsim.runtime import matching
from record_helpers import Lambda

pytestmark = pytest.mark.filterwarnings("error::offsim.PlanWarning")
CPU = torch.device("cpu")
X = torch.linspace(-1, 1, 8).reshape(1, 1, 8)


def in_order(*order):
    return lambda model: model(X, order)


def stack_subject(folder):
    return Subject(folder, CASES["e_reordered"].build().eval(), [in_order(0, 1, 2)] * 3)


def lambda_subject(folder, function, **members):
    layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    return Subject(folder, Lambda(function, layers=layers, **members), [lambda it: it(X)] * 3)


def test_any_call_order_gives_the_right_output_with_one_warning(tmp_path):
    subject = stack_subject(tmp_path)
    orders = [(), (3, 3), (1, 1, 1), (0, 1, 2, 3, 0), *itertools.permutations(range(3))]
    with subject.on_fake_gpu() as gpu, subject.apply() as applied:
        with pytest.warns(offsim.PlanWarning, match="call order departs.*output_proj.*blocks.0") as caught:
            subject.check(*(in_order(*order) for order in orders))
        assert len(caught) == 1
        assert host_waits(gpu.take_log()) == []
        departed = applied.on_demand_bytes
        subject.check()
        assert applied.on_demand_bytes == departed > 0


def test_skipped_blocks_are_not_uploaded(tmp_path):
    subject = stack_subject(tmp_path)
    with subject.on_fake_gpu() as gpu, subject.apply(depth=0):
        gpu.take_log()
        with pytest.warns(offsim.PlanWarning):
            subject.check(in_order())
        assert uploads(gpu.log) == [(8 * 16 + 16) * 4, (16 * 4 + 4) * 4]


def test_experts_that_the_recording_never_routed_to_are_brought_on_demand(tmp_path):
    subject = subject_of("d_hidream", tmp_path, passes=1)
    others = [CASES["d_hidream"].inputs(step) for step in range(3)]
    with subject.on_fake_gpu(), subject.apply(), pytest.warns(offsim.PlanWarning, match="departs"):
        subject.check(*(lambda it, given=given: it(**given) for given in others))


def test_a_weight_that_is_read_with_no_call_and_was_not_recorded_is_brought_on_demand(tmp_path):
    def forward(self, x, early=False):
        return self.layers(x @ self.layers[3].weight.t() if early else x)

    subject = lambda_subject(tmp_path, forward)
    with subject.on_fake_gpu(), subject.apply() as applied:
        with pytest.warns(offsim.PlanWarning, match="layers.3.weight is read where the plan does not"):
            subject.check(lambda it: it(X, True))
        assert applied.on_demand_bytes == 8 * 8 * 4


def test_calls_that_the_plan_lacks_work(tmp_path):
    subject = subject_of("m_vae_decode", tmp_path, passes=1)
    image = torch.randn(1, 3, 4, 4)
    with subject.on_fake_gpu(), subject.apply():
        with pytest.warns(offsim.PlanWarning, match="no call of model.encode"):
            subject.check(lambda it: it.encode(image).latent_dist.mean)
        subject.check()


def test_a_view_that_outlives_its_slot_keeps_its_values(tmp_path):
    def forward(self, x):
        row = self.table(x)
        for layer in self.layers:
            x = layer(x) + row
        return x

    table = Lambda(lambda self, x: (x + self.rows[0], self.rows[1])[1], rows=nn.Parameter(torch.randn(8, 8)))
    subject = lambda_subject(tmp_path, forward, table=table)
    with (
        subject.on_fake_gpu(),
        subject.apply(depth=0),
        pytest.warns(offsim.PlanWarning, match="table.rows has a view"),
    ):
        subject.check()


def test_what_the_model_writes_to_its_buffers_is_kept(tmp_path):
    def forward(self, x):
        return self.layers(self.norm(torch.cat([x[0], 2 * x[0]])) + self.calls.add_(1))

    subject = lambda_subject(tmp_path, forward, norm=nn.BatchNorm1d(8), calls=nn.Buffer(torch.zeros(8)))
    subject.reference = copy.deepcopy(subject.model)
    with (
        subject.on_fake_gpu(),
        subject.apply(),
        pytest.warns(offsim.PlanWarning, match="calls is written to"),
    ):
        subject.check()
    torch.testing.assert_close(subject.model.state_dict(), subject.reference.state_dict())


def test_a_pass_that_fails_midway_leaves_the_plan_working(tmp_path):
    subject = stack_subject(tmp_path)
    with subject.on_fake_gpu(), subject.apply() as applied:
        subject.check(subject.calls[0])
        with pytest.raises(IndexError):
            subject.model(X, [0, 1, 99])
        subject.check()
        assert applied.on_demand_bytes == 0


def test_weights_can_be_saved_and_loaded_under_a_plan(tmp_path):
    subject = stack_subject(tmp_path)
    with subject.apply("cpu", resident=["blocks.1"]):
        subject.check(subject.calls[0])
        torch.testing.assert_close(subject.model.state_dict(), subject.reference.state_dict())
        subject.reference = CASES["e_reordered"].build()
        subject.model.load_state_dict(subject.reference.state_dict())
        subject.check()
    subject.check()


def test_the_model_claims_the_device_and_a_move_to_it_changes_nothing(tmp_path):
    subject = subject_of("l_tied_t5", tmp_path, passes=1)
    model = subject.model
    with subject.on_fake_gpu() as gpu, subject.apply():
        assert (model.device, model.dtype) == (torch.device("cuda:0"), torch.float32)
        assert "input_ids" in inspect.signature(model.forward).parameters
        assert model.to("cuda") is model
        assert model.encoder.to("cuda") is model.encoder
        assert uploads(gpu.log) == []


def test_removing_restores_the_model(tmp_path):
    subject = subject_of("o_shared", tmp_path)
    model = subject.model
    attributes = [set(vars(module)) for module in model.modules()]
    tensors = [(id(it), type(it)) for it in (*model.parameters(), *model.buffers())]
    for _ in range(2):
        subject.apply("cpu", resident=["head"])
        subject.calls[0](model)
        offsim.remove(model)
        assert [set(vars(module)) for module in model.modules()] == attributes
        assert [(id(it), type(it)) for it in (*model.parameters(), *model.buffers())] == tensors
        torch.testing.assert_close(model.state_dict(), subject.reference.state_dict(), rtol=0, atol=0)
    subject.calls[0](model).sum().backward()
    with pytest.raises(offsim.InputError, match="runs no plan"):
        offsim.remove(model)


def test_strides_and_weights_made_in_inference_mode_survive(tmp_path):
    image = torch.randn(1, 4, 5, 5)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3)).to(memory_format=torch.channels_last)
    subject = Subject(tmp_path, model, [lambda it: it(image)] * 2)
    with torch.inference_mode():
        subject.model = copy.deepcopy(model)
    with subject.apply("cpu", resident=["0"]):
        subject.check()
        assert [layer.weight.stride() for layer in subject.model] == [(36, 1, 12, 4)] * 2


def blocks_subject(folder):
    blocks = nn.ModuleList(CASES["k_blocks_only"].build().blocks[0] for _ in range(5))
    x = torch.randn(1, 16)

    def forward(self, order):
        return sum(self.transformer_blocks[index](x) for index in order)

    return Subject(folder, Lambda(forward, transformer_blocks=blocks), [lambda it: it(range(4))] * 3)


def compile_in_place(model, backend):
    for block in model.transformer_blocks:
        block.compile(backend=backend, fullgraph=True)


def compile_by_wrapping(model, backend):
    for index, block in enumerate(model.transformer_blocks):
        model.transformer_blocks[index] = torch.compile(block, backend=backend, fullgraph=True)


@pytest.mark.parametrize(
    ("compile_blocks", "first"),
    [(compile_in_place, True), (compile_in_place, False), (compile_by_wrapping, True)],
)
def test_compiled_blocks_share_one_graph_whether_resident_or_streamed(compile_blocks, first, tmp_path):
    subject = blocks_subject(tmp_path)
    torch.compiler.reset()
    backend = CompileCounter()
    if first:
        compile_blocks(subject.model, backend)
    with subject.apply("cpu", resident=["transformer_blocks.0", "transformer_blocks.1.up"], buffer="4KiB"):
        if not first:
            compile_blocks(subject.model, backend)
        subject.check()
        with pytest.warns(offsim.PlanWarning, match="departs"):
            subject.check(lambda it: it([3, 4, 1]))
    assert (backend.frame_count, backend.op_count) == (1, 4)


def test_a_buffer_too_small_for_a_compiled_block_grows_at_the_cost_of_residents(tmp_path):
    subject = blocks_subject(tmp_path)
    compile_in_place(subject.model, "eager")
    plan = subject.plan(resident=[f"transformer_blocks.{index}" for index in range(3)], buffer=1024)
    whole = [f"model/transformer_blocks.{index}" for index in range(5)]
    lowered = offsim.lower(plan, workload=subject.workload, whole=whole)
    # A block is two layers of 544 and 576 bytes, in slots of 1024. Two blocks need 4096; three pay.
    assert (lowered.buffer_growth_bytes, lowered.newly_streamed_bytes) == (4096 - 1024, 3 * (544 + 576))
    with pytest.warns(offsim.PlanWarning, match="cannot hold a whole compiled block"):
        applied = offsim.apply(subject.model, plan, workload=subject.workload, device="cpu")
    with applied:
        subject.check()


def test_a_model_compiled_whole_runs_eagerly_unless_it_is_resident(tmp_path):
    subject = subject_of("k_blocks_only", tmp_path)
    torch.compiler.reset()
    backend = CompileCounter()
    subject.model = torch.compile(subject.model, backend=backend)
    with pytest.warns(offsim.PlanWarning, match="compiled as a whole"), subject.apply("cpu"):
        subject.check()
    assert backend.frame_count == 0
    torch.compiler.reset()
    with subject.apply("cpu", resident="*"):
        subject.check()
    assert backend.frame_count == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.half(), "input_proj.weight is 256 bytes of float16, not 512 of float32"),
        (lambda model: model.blocks.pop(3), "it has no blocks.3.up.weight"),
        (lambda model: model.blocks.append(nn.Linear(2, 2)), "it also has blocks.4.weight"),
        (lambda model: model.to("meta"), "meta device"),
        (lambda model: accelerate.cpu_offload(model, "cpu"), "accelerate's offload hooks"),
        (
            lambda model: apply_group_offloading(model, torch.device("cpu"), offload_type="leaf_level"),
            "group_off",
        ),
    ],
)
def test_another_model_or_one_with_offload_hooks_is_refused(change, message, tmp_path):
    subject = stack_subject(tmp_path)
    change(subject.model)
    with pytest.raises(offsim.InputError, match=message):
        subject.apply("cpu")


def test_bad_plans_and_devices_are_refused_and_change_nothing(tmp_path, monkeypatch):
    subject = subject_of("k_blocks_only", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(offsim.UnavailableError, match="pass device='cpu'"):
        subject.apply()
    with pytest.raises(offsim.InputError, match="a plan runs on 'cuda'"):
        subject.apply("meta")
    with pytest.raises(offsim.InputError, match="is not safe"):
        subject.apply(
            "cpu", policy="diffusers:offload_type=block_level,num_blocks_per_group=1,use_stream=true"
        )
    with pytest.raises(offsim.InputError, match=r"missing\.json"):
        offsim.apply(subject.model, tmp_path / "missing.json", device="cpu")
    with pytest.raises(offsim.InputError, match=r"plan\.json: the plan holds no call order"):
        offsim.apply(subject.model, subject.plan(), device="cpu")
    with subject.apply("cpu"), pytest.raises(offsim.InputError, match="already runs a plan"):
        subject.apply("cpu")
    subject.check()


def test_a_catalog_plan_finds_its_tensors_in_the_full_size_pipeline_and_transformer(tmp_path, monkeypatch):
    pipeline = flux_dev.build_pipeline("meta")
    (plan := tmp_path / "plan.json").write_text(
        '{"format": "offsim-plan", "version": 1, "policy": "resident"}'
    )
    whole = offsim.lower(plan, workload="flux-dev", steps=1).to_dict()
    part = offsim.lower(plan, workload="flux-dev/transformer", steps=1).to_dict()
    monkeypatch.setattr(matching, "refuse_unmovable", lambda *_: None)
    found = matching.match(pipeline, whole, CPU)
    assert (found.unplanned, found.left_out, len(found.modules)) == ([], [], len(whole["modules"]))
    for model in pipeline, pipeline.transformer:
        weights = matching.match(model, part, CPU).weights
        assert {id(it.tensor) for it in weights} == set(map(id, pipeline.transformer.parameters()))
    with pytest.raises(offsim.InputError, match="pass the pipeline"):
        matching.match(pipeline.transformer, whole, CPU)
