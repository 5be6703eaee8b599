"""Random sequences of what a user can do, on a planned model and on a plain twin, which must stay equal.

OFFSIM_TWIN_SEEDS sets how many sequences run on each device.
"""

import contextlib
import copy
import os
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import offsim
from apply_helpers import WRITES, FakeCuda, RawScale, Subject
from apply_models import own_cache  # noqa: F401
from offsim.runtime.automatic import limits

pytestmark = [pytest.mark.filterwarnings("ignore::offsim.PlanWarning"), pytest.mark.usefixtures("small_heap")]

SEEDS = int(os.environ.get("OFFSIM_TWIN_SEEDS", "12"))
STEPS = 30
WIDTH, ORDER = 8, (0, 1, 2)
TOKENS = torch.tensor([1, 5, 2, 7])
PLANS = [
    {},
    {"depth": 0},
    {"arena": False, "depth": 2},
    {"buffer": "64KiB"},
    {"resident": ["blocks.1", "embed"]},
    {"stage_resident": ["blocks.0", "shift"], "groups": [["blocks.1", "blocks.2"]]},
    {"pass_resident": ["embed"], "resident": ["blocks.0.linear"], "buffer": "8KiB"},
    {"pageable": ["blocks.0"], "disk": ["blocks.1"], "groups": [["blocks.1"]]},
    {"policy": "prefetch"},
    {"pageable": ["blocks.0", "embed"], "disk": ["blocks.1", "blocks.2"], "read_ahead": 1000},
    {"pooled": True, "turns": [["blocks.0"], ["blocks.1", "embed"]], "disk": "*", "read_ahead": 300},
]
VIEWS = [lambda it: it.data, lambda it: it.detach(), lambda it: it[1:], lambda it: it.detach().data[:2]]


class InterruptedPassError(Exception):
    pass


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.raw = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), RawScale(WIDTH)
        self.gain = nn.Buffer(torch.rand(WIDTH))

    def forward(self, x, pause):
        y = self.linear(x)
        pause()
        return x + (self.raw(self.norm(y)) * self.gain).tanh()


