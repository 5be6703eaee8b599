"""Tiny models with their plans, and what a plan's program expects of the fake GPU."""

import copy
import ctypes
import itertools
import json
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

import offsim
from observe_offload.fake_cuda import FakeCuda
from observe_offload.models import CASES

PASSES = 4


def array_at(address, like):
    kind = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}[like.dtype]
    return np.ctypeslib.as_array((kind * like.numel()).from_address(address))


class RawScale(nn.Module):
    """Takes all addresses and then runs its kernel, as Triton's launcher does."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.rand(width)), nn.Parameter(torch.rand(width))

    def forward(self, x):
        tensors = self.weight, self.bias, x, (out := torch.empty_like(x))
        addresses = [tensor.data_ptr() for tensor in tensors]
        weight, bias, source, target = map(array_at, addresses, tensors)
        target[:] = (source.reshape(-1, len(weight)) * weight + bias).ravel()
        return out


def add_to_data(tensor, values):
    tensor.data += values


def set_row(tensor, values):
    tensor[0] = values[0]


def assign_and_undo(tensor, values):
    old = tensor.data
    tensor.data = values
    tensor.data = old.add_(values)


def write_to_address(tensor, values):
    array_at(tensor.data_ptr(), tensor)[:] = 0.5


# Each changes `tensor`, given values of its shape and type.
WRITES = {
    "in place": lambda tensor, values: tensor.add_(values),
    "by a number": lambda tensor, values: tensor.mul_(0.5),
    "copy": lambda tensor, values: tensor.copy_(values, non_blocking=True),
    "data": lambda tensor, values: tensor.data.add_(values),
    "data +=": add_to_data,
    "data =": lambda tensor, values: setattr(tensor, "data", values),
    "data = from the old": lambda tensor, values: setattr(tensor, "data", tensor.data * values),
    "data = and back": assign_and_undo,
    "detach": lambda tensor, values: tensor.detach().mul_(values),
    "data of detach": lambda tensor, values: tensor.detach().data.copy_(values),
    "view": lambda tensor, values: tensor.view(-1)[1:].zero_(),
    "data of a view": lambda tensor, values: tensor[1:].data.add_(values[1:]),
    "view by a function": lambda tensor, values: torch.flatten(tensor).fill_(0.25),
    "chunk": lambda tensor, values: tensor.chunk(2)[1].mul_(0.5),
    "item": set_row,
    "out": lambda tensor, values: torch.mul(values, 2, out=tensor),
    "foreach": lambda tensor, values: torch._foreach_add_([tensor], [values]),
    "init": lambda tensor, values: nn.init.constant_(tensor, 0.125),
    "address": write_to_address,
}


class Subject:
    """A model, its recording, and the outputs of a copy that no plan touches."""

    def __init__(self, folder, model, calls):
        self.folder, self.model, self.calls = folder, model, calls
        self.steps = None
        self.reference = copy.deepcopy(model)
        with offsim.record(model) as recording:
            for call in calls:
                call(model)
        self.workload = folder / "workload.json"
        recording.save(self.workload)

    def plan(self, **decisions):
        """Written by hand. What it does not name is streamed."""
        path = self.folder / "plan.json"
        if "policy" not in decisions:
            decisions = {"arena": True} | decisions
        path.write_text(json.dumps({"format": "offsim-plan", "version": 1, **decisions}))
        return path

    def apply(self, device=None, **decisions):
        plan = self.plan(**decisions)
        return offsim.apply(self.model, plan, workload=self.workload, device=device, steps=self.steps)

    def check(self, *calls):
        for call in calls or self.calls:
            with torch.no_grad():
                torch.testing.assert_close(call(self.model), call(self.reference), rtol=1e-5, atol=1e-6)

    @contextmanager
    def on_fake_gpu(self):
        """Fails on any hazard."""
        with FakeCuda().installed() as gpu:
            gpu.load(*getattr(self.model, "components", {"": self.model}).values())
            yield gpu
            assert gpu.hazards == [], gpu.hazards


def subject_of(name, folder, passes=PASSES):
    case = CASES[name]
    torch.manual_seed(0)
    model = case.build().eval()
    inputs = [case.inputs(step) for step in range(passes)]
    entry = "__call__" if case.entry == "forward" else case.entry
    return Subject(folder, model, [lambda it, given=given: getattr(it, entry)(**given) for given in inputs])


def expected_logs(lowered):
    """For each pass, its operations on the device as the fake logs them."""
    buffers = lowered["buffers"]

    def is_allocation(buffer):
        return buffers[buffer]["place"] == "device" and buffers[buffer]["inside"] is None

    def logged(name, *arguments):
        match name, *arguments:
            case "allocate", buffer, stream if is_allocation(buffer):
                return name, buffers[buffer]["bytes"], stream
            case "free", buffer if is_allocation(buffer):
                return name, buffers[buffer]["bytes"]
            case "copy", source, target, stream, blocking:
                return (
                    "upload",
                    buffers[target]["bytes"],
                    stream,
                    blocking,
                    "pinned" in buffers[source]["place"],
                )
            case ("record_event", _, stream) | ("stream_wait", stream, _) | ("host_wait_stream", stream):
                return name, stream
            case ("launch", _, *_) | ("host_wait_event", _) | ("empty_cache",):
                return (name,)
        return None

    logs = []
    for repeat in (each for stage in lowered["stages"] for each in stage["passes"]):
        log = filter(None, (logged(*op) for op in lowered["bodies"][repeat["body"]]))
        runs = itertools.groupby(log)
        logs += [[it for key, run in runs for it in ([key] if key == ("launch",) else run)]] * repeat["times"]
    return logs


def uploads(log):
    return [entry[1] for entry in log if entry[0] == "upload"]


def host_waits(log):
    return [entry for entry in log if entry[0].startswith("host_wait") or (entry[0] == "upload" and entry[3])]
