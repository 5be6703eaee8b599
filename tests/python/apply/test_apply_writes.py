"""Whatever is done to a planned model's weights takes effect as on a plain one, or is refused first."""

import contextlib
import copy
import io
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn

import offsim
from apply_helpers import WRITES, RawScale, Subject, array_at, host_waits, uploads
from offsim.runtime.device import CudaDevice
from record_helpers import Lambda

pytestmark = [pytest.mark.filterwarnings("error::offsim.PlanWarning"), pytest.mark.usefixtures("small_heap")]
X = torch.linspace(-1, 1, 32).reshape(4, 8)
# The first layer is uploaded while the pass before still runs, and the second stays from pass to pass.
MIXED = {"stage_resident": ["layers.1"], "resident": ["layers.2"]}


@pytest.fixture
def departing():
    warnings.simplefilter("ignore", offsim.PlanWarning)


def layers_subject(folder, forward=lambda self, x: self.layers(x), passes=40, **members):
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    subject = Subject(folder, Lambda(forward, layers=layers, **members).eval(), [lambda it: it(X)] * 3)
    subject.reference = copy.deepcopy(subject.model)
    subject.calls, subject.steps = subject.calls[:1], passes
    return subject


def on(device, tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)


@contextlib.contextmanager
def planned(subject, device, **decisions):
    """In the steady state. The weights must be the reference's once the plan is removed."""
    with (
        subject.on_fake_gpu() if device == "cuda" else torch.no_grad() as gpu,
        subject.apply(device, **decisions) as applied,
    ):
        subject.check(*subject.calls * 2)
        yield gpu, applied
    torch.testing.assert_close(subject.model.state_dict(), subject.reference.state_dict())


def steady_state(subject, gpu):
    """Of the pass after next."""
    subject.check()
    gpu.take_log()
    subject.check()
    return gpu.take_log(), gpu.device_bytes


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_kind_of_write_between_passes_takes_effect_and_keeps_the_plan(device, tmp_path):
    subject = layers_subject(tmp_path, passes=200)
    with planned(subject, device, **MIXED) as (gpu, applied):
        before = gpu and steady_state(subject, gpu)
        for write in WRITES.values():
            for ours, theirs in zip(subject.model.layers, subject.reference.layers, strict=True):
                values = torch.rand(8, 8)
                write(ours.weight, on(device, values))
                write(theirs.weight, values)
            subject.check()
        assert applied.on_demand_bytes == 0
        assert before == (gpu and steady_state(subject, gpu))


@pytest.mark.usefixtures("departing")
@pytest.mark.parametrize(("device", "mode"), [("cuda", torch.no_grad), ("cpu", torch.inference_mode)])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_during_a_pass_takes_effect(name, device, mode, tmp_path):
    def write(layer, *_):
        WRITES[name](layer.weight, torch.full((8, 8), 0.25, device=device))

    subject = layers_subject(tmp_path)
    with mode():
        subject.model = copy.deepcopy(subject.model)
        with planned(subject, device, **MIXED):
            for layer in (*subject.model.layers[:3], *subject.reference.layers[:3]):
                layer.register_forward_pre_hook(write)
            subject.model.layers[3].register_forward_hook(write)
            subject.reference.layers[3].register_forward_hook(write)
            subject.check(*subject.calls * 3)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_loading_a_state_dict_keeps_the_plan(source, assign, tmp_path):
    subject = layers_subject(tmp_path)
    with planned(subject, "cuda", **MIXED) as (gpu, applied):
        before = steady_state(subject, gpu)
        state = {key: torch.rand(it.shape) for key, it in subject.reference.state_dict().items()}
        subject.reference.load_state_dict(state)
        state = {key: on(source, tensor) for key, tensor in state.items()}
        for tensor in state.values() if source == "cpu" else ():
            gpu.follow(tensor, None)
        subject.model.load_state_dict(state, assign=assign)
        state = tensor = None
        assert (steady_state(subject, gpu), applied.on_demand_bytes) == (before, 0)


@pytest.mark.parametrize("waits", [True, False])
def test_the_fake_gpu_notices_a_write_to_memory_that_a_queued_upload_will_read(waits, tmp_path, monkeypatch):
    if not waits:
        monkeypatch.setattr(CudaDevice, "wait_until_idle", lambda _: None)
    subject = layers_subject(tmp_path)
    with subject.on_fake_gpu() as gpu, subject.apply():
        subject.check()
        subject.model.layers[4].weight.zero_()  # the pass that was just issued has yet to read it
        assert set(gpu.hazards) == (set() if waits else {"written before its upload ran"})
        gpu.hazards.clear()