class Net(nn.Module):
    """Has tied weights, buffers, a parameter of the root, and weights that only a raw kernel reads."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.rand(WIDTH))
        self.embed, self.head = nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, order=ORDER, pause=lambda: None):
        x = self.embed(TOKENS) + self.shift
        for index in order:
            pause()
            x = self.blocks[index](x, pause)
        return self.head(x)


NAMES = [name for name in Net().state_dict() if "num_batches" not in name]


class Side:
    """One of the two models. Both draw the same random numbers, so they do the same."""

    def __init__(self, model, seed, device, gpu=None):
        self.model, self.device, self.gpu, self.random = model, device, gpu, random.Random(seed)
        self.held = []  # tensors that share a weight's memory, or once did
        self.did = []

    def values(self, like, device=None):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        values = torch.rand(like.shape, generator=generator).to(like.dtype)
        return torch.empty(like.shape, dtype=like.dtype, device=device or self.device).copy_(values)

    def place(self):
        path, _, attribute = self.choose(NAMES).rpartition(".")
        return self.model.get_submodule(path), attribute

    def choose(self, options):
        self.did.append(choice := self.random.choice(options))
        return choice

    def do(self, actions):
        return getattr(self, self.choose(actions))()

    def write(self):
        tensor = getattr(*self.place())
        WRITES[self.choose(list(WRITES))](tensor, self.values(tensor))

    def keep_view(self):
        self.held.append(VIEWS[self.choose(range(len(VIEWS)))](getattr(*self.place())))

    def keep_array(self):
        if self.device == "cpu":
            self.held.append(torch.from_numpy(getattr(*self.place()).detach().numpy()))

    def write_held(self):
        if self.held:
            tensor = self.held[self.choose(range(len(self.held)))]
            tensor.data.copy_(self.values(tensor))

    def drop_held(self):
        self.held.clear()

    def share(self):
        tensor = getattr(*self.place())
        self.held.append(value := self.values(tensor))
        tensor.data = value

    def replace(self):
        module, attribute = self.place()
        old = getattr(module, attribute)
        value = self.choose([self.values, lambda it: it.data, lambda it: it.data.flip(0)])(old)
        setattr(module, attribute, nn.Parameter(value) if isinstance(old, nn.Parameter) else value)

    def tie(self):
        first, second = (self.model.blocks[self.choose(range(4))].linear for _ in range(2))
        if self.choose([True, False]):
            first.weight = second.weight
        else:
            first.weight.data = second.weight.data

    def load(self):
        device = self.choose(["cpu", self.device])
        state = {key: self.values(it, device) for key, it in self.model.state_dict().items()}
        for tensor in state.values() if self.gpu and device == "cpu" else ():
            self.gpu.follow(tensor, None)
        self.model.load_state_dict(state, assign=self.choose([True, False, False]))
        if device != self.device:  # until the next call, what was assigned is on the host
            return self.call()
        return None

    def cast(self):
        self.model.to(self.choose([torch.float32, torch.float64]))

    def cast_block_and_back(self):
        block = self.model.blocks[self.choose(range(4))]
        dtype = block.gain.dtype
        block.half().to(dtype)

    def toggle_training(self):
        self.model.train(not self.model.training)

    def call(self):
        return self.model()

    def call_otherwise(self):
        return self.model(self.choose([(), (2, 0), (1, 1, 3), (0, 1, 2, 3)]))

    def call_block(self):
        block = self.model.blocks[self.choose(range(4))]
        return block(self.values(self.model.embed.weight), lambda: None)

    def call_and_act(self):
        actions = ["write"] * 4 + ["keep_view", "write_held", "share", "replace", "fail"]
        with contextlib.suppress(InterruptedPassError):
            return self.model(ORDER, lambda: self.random.random() < 0.3 and self.do(actions))

    def fail(self):
        raise InterruptedPassError


ACTIONS = ["call"] * 6 + ["write", "call_and_act"] * 3 + ["keep_view", "write_held", "drop_held"] * 2
ACTIONS += ["keep_array", "share", "replace", "tie", "load", "cast", "cast_block_and_back"]
ACTIONS += ["toggle_training", "call_otherwise", "call_block"]


def assert_same(actual, expected):
    actual, expected = tree_map_only(torch.Tensor, lambda it: it.cpu(), (actual, expected))
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    subject = Subject(tmp_path_factory.mktemp("twin"), Net().eval(), [lambda it: it()] * 4)
    paths = [subject.folder / f"program{index}.json" for index in range(len(PLANS))]
    for path, decisions in zip(paths, PLANS, strict=True):
        offsim.lower(subject.plan(**decisions), workload=subject.workload).save(path)
    return paths


def start_afresh(sides):
    """A plan is for the model as it was recorded, and a move parts a weight from its views."""
    for side in sides:
        state = {key: tensor.clone() for key, tensor in side.model.state_dict().items()}
        side.model = Net().eval()
        side.model.load_state_dict(state)
        side.held.clear()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("seed", "has_plan"),
    [(seed, True) for seed in range(SEEDS)] + [(seed + 4, False) for seed in range(SEEDS // 3)],
)
def test_a_planned_model_stays_equal_to_its_plain_twin(seed, has_plan, device, programs, monkeypatch):
    def apply():
        if has_plan:
            return offsim.apply(planned.model, chance.choice(programs), device=device)
        return offsim.apply(planned.model, device=device)

    # As memory that is free, this is no limit that weights which must stay could break.
    monkeypatch.setattr(limits.Limits, "memory", lambda *_: chance.choice([1800, 2400, 9000]))
    monkeypatch.setitem(limits.MACHINE_OPTIONS, "cuda", {"gpu": "ideal"})
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model, gpu = Net().eval(), FakeCuda()
    in_inference_mode = seed % 3 == 0  # throughout, since PyTorch refuses later writes to what it made
    with torch.inference_mode(seed % 6 == 0):
        sides = planned, plain = Side(copy.deepcopy(model), seed, device, gpu), Side(model, seed, device)
    with (
        gpu.installed() if device == "cuda" else contextlib.nullcontext(),
        torch.inference_mode() if in_inference_mode else torch.no_grad(),
    ):
        gpu.load(planned.model)
        applied = apply()
        for _ in range(STEPS):
            assert_same(*(side.do(ACTIONS) for side in sides))
            if chance.random() < 0.2:  # not always, since looking is a use too
                assert_same(planned.model.state_dict(), plain.model.state_dict())
                assert_same(planned.held, plain.held)
            assert gpu.hazards == []
            if chance.random() < 0.04:
                applied.remove()
                assert_same(planned.model.state_dict(), plain.model.state_dict())
                start_afresh(sides)
                gpu.load(planned.model)
                applied = apply()
        assert_same(planned.model(), plain.model())
        applied.remove()
        assert (gpu.hazards, gpu.registered) == ([], {})
        assert not any(map(gpu.is_on_device, planned.model.state_dict().values()))
    tensors = (*planned.model.parameters(), *planned.model.buffers())
    assert {type(tensor) for tensor in tensors} == {torch.Tensor, nn.Parameter}
    assert_same(planned.model.state_dict(), plain.model.state_dict())
