"""The `with` block: what it leaves behind, what counts as a pass, and the file."""

import copy
import gzip
import inspect
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKL
from torch import nn
from torch._dynamo.testing import CompileCounter

import offsim
from record_helpers import Lambda, Stack, attributes, entered, kernels, recorded

GRAD_MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
MODELS = {
    "stack": Stack,
    "fused-layer": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "fused-attention": lambda: Lambda(
        lambda self, x: self.attn(x, x, x)[1], attn=nn.MultiheadAttention(8, 2, batch_first=True)
    ),
    "strided-linear": lambda: Lambda(lambda self, x: self.fc(x.transpose(0, 1)), fc=nn.Linear(8, 8)),
    "norm-and-conv": lambda: nn.Sequential(nn.RMSNorm(8), nn.Conv1d(5, 4, 3), nn.Upsample(scale_factor=2)),
    "conjugate": lambda: Lambda(lambda _, x: torch.linalg.vecdot(torch.fft.fft(x), torch.fft.ifft(x))),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_outputs_are_bit_equal_and_the_recording_is_the_same_in_every_grad_mode(build):
    model, x = build().eval(), torch.randn(3, 5, 8)
    with torch.no_grad():
        expected = model(x)
    workloads = []
    for mode in GRAD_MODES:
        with mode(), offsim.record(model) as recording:
            before = torch.is_grad_enabled()
            assert torch.equal(model(x), expected)
            assert torch.is_grad_enabled() == before
        workloads.append(recording.to_dict())
    assert workloads[0] == workloads[1] == workloads[2]


def test_autocast_still_applies_inside_composite_operators():
    model = Lambda(lambda self, x: torch.einsum("ab,cb->ac", x, self.fc(x).float()), fc=nn.Linear(8, 8))
    x = torch.randn(4, 8)
    with torch.no_grad(), torch.autocast("cpu", cache_enabled=False):
        expected = model(x)
        with offsim.record(model) as recording:
            assert torch.equal(model(x), expected)
    component = recording.to_dict()["components"][0]
    assert [kernel["dtype"] for kernel in kernels(component) if kernel["flops"]] == ["bfloat16"] * 2


def test_the_model_is_left_as_found_however_often_it_is_recorded():
    model, x = Stack(), torch.ones(2, 8)
    model.first.forward = model.first.forward
    model.last.register_forward_hook(lambda *_: None)
    model.blocks.eval()
    before, set_attribute = attributes(model), nn.Module.__setattr__
    components = [recorded(model, x) for _ in range(12)]
    assert attributes(model) == before
    assert nn.Module.__setattr__ is set_attribute
    assert all(component == components[0] for component in components)


def test_an_exception_leaves_the_model_and_torch_as_found():
    model = Stack()
    before = attributes(model)
    with pytest.raises(RuntimeError, match="shapes"):
        recorded(model, torch.ones(2, 3))
    assert attributes(model) == before
    assert model(torch.ones(2, 8)).grad_fn is not None
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_pass_that_raised_is_not_kept():
    model = Lambda(lambda self, x: self.fc(x.sin() if len(x) == 3 else x), fc=nn.Linear(2, 2))
    with offsim.record(model) as recording:
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(3, 3))
        model(torch.ones(2, 2))
    assert recording.to_dict()["components"][0] == recorded(model, torch.ones(2, 2))


def test_forward_keeps_its_signature_and_a_copy_is_its_own_model():
    model = nn.Linear(2, 2)
    with offsim.record(model):
        assert list(inspect.signature(model.forward).parameters) == ["input"]
        twin = copy.deepcopy(model)
    assert twin.forward.__self__ is twin


def test_compiled_models_record_like_plain_ones_and_stay_compiled():
    model, x, counter = Stack(), torch.ones(2, 8), CompileCounter()
    expected = recorded(model, x)
    model.blocks[1] = torch.compile(model.blocks[1], backend=counter)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    compiled(x)
    assert recorded(compiled, x) == expected
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)
    assert counter.frame_count == 1