def test_a_state_dict_costs_nothing_saves_and_stays_a_view_of_the_weights(tmp_path):
    subject = layers_subject(tmp_path)
    with planned(subject, "cuda", **MIXED) as (gpu, applied):
        before = steady_state(subject, gpu)
        states = subject.model.state_dict(), subject.reference.state_dict()
        assert uploads(gpu.log) == host_waits(gpu.log) == []
        assert steady_state(subject, gpu) == before
        for state in states:
            state["layers.0.weight"].data.mul_(3)
        subject.check()
        torch.save(states[0], file := io.BytesIO())
        file.seek(0)
        for saved in torch.load(file), safetensors.torch.load(safetensors.torch.save(states[0])):
            torch.testing.assert_close(saved, states[1])
            assert {type(tensor) for tensor in saved.values()} == {torch.Tensor}
        subject.check()
        assert applied.on_demand_bytes == 0


def test_a_weight_that_an_array_can_write_runs_on_demand_until_the_array_is_gone(tmp_path):
    subject = layers_subject(tmp_path)
    with planned(subject, "cpu", **MIXED) as (_, applied):
        arrays = [model.layers[0].weight.detach().numpy() for model in (subject.model, subject.reference)]
        with pytest.warns(offsim.PlanWarning, match="layers.0.weight can be written through memory"):
            subject.check()
        arrays[0][:] = arrays[1][:] = 2
        subject.check()
        del arrays
        subject.check()
        assert applied.on_demand_bytes == 2 * 8 * 8 * 4


@pytest.mark.parametrize("part", ["layers", "layers.2"])
def test_a_cast_takes_effect_and_the_cast_back_returns_to_the_plan(part, tmp_path):
    subject = layers_subject(tmp_path)
    with planned(subject, "cuda", **MIXED) as (gpu, applied):
        before = steady_state(subject, gpu)
        for model in subject.model, subject.reference:
            model.get_submodule(part).half().float()
        assert (steady_state(subject, gpu), applied.on_demand_bytes) == (before, 0)
        subject.reference.double()
        with pytest.warns(offsim.PlanWarning, match="layers.2.weight .* takes device memory beyond"):
            subject.model.double()
        with pytest.warns(offsim.PlanWarning, match="layers.0.weight .* uploaded on demand"):
            subject.check(lambda it: it(X.double()))
        subject.model.float(), subject.reference.float()
        assert steady_state(subject, gpu) == before


def test_a_cast_that_keeps_the_sizes_keeps_the_plan(tmp_path):
    image = torch.randn(1, 4, 7, 7).half()
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(3))).half()
    subject = Subject(tmp_path, model, [lambda it: it(image)] * 3)
    with planned(subject, "cpu", resident=["1"]) as (_, applied):
        for each in subject.model, subject.reference:
            each.to(torch.bfloat16, memory_format=torch.channels_last)
        subject.check(lambda it: it(image.bfloat16()))
        assert [layer.weight.stride() for layer in model] == [(36, 1, 12, 4)] * 3
        assert applied.on_demand_bytes == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_weights_that_share_memory_go_on_sharing_it(device, tmp_path):
    subject = layers_subject(tmp_path)
    for layers in subject.model.layers, subject.reference.layers:
        layers[3].bias = nn.Parameter(layers[0].weight.data[2])
    with planned(subject, device):
        subject.model.layers[0].weight.mul_(2), subject.reference.layers[0].weight.mul_(2)
        subject.check()
    assert subject.model.layers[3].bias.data_ptr() == subject.model.layers[0].weight[2].data_ptr()


@pytest.mark.usefixtures("departing")
def test_statistics_that_pytorch_updates_without_counting_a_write_are_kept(tmp_path):
    def forward(self, x):
        x = nn.functional.batch_norm(self.norm(self.layers(x)), self.mean, self.var, training=self.training)
        return self.layers[0](x)

    buffers = {"mean": nn.Buffer(torch.zeros(8)), "var": nn.Buffer(torch.ones(8))}
    subject = layers_subject(tmp_path, forward, norm=nn.BatchNorm1d(8), **buffers)
    with planned(subject, "cuda"):
        subject.model.train(), subject.reference.train()
        subject.check(*subject.calls * 2)


def test_a_buffer_that_each_pass_replaces_is_left_on_the_device(tmp_path):
    def forward(self, x):
        self.calls = self.calls + 1
        return self.layers(x + self.calls)

    subject = layers_subject(tmp_path, forward, calls=nn.Buffer(torch.zeros(8)))
    with planned(subject, "cuda") as (gpu, _):
        assert host_waits(steady_state(subject, gpu)[0]) == []


