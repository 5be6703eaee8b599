"""Writes that no operator on the weight shows: through earlier views, arrays, addresses and extensions."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import offsim
from apply_helpers import Subject, array_at
from apply_models import DEVICES, linears, own_cache, watched  # noqa: F401
from record_helpers import Lambda

pytestmark = [pytest.mark.filterwarnings("ignore::offsim.PlanWarning"), pytest.mark.usefixtures("small_heap")]
LAYER = 64 * 64 * 4
X = torch.linspace(-1, 1, 128).reshape(2, 64)
MEMORY = 6 * LAYER


def apply(model, has_plan, device, folder):
    """Either way, some layers are resident and others streamed."""
    if not has_plan:
        return offsim.apply(model, memory=MEMORY, device=device)
    return Subject(folder, model, [lambda it: it(X)] * 3).apply(device, resident=["0", "1"], disk=["2"])


def check(model, plain, rows=2):
    """The first call of a size is recorded, and the second changes the plan."""
    x = X[:1].repeat(rows, 1)
    assert_close([model(x) for _ in range(3)], [plain(x)] * 3)


@torch.no_grad()
@pytest.mark.parametrize("has_plan", [False, True])
def test_on_the_cpu_a_view_follows_its_weight_from_before_apply_until_after_remove(has_plan, tmp_path):
    models = model, plain = linears(), linears()
    views = [[*each.state_dict().values(), each[3].weight.data[2:, 1]] for each in models]
    lone, plain_lone = (each[4].weight.data for each in models)

    def write_and_check(rows):
        for view in (*views[0], lone, *views[1], plain_lone):
            view.mul_(1.25)
        check(model, plain, rows)
        assert_close(*views)

    with apply(model, has_plan, "cpu", tmp_path) as applied:
        write_and_check(2)
        write_and_check(3)
        assert applied.on_demand_bytes == (0 if has_plan else 2 * 8 * LAYER)
    write_and_check(2)


@torch.no_grad()
@pytest.mark.parametrize(("device", "is_before"), [("cpu", True), ("cpu", False), ("cuda", False)])
def test_an_array_keeps_its_weights_memory_through_every_change_of_plan(device, is_before):
    models = model, plain = linears(), linears()

    def take():
        return [layer.weight.detach().numpy() for each in models for layer in each]

    arrays = take() if is_before else None
    with watched(device, model) as gpu, offsim.apply(model, memory=12 * LAYER, device=device):
        if device == "cpu":
            check(model, plain)
        arrays = arrays or take()
        for rows in 2, 3, 4:
            if device == "cuda":
                gpu.synchronize()
            for array in arrays:
                array *= 1.25
            check(model, plain, rows)
    assert_close(model.state_dict(), plain.state_dict())


def test_on_a_gpu_a_view_follows_its_weight_through_every_change_of_plan():
    models = model, plain = linears(), linears()
    with watched("cuda", model) as gpu:
        with offsim.apply(model, memory=MEMORY):
            check(model, plain)
            views = [view for each in models for view in each.state_dict().values()]
            for rows in 3, 4:
                check(model, plain, rows)
                for view in views:
                    view.mul_(1.25)
                check(model, plain, rows)
        assert gpu.device_bytes == 0
        for view in views:
            view.mul_(1.25)
        assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("has_plan", [False, True])
def test_on_a_gpu_a_backup_keeps_its_values_as_after_any_move(has_plan, tmp_path):
    model, plain = linears(), linears()
    before = model.state_dict()
    subject = Subject(tmp_path, model, [lambda it: it(X)] * 3)
    with watched("cuda", model), subject.apply(disk="*") if has_plan else offsim.apply(model, memory=MEMORY):
        during = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
        for weight in model.parameters():
            weight.data += 1
        assert not torch.equal(model(X), plain(X))
        assert_close([before, during], [plain.state_dict()] * 2)
        model.load_state_dict(before)
        check(model, plain)


def by_extension(tensor):
    """Its memory as C++ gets it, with no call that Python could see."""
    with torch._C.DisableTorchFunctionSubclass():
        return array_at(torch._C.TensorBase.data_ptr(tensor), tensor)


def count_by_extension(self, x):
    by_extension(self.calls)[:] += 1
    return x * float(by_extension(self.calls)[0])


def count_by_extension_and_read(self, x):
    by_extension(self.calls)[:] += 1
    return x * self.calls


def count_around_a_child(self, x):
    return count_by_extension(self, self.child(x))


def count_by_a_kept_address(self, x):
    self.address = getattr(self, "address", None) or self.calls.data_ptr()
    (calls := array_at(self.address, self.calls))[:] += 1
    return x * float(calls[0])


def count_by_the_data_of_a_view(self, x):
    torch.flatten(self.calls.view(8, 8)).data.add_(1)
    return x * self.calls


@DEVICES
@pytest.mark.parametrize(
    "forward",
    [
        count_by_extension,
        count_by_extension_and_read,
        count_around_a_child,
        count_by_a_kept_address,
        count_by_the_data_of_a_view,
    ],
)
def test_a_write_that_pytorch_does_not_count_is_kept(forward, device):
    child = {"child": nn.Identity()} if forward is count_around_a_child else {}
    model = linears().insert(4, Lambda(forward, calls=nn.Parameter(torch.ones(64)), **child))
    plain = copy.deepcopy(model)
    with watched(device, model), offsim.apply(model, memory=3 * LAYER, device=device):
        for _ in range(4):
            assert_close(model(X), plain(X))
    assert model[4].calls.tolist() == [5] * 64


@pytest.mark.parametrize("reader", ["extension", "operator", "operator after a child"])
@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize("has_plan", [False, True])
def test_an_extension_may_begin_to_write_after_the_recorded_pass(has_plan, kind, reader, tmp_path):
    def count_later(self, x):
        if reader == "extension":
            by_extension(self.calls)[:] += is_counting
            return x * float(by_extension(self.calls)[0]) + self.bias
        x = (self.child(x) if self._modules else x) * self.calls[:64]
        by_extension(self.calls)[:] += is_counting
        return x + self.bias

    def layer():
        child = {"child": nn.LayerNorm(64)} if reader == "operator after a child" else {}
        return Lambda(count_later, calls=kind(torch.ones(4096)), bias=nn.Parameter(torch.ones(64)), **child)

    is_counting = False
    model = nn.Sequential(*(layer() for _ in range(8)))
    plain, subject = copy.deepcopy(model), Subject(tmp_path, model, [lambda it: it(X)] * 3)
    with watched("cuda", model), subject.apply() if has_plan else offsim.apply(model, memory=4 * LAYER):
        check(model, plain)
        is_counting = True
        assert_close(model(X), plain(X))
    assert [layer.calls.tolist() for layer in model] == [[2] * 4096] * 8


def late_writers(count, make_block=lambda layer: layer):
    """Returns the model, and a list. While that has an item, each layer adds 1 to its 16 KiB of weights."""

    @torch.compiler.disable
    def count_later(self, x):
        assert self.calls.device == x.device
        by_extension(self.calls)[:] += len(switch)
        return x * self.calls[:64]

    switch = []
    layers = (Lambda(count_later, calls=nn.Parameter(torch.ones(4096))) for _ in range(count))
    return nn.Sequential(*map(make_block, layers)), switch


@torch.no_grad()
def test_an_extension_may_begin_to_write_inside_a_compiled_block():
    model, switch = late_writers(8, lambda layer: nn.Sequential(layer, nn.ReLU()))
    for block in model:
        block.compile(backend="eager")
    with offsim.apply(model, memory=4 * LAYER, device="cpu"):
        check(model, torch.relu)
        switch.append(True)
        assert_close(model(X), torch.relu(X) * 2**8)
    assert [block[0].calls.tolist() for block in model] == [[2] * 4096] * 8


@torch.no_grad()
def test_a_compiled_block_may_give_its_childs_weight_to_an_extension():
    @torch.compiler.disable
    def count(norm):
        by_extension(norm.weight)[:] += 1

    def forward(self, x):
        count(self.norm)
        return self.linear(self.norm(x))

    model = nn.Sequential(
        *(Lambda(forward, norm=nn.LayerNorm(64), linear=nn.Linear(64, 64)) for _ in range(8))
    )
    for block in model:
        block.compile(backend="eager")
    with offsim.apply(model, memory=4 * LAYER, device="cpu"):
        for _ in range(3):
            model(X)
    assert [block.norm.weight.tolist() for block in model] == [[4] * 64] * 8


@torch.no_grad()
def test_an_extension_may_begin_to_write_while_no_plan_fits(monkeypatch):
    def refuse(*_):
        raise offsim.NoPlanError("nothing fits")

    monkeypatch.setattr("offsim.runtime.automatic.decisions.own_plan", refuse)
    model, switch = late_writers(8)
    with watched("cuda", model), offsim.apply(model, memory=12 * LAYER) as applied:
        check(model, nn.Identity())
        assert applied.plan is None
        switch.append(True)
        assert_close(model(X), X * 2**8)
    assert [layer.calls.tolist() for layer in model] == [[2] * 4096] * 8


@torch.no_grad()
def test_the_copy_that_shows_such_a_write_counts_towards_the_memory():
    model, _ = late_writers(8)
    with watched("cuda", model) as gpu, offsim.apply(model, memory=4 * LAYER) as applied:
        check(model, nn.Identity())
        assert applied.plan is not None
        assert gpu.peak_device_bytes <= 4 * LAYER
    with pytest.raises(offsim.NoPlanError), offsim.apply(model, memory=3 * LAYER // 2, device="cpu"):
        model(X)


@pytest.mark.parametrize(
    "forward",
    [count_by_extension, count_by_extension_and_read, count_by_a_kept_address, count_by_the_data_of_a_view],
)
def test_a_plan_made_beforehand_keeps_such_a_write_too(forward, tmp_path):
    model = linears().insert(4, Lambda(forward, calls=nn.Parameter(torch.ones(64))))
    plain, subject = copy.deepcopy(model), Subject(tmp_path, copy.deepcopy(model), [lambda it: it(X)] * 3)
    subject.model = model
    with watched("cuda", model), subject.apply(depth=0):
        for _ in range(4):
            assert_close(model(X), plain(X))
    assert model[4].calls.tolist() == [5] * 64