def test_equal_passes_are_stored_once():
    model = nn.Linear(2, 2)
    with offsim.record(model) as recording:
        for rows in 1, 1, 3, 1:
            model.forward(torch.ones(rows, 2))
    assert recording.to_dict()["stages"][0]["passes"] == [[0, 2], [1, 1], [0, 1]]


def test_a_pipeline_has_a_stage_for_each_run_and_keeps_idle_components():
    members = {"idle": nn.Linear(2, 2), "scheduler": object(), "b": nn.Linear(2, 2), "a": nn.Linear(2, 2)}
    with offsim.record(SimpleNamespace(components=members)) as recording:
        for name in "abba":
            members[name](torch.ones(2))
    workload = recording.to_dict()
    assert workload["pipeline"] == "SimpleNamespace"
    assert [component["name"] for component in workload["components"]] == ["a", "b", "idle"]
    assert workload["stages"] == [
        {"name": "a", "component": 0, "passes": [[0, 1]]},
        {"name": "b", "component": 1, "passes": [[0, 2]]},
        {"name": "a#2", "component": 0, "passes": [[0, 1]]},
    ]


def test_a_tiled_and_sliced_vae_call_is_one_pass_that_skips_the_root():
    vae = AutoencoderKL(block_out_channels=[4], norm_num_groups=2, sample_size=8).eval()
    vae.enable_tiling()
    vae.enable_slicing()
    before = attributes(vae)
    with offsim.record(SimpleNamespace(components={"vae": vae})) as recording:
        vae.decode(torch.ones(2, 4, 12, 12))
        vae.encode(torch.ones(1, 3, 8, 8))
    [component] = recording.to_dict()["components"]
    assert [each["entry"] for each in component["passes"]] == ["decode", "encode"]
    assert entered(component).count("decoder") == 2 * 4  # images x tiles
    assert "" not in entered(component)
    assert component["modules"][0]["block_modules"] == vae._group_offload_block_modules
    assert attributes(vae) == before


def test_a_direct_call_of_a_submodule_is_a_pass():
    model = Stack()
    with offsim.record(model) as recording:
        model.last(torch.ones(8))
    [component] = recording.to_dict()["components"]
    assert (component["passes"][0]["entry"], entered(component)) == ("last.forward", ["last"])


def test_a_component_that_calls_another_is_refused():
    inner = nn.Linear(2, 2)
    outer = Lambda(lambda _, x: inner(x))
    pipeline = SimpleNamespace(components={"outer": outer, "inner": inner})
    with offsim.record(pipeline), pytest.raises(offsim.RecordingError, match="another component"):
        outer(torch.ones(2))


def test_a_second_thread_inside_a_pass_is_refused():
    with ThreadPoolExecutor(1) as pool:
        model = Lambda(lambda self, x: pool.submit(self.fc, x).result(), fc=nn.Linear(2, 2))
        with pytest.raises(offsim.RecordingError, match="two threads"):
            recorded(model, torch.ones(2))


def test_recordings_do_not_nest():
    with offsim.record(Stack()), pytest.raises(offsim.RecordingError, match="one model at a time"):
        recorded(Stack(), torch.ones(8))


def test_something_that_is_no_model_is_refused():
    with pytest.raises(offsim.RecordingError, match="cannot record a str"):
        offsim.record("flux-dev")


def test_saving_without_a_pass_is_an_error_and_writes_nothing(tmp_path):
    with offsim.record(Stack()) as recording:
        pass
    with pytest.raises(offsim.RecordingError, match="no call of Stack"):
        recording.save(tmp_path / "model.json")
    assert list(tmp_path.iterdir()) == []


def test_a_gzipped_file_holds_the_plain_one_and_no_name_or_time(tmp_path):
    model = Stack()
    with offsim.record(model) as recording:
        model(torch.ones(8))
    recording.save(str(tmp_path / "a.json"))
    recording.save(tmp_path / "a.json.gz")
    plain, packed = (path.read_bytes() for path in sorted(tmp_path.iterdir()))
    assert json.loads(plain) == recording.to_dict()
    assert gzip.decompress(packed) == plain
    assert packed[3:8] == bytes(5)  # the header's flags and modification time


def test_importing_offsim_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, offsim; sys.exit('torch' in sys.modules)"], check=True)