@pytest.mark.usefixtures("departing")
def test_raw_kernels_hold_their_weights_only_while_their_module_runs(tmp_path):
    model = nn.Sequential(*(RawScale(1024) for _ in range(16)))
    x = torch.randn(1, 1024)
    subject = Subject(tmp_path, model, [lambda it: it(x)] * 2)
    with planned(subject, "cuda") as (gpu, _):
        assert gpu.peak_device_bytes == 2 * 2 * 1024 * 4  # a module's two weights, and a snapshot of each


@pytest.mark.usefixtures("departing")
@pytest.mark.parametrize(
    "view", [lambda it: it.data, lambda it: it.contiguous(), lambda it: it.movedim(0, 0)]
)
def test_the_address_of_a_view_outlives_the_view(view, tmp_path):
    def forward(self, x):
        addresses = [view(layer.bias).data_ptr() for layer in self.layers]
        return x + torch.tensor([array_at(it, x[0]).tolist() for it in addresses]).sum(0)

    subject = layers_subject(tmp_path, forward)
    with planned(subject, "cuda"):
        subject.check()


@pytest.mark.usefixtures("departing")
@pytest.mark.parametrize("is_recorded", [False, True])
def test_an_address_stays_valid_while_other_modules_run_and_a_write_to_it_is_kept(is_recorded, tmp_path):
    def forward(self, x):
        x = x + self.state if is_recorded else x
        address = self.state.data_ptr()
        x = self.layers(x)
        (state := array_at(address, self.state))[:] += 1
        return x * torch.tensor(state.tolist())

    subject = layers_subject(tmp_path, forward, state=nn.Parameter(torch.ones(8)))
    with planned(subject, "cuda", depth=0):
        subject.check()


def test_a_write_from_one_planned_model_to_another_takes_effect(tmp_path):
    source, target = layers_subject(tmp_path), layers_subject(tmp_path)
    with planned(source, "cpu"), planned(target, "cpu", **MIXED):
        for ours, theirs in (source.model, target.model), (source.reference, target.reference):
            torch.mul(ours.layers[0].weight, 2, out=theirs.layers[1].weight)
        target.check()


def test_what_cannot_take_effect_is_refused_and_changes_nothing(tmp_path):
    subject = layers_subject(tmp_path)
    model = subject.model
    misuses = [
        lambda: model.layers[0].weight.t_(),
        lambda: model.layers[0].weight.set_(torch.ones(8, 8)),
        model.layers.share_memory,
        lambda: model.to("meta"),
        lambda: copy.deepcopy(model),
        lambda: copy.deepcopy(model.layers),
    ]
    with planned(subject, "cpu"):
        for misuse in misuses:
            with pytest.raises(offsim.InputError, match=r"offsim\.remove"):
                misuse()
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            model.layers[0].weight.data = torch.empty(8, 8, device="meta")
        hook = model.layers[1].register_forward_hook(lambda *_: offsim.remove(model))
        with hook, pytest.raises(offsim.InputError, match="while the model runs"):
            model(X)
        subject.check()


@pytest.mark.parametrize("learner", ["weights", "input", "hook"])
def test_backward_is_refused_whatever_needs_the_gradient(learner, tmp_path):
    subject = layers_subject(tmp_path)
    model = subject.model.requires_grad_(learner == "weights")
    learned = torch.zeros(8, requires_grad=True)
    with subject.apply("cpu", **MIXED):
        assert model(X).requires_grad == (learner == "weights")
        if learner == "hook":
            model.layers[1].register_forward_hook(lambda _, inputs, output: output + learned)
        loss = model(X + learned if learner == "input" else X).sum() + learned.square().sum()
        with pytest.raises(
            offsim.InputError, match=r"backward\(\) cannot run .* reuses each weight's memory"
        ):
            loss.backward()


@pytest.mark.usefixtures("departing")
def test_compiled_code_takes_streamed_weights_and_their_views_as_arguments(tmp_path):
    def forward(self, x):
        x = scale(self.layers(x), self.table, self.gain)
        return self.block(x, self.table[1])

    scale = torch.compile(lambda x, table, gain: x @ table.t() * gain[0], backend="aot_eager", fullgraph=True)
    members = {"table": nn.Parameter(torch.rand(8, 8)), "gain": nn.Buffer(torch.rand(8))}
    block = Lambda(lambda self, x, row: x * self.calls.data.add_(1) + row, calls=nn.Buffer(torch.zeros(8)))
    subject = layers_subject(tmp_path, forward, block=block, **members)
    torch.compiler.reset()
    block.compile(backend="aot_eager", fullgraph=True)
    with planned(subject, "cpu", buffer="8KiB"):
        subject.check()
