"""offsim.apply with no plan: it records, plans, keeps to its limits, and plans again."""

import copy
import functools
import gzip
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import offsim
from apply_models import (
    DEVICES,
    TOKENS,
    flux_pipeline,
    generate,
    linears,
    llama,
    own_cache,  # noqa: F401
    paint,
    watched,
    weight_bytes,
)
from offsim.runtime.automatic import decisions
from offsim.runtime.automatic.mapped_weights import MappedWeights
from record_helpers import Lambda

pytestmark = [pytest.mark.filterwarnings("error::offsim.PlanWarning"), pytest.mark.usefixtures("small_heap")]
LAYER = 64 * 64 * 4
X = torch.linspace(-1, 1, 128).reshape(2, 64)


@DEVICES
def test_the_first_pass_runs_on_demand_and_later_ones_follow_a_plan_within_the_memory(device):
    model = linears()
    expected, memory = model(X), 5 * LAYER + 4 * X.nbytes
    with watched(device, model) as gpu:
        with offsim.apply(model, memory=memory, device=device) as applied:
            assert (applied.plan, applied.uploaded_bytes) == (None, 0)
            assert torch.equal(model(X), expected)
            assert (applied.on_demand_bytes, gpu.peak_device_bytes) == (8 * LAYER, LAYER)
            for _ in range(3):
                assert torch.equal(model(X), expected)
            before = applied.uploaded_bytes
            assert torch.equal(model(X), expected)
            assert (
                3 * LAYER <= applied.uploaded_bytes - before == applied.plan.passes[3].h2d_bytes < 8 * LAYER
            )
            assert applied.on_demand_bytes == 8 * LAYER
            assert gpu.peak_device_bytes + 3 * X.nbytes <= memory  # with the input, and a layer's own two
        assert device == "cpu" or (gpu.device_bytes, gpu.registered) == (0, {})
    assert torch.equal(model(X), expected)


@functools.cache
def printed_code(workload):
    rows = offsim.sweep(workload, gpu="rtx-4090", memory="12GiB", steps=4).rows
    return next(row.python for row in rows if row.schedule in ("plan", "plan-for-apply") and row.python)


@DEVICES
@pytest.mark.parametrize(
    ("workload", "name", "build", "run"),
    [("sd15", "pipe", flux_pipeline, paint), ("llama-3-8b", "model", llama, generate)],
)
def test_the_code_that_a_sweep_prints_runs_as_it_is(workload, name, build, run, device, monkeypatch):
    model, code = build(), printed_code(workload)
    assert f'offsim.apply({name}, memory="12GiB")' in code
    if device == "cpu":
        monkeypatch.setattr(offsim, "apply", functools.partial(offsim.apply, device="cpu"))
    expected = run(model)
    with watched(device, model, machine=None) as gpu:
        exec(code, {name: model})
        for _ in range(2):
            assert_close(run(model), expected, rtol=0, atol=0)
        assert gpu.device_bytes > 0.9 * weight_bytes(model)  # it all fits, so it stays
        offsim.remove(model)


def test_on_a_gpu_the_plan_is_for_the_memory_that_is_free():
    model, x = linears(count=24, width=1024), torch.randn(1, 1024)  # 96 MiB
    expected = model(x)
    with watched("cuda", model, machine=None) as gpu:
        gpu.capacity = (256 + 80) << 20  # the planner's margin is 256 MiB
        with offsim.apply(model) as applied:
            for _ in range(3):
                assert torch.equal(model(x), expected)
            assert applied.plan.memory_bytes - applied.plan.context_bytes <= gpu.capacity + x.nbytes
            assert applied.pinned_bytes >= 16 << 20
            assert 16 << 20 < gpu.peak_device_bytes <= 80 << 20


def test_an_expanded_input_counts_as_the_memory_that_it_takes():
    model = Lambda(lambda self, x, mask: self.layers(x + mask[0]), layers=linears())
    mask = torch.ones(64).expand(1024, 64)
    with watched("cuda", model) as gpu, offsim.apply(model) as applied:
        gpu.capacity = 5 * LAYER
        model(X, mask), model(X, mask)
        assert applied.plan.memory_bytes == gpu.capacity + X.nbytes + 64 * 4


@DEVICES
def test_a_pipeline_that_does_not_fit_streams_and_plans_again_for_another_size(device):
    pipeline = flux_pipeline()
    expected, memory = {side: paint(pipeline, side) for side in (4, 8)}, weight_bytes(pipeline) * 2 // 3
    with watched(device, pipeline) as gpu, offsim.apply(pipeline, memory=memory, device=device) as applied:
        plans = []
        for side in 4, 8:
            assert torch.equal(paint(pipeline, side), expected[side])
            recorded = applied.on_demand_bytes
            assert torch.equal(paint(pipeline, side), expected[side])
            plans.append(applied.plan)
        assert torch.equal(paint(pipeline, 4), expected[4])  # which is recorded already
        assert applied.on_demand_bytes == recorded
        assert gpu.peak_device_bytes < memory
    assert [each.name for each in plans[0].stages[:2]] == ["transformer", "vae"]
    assert plans[0].text != plans[1].text


@DEVICES
def test_generate_follows_one_plan_while_the_cache_grows(device):
    model = llama()
    prompts = TOKENS, TOKENS[:, :3], TOKENS.repeat(2, 1)
    expected, memory = [generate(model, each) for each in prompts], weight_bytes(model) * 3 // 4
    with watched(device, model) as gpu, offsim.apply(model, memory=memory, device=device) as applied:
        assert_close(generate(model), expected[0], rtol=0, atol=0)
        # The prompt and the first token are recorded.
        assert applied.on_demand_bytes // weight_bytes(model) == 2
        recorded, plan = applied.on_demand_bytes, applied.plan
        assert_close([generate(model, each) for each in prompts[:2]], expected[:2], rtol=0, atol=0)
        assert (applied.on_demand_bytes, applied.plan) == (recorded, plan)
        assert_close(generate(model, prompts[2]), expected[2], rtol=0, atol=0)
        assert gpu.peak_device_bytes < memory


def test_a_cache_that_outgrows_its_room_takes_it_from_the_weights():
    model = llama()
    expected, memory = generate(model, count=40), weight_bytes(model) * 3 // 4
    with watched("cpu", model) as counted, offsim.apply(model, memory=memory, device="cpu") as applied:
        assert_close(generate(model, count=40), expected, rtol=0, atol=0)
        cache = 2 * 2 * (6 + 39) * 64 * 4  # keys and values of two layers
        assert counted.device_bytes + cache <= memory
        assert applied.on_demand_bytes < 8 * weight_bytes(model)


def test_an_encoder_decoder_generates():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(decoder_start_token_id=0, eos_token_id=None, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    expected = generate(model)
    with offsim.apply(model, memory=weight_bytes(model) // 2, device="cpu") as applied:
        assert_close(generate(model), expected, rtol=0, atol=0)
        recorded = applied.on_demand_bytes
        assert_close(generate(model), expected, rtol=0, atol=0)
        assert applied.on_demand_bytes == recorded


def test_experts_that_the_recording_did_not_choose_fit_in_the_memory_too():
    def forward(self, x, choice):
        return self.experts[choice](self.layers(x))

    model = Lambda(forward, layers=linears(), experts=nn.ModuleList(linears(3)))
    expected, memory = [model(X, choice) for choice in range(3)], 6 * LAYER + 4 * X.nbytes
    with watched("cpu", model) as counted, offsim.apply(model, memory=memory, device="cpu"):
        with pytest.warns(offsim.PlanWarning, match="departs"):
            assert_close([model(X, choice) for choice in (0, 0, 1, 2)], [expected[0], *expected])
        assert counted.peak_device_bytes + 3 * X.nbytes <= memory


def test_compiled_blocks_run_compiled_from_the_second_pass():
    model = nn.Sequential(*(Lambda(lambda self, x: self.layers(x), layers=linears(2)) for _ in range(6)))
    expected, backend = model(X), CompileCounter()
    torch.compiler.reset()
    for block in model:
        block.compile(backend=backend, fullgraph=True)
    with watched("cpu", model) as counted, offsim.apply(model, memory=7 * LAYER, device="cpu"):
        assert_close([model(X) for _ in range(3)], [expected] * 3)
        assert counted.peak_device_bytes <= 7 * LAYER
    assert backend.frame_count == 1


@pytest.mark.parametrize("is_cached_first", [False, True])
def test_a_step_cache_comes_and_goes_and_leaves_no_hook_behind(is_cached_first):
    pipelines = pipeline, plain = flux_pipeline(), flux_pipeline()
    config = diffusers.FirstBlockCacheConfig(threshold=0.9)

    def paint_latents(it):
        return paint(it, steps=3, output_type="latent")

    uncached = paint_latents(plain)
    for each in pipelines if is_cached_first else ():
        each.transformer.enable_cache(config)
    # So little memory that the blocks which the cache skips must be streamed.
    with offsim.apply(pipeline, memory=weight_bytes(pipeline) // 3, device="cpu") as applied:
        for each in () if is_cached_first else pipelines:
            each.transformer.enable_cache(config)
        with pytest.warns(offsim.PlanWarning, match="departs"):
            assert torch.equal(paint_latents(pipeline), cached := paint_latents(plain))
        assert not torch.equal(cached, uncached)
        pipeline.transformer.disable_cache()
        assert torch.equal(paint_latents(pipeline), uncached)
        recorded = applied.on_demand_bytes
        assert torch.equal(paint_latents(pipeline), uncached)
        assert applied.on_demand_bytes == recorded
    assert all(inspect.ismethod(module.forward) for module in pipeline.transformer.modules())


def test_two_threads_record_at_once_and_leave_pytorch_as_it_was():
    set_attribute = nn.Module.__setattr__
    first, second = linears(), linears()
    expected, has_begun, may_end = first(X), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool, offsim.apply(first, device="cpu"), offsim.apply(second, device="cpu"):
        calls = []

        def start_second(*_):
            calls.append(pool.submit(second, X))
            has_begun.wait(60)

        def outlast_first(*_):
            has_begun.set()
            may_end.wait(60)

        first[3].register_forward_hook(start_second)
        second[3].register_forward_hook(outlast_first)
        try:
            assert_close(first(X), expected)
        finally:
            may_end.set()
        assert_close(calls[0].result(), expected)
    assert nn.Module.__setattr__ is set_attribute
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=(backend := CompileCounter()))(X)
    assert backend.frame_count == 1


def test_autocast_keeps_no_casts_of_the_weights():
    model = linears(16)
    with torch.autocast("cpu"), torch.no_grad():
        expected = model(X)
    # The casts of all would take eight layers.
    with offsim.apply(model, memory=4 * LAYER, device="cpu"), torch.autocast("cpu"), torch.no_grad():
        assert_close([model(X) for _ in range(3)], [expected] * 3, rtol=0, atol=0)


def test_a_limit_on_pytorchs_allocator_is_heeded(monkeypatch):
    model = linears()
    with watched("cuda", model) as gpu, offsim.apply(model) as applied, monkeypatch.context() as patch:
        model(X)
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 4 * LAYER / gpu.capacity)
        assert applied.plan.memory_bytes == 4 * LAYER


def run_twice(model, x=X, memory=5 * LAYER):
    """Returns what was uploaded on demand."""
    with torch.no_grad():
        expected = model(x)
        with offsim.apply(model, memory=memory, device="cpu") as applied:
            assert_close([model(x), model(x)], [expected] * 2)
    return applied.on_demand_bytes


def test_recordings_and_plans_are_kept_by_the_models_fingerprint(tmp_path, monkeypatch):
    assert run_twice(linears()) == 8 * LAYER
    with monkeypatch.context() as patch:
        patch.delattr(decisions, "call")  # the planner
        assert run_twice(nn.Sequential(*reversed(linears())).eval()) == 0
    assert run_twice(linears(), memory=4 * LAYER) == 0
    assert run_twice(linears(), X[:1]) == 8 * LAYER
    assert run_twice(linears(7)) == 7 * LAYER
    for path in (tmp_path / "cache/offsim/plans").iterdir():
        path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()).replace(b"512", b"511")))
    assert run_twice(linears()) == 8 * LAYER
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert run_twice(linears()) == 8 * LAYER


def test_a_recording_is_not_used_on_a_gpu_of_another_generation():
    def recorded_bytes(capability):
        with watched("cuda", model := linears()), pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
            with offsim.apply(model, memory=5 * LAYER) as applied:
                model(X)
        return applied.on_demand_bytes

    assert [recorded_bytes(each) for each in ((8, 9), (7, 5), (8, 9))] == [8 * LAYER, 8 * LAYER, 0]


def test_another_attention_kernel_is_recorded_anew():
    pipeline = flux_pipeline()
    with offsim.apply(pipeline, device="cpu") as applied:

        def is_recorded():
            before = applied.on_demand_bytes
            paint(pipeline, steps=1, output_type="latent")
            return applied.on_demand_bytes > before

        assert [is_recorded(), is_recorded()] == [True, False]
        with sdpa_kernel(SDPBackend.MATH):
            assert is_recorded()
        with diffusers.attention_backend("_native_math"):
            assert is_recorded()
        assert not is_recorded()
        pipeline.transformer.set_attention_backend("_native_math")
        assert is_recorded()


def test_a_kept_recording_that_the_code_no_longer_follows_is_made_again():
    assert run_twice(Lambda(lambda self, x: self.layers[:4](x), layers=linears())) == 4 * LAYER
    model = Lambda(lambda self, x: self.layers[4:](x), layers=linears())
    expected = model(X)
    with offsim.apply(model, memory=5 * LAYER, device="cpu") as applied:
        with pytest.warns(offsim.PlanWarning, match="departs"):
            assert_close([model(X) for _ in range(4)], [expected] * 4)
        assert applied.on_demand_bytes == 2 * 4 * LAYER


@DEVICES
def test_a_plan_whose_buffers_the_device_refuses_gives_way_to_a_smaller_one(device, monkeypatch):
    model = linears()
    expected = model(X)
    with watched(device, model) as gpu, offsim.apply(model, memory=9 * LAYER, device=device) as applied:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 30, 1 << 30))
        gpu.capacity = 5 * LAYER
        with pytest.warns(offsim.PlanWarning, match="ran out of memory.*pass memory='[0-9]+B'"):
            assert_close([model(X) for _ in range(3)], [expected] * 3)
        assert 4 * LAYER < applied.plan.memory_bytes < 6 * LAYER
        assert applied.on_demand_bytes == 8 * LAYER
        monkeypatch.undo()


def fails_once():
    def hook(*_):
        handle.remove()
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def put_on(module):
        nonlocal handle
        handle = module.register_forward_pre_hook(hook)

    handle = None
    return put_on


@pytest.mark.parametrize(
    ("effect", "is_repeated"),
    [
        (lambda self, x, rest: x + rest[0], True),
        (lambda self, x, rest: x + rest.pop(), False),
        (lambda self, x, rest: rest[0].add_(x), False),
        (lambda self, x, rest: x + torch.rand(()), False),
        (lambda self, x, rest: setattr(self, "calls", getattr(self, "calls", 0) + 1) or x, False),
    ],
)
def test_a_call_that_runs_out_midway_is_repeated_only_if_it_has_no_effects(effect, is_repeated):
    model = Lambda(lambda self, x, rest: self.layers(effect(self, x, rest)), layers=linears())

    def call(it):
        torch.manual_seed(0)
        return it(X, [X.clone()])

    expected = call(copy.deepcopy(model))
    with offsim.apply(model, memory=6 * LAYER, device="cpu") as applied:
        call(model), call(model)
        fails_once()(model.layers[5])
        if is_repeated:
            with pytest.warns(offsim.PlanWarning, match="the call is repeated"):
                assert_close(call(model), expected)
        else:
            with pytest.raises(torch.OutOfMemoryError, match=r"was not repeated.*pass memory='\d+B'"):
                call(model)
        assert_close(call(model), expected)
        assert applied.plan.memory_bytes <= 0.85 * 6 * LAYER


def test_what_cannot_fit_is_refused_with_what_it_needs():
    model = linears()
    with pytest.raises(offsim.NoPlanError, match=f"0.weight takes at least {LAYER}B"):
        offsim.apply(model, memory=LAYER - 1, device="cpu")
    with offsim.apply(model, memory=2 * LAYER, device="cpu"), torch.no_grad():
        with pytest.raises(offsim.NoPlanError, match=f"takes at least {3 * LAYER}B"):
            model(torch.ones(64, 64))  # as large as a layer, as is the first result
        assert_close([model(X), model(X)], [linears()(X)] * 2)
    with watched("cuda", model, machine=None), pytest.raises(offsim.NoPlanError, match="before any weight"):
        offsim.apply(model, ram="1GiB")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "12 GBs"}, "12 GBs"),
        ({"ram": "much"}, "much"),
        ({"steps": 0}, "steps is 0"),
        ({"workload": "flux-dev"}, "give that plan"),
        ({"plan": "plan.json", "memory": "1GiB"}, "a plan has its own limits"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(options, message):
    model = linears()
    with pytest.raises(offsim.InputError, match=message):
        offsim.apply(model, device="cpu", **options)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def file_behind(tensor):
    with torch._C.DisableTorchFunction():
        address = tensor.data_ptr()
    for row in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        start, end = (int(each, 16) for each in row[0].split("-"))
        if start <= address < end:
            return row[5] if row[4] != "0" else None
    return None


def bytes_in_ram(model, gpu):
    """Of the weights that are neither in a file nor on the fake GPU."""
    with torch._C.DisableTorchFunction():
        return sum(it.nbytes for it in model.parameters() if not gpu.is_on_device(it) and not file_behind(it))


def test_weights_stream_from_their_mapped_checkpoint_when_ram_is_short(tmp_path):
    plain = llama()
    plain.save_pretrained(tmp_path / "llama")
    checkpoint = tmp_path / "llama/model.safetensors"
    saved, model = checkpoint.read_bytes(), transformers.LlamaForCausalLM.from_pretrained(checkpoint.parent)
    size = weight_bytes(model)
    with watched("cuda", model) as gpu, offsim.apply(model, memory=size * 2 // 3, ram=size // 5) as applied:
        for tokens in TOKENS, TOKENS, TOKENS, TOKENS.repeat(1, 2), TOKENS:  # the fourth is recorded anew
            assert_close(model(tokens, use_cache=False).logits, plain(tokens, use_cache=False).logits)
            assert bytes_in_ram(model, gpu) <= size // 5
            assert {file_behind(it) for it in model.parameters()} - {None} == {str(checkpoint)}
        assert applied.plan.components[0].disk_bytes >= size // 3 - size // 5
        for each in (*model.parameters(), *plain.parameters()):
            each.mul_(1.5)
        for tokens in TOKENS, TOKENS.repeat(1, 3), TOKENS:
            assert_close(model(tokens, use_cache=False).logits, plain(tokens, use_cache=False).logits)
    assert_close(model.state_dict(), plain.state_dict())
    assert checkpoint.read_bytes() == saved


def test_weights_that_no_checkpoint_holds_wait_in_files_beyond_the_ram_that_is_given():
    model = linears()
    expected = model(X).detach()
    with watched("cuda", model) as gpu, offsim.apply(model, memory=4 * LAYER, ram=3 * LAYER):
        for _ in range(3):
            assert bytes_in_ram(model, gpu) <= 3 * LAYER
            assert torch.equal(model(X), expected)
    assert torch.equal(model(X), expected)


def test_a_weights_file_never_has_a_name_that_a_kill_could_leave(untouched_folder):
    files = MappedWeights(untouched_folder)
    mapped = files._written(torch.arange(200, dtype=torch.uint8), untouched_folder)
    assert (mapped.tolist(), untouched_folder.stat().st_mtime) == (list(range(200)), 0)
    assert file_behind(mapped).startswith(str(untouched_folder))


@pytest.mark.parametrize(
    ("workload", "options", "reason"),
    [
        ("llama-3-8b", {"weights": "q4_k_m", "memory": "4GiB"}, "offsim.apply"),  # its plan is ggml's
        ("llama-3-8b", {"weights": "awq", "memory": "5GiB"}, "does not move this model's awq weights"),
        ("two-block", {"compile": "full", "memory": "2300MiB"}, "compiled as a whole"),
    ],
)
def test_a_plan_that_apply_cannot_run_has_no_code_to_paste(workload, options, reason):
    plan = offsim.plan(workload, gpu="rtx-4090", steps=2, frontier=0, **options)
    assert (plan.python, plan.runnable) == (None, False)
    assert reason in plan.why_not_runnable


def test_a_plan_file_is_pasted_only_where_it_names_the_live_models_tensors(tmp_path, table):
    def code(workload, **options):
        size = offsim.simulate(workload, "resident", gpu="ideal", **options).peak_device_bytes
        machine = {"gpu": "ideal", "link": "1GB/s", "memory": size * 9 // 10}
        return offsim.plan(workload, frontier=0, output=tmp_path / "p.json", **machine, **options).python

    assert "p.json" in code("two-block", steps=8)
    assert "offsim.apply(model, memory=" in code("two-block", steps=8, weights="4bit")
    assert "offsim.apply(model, memory=" in code(table, steps=8)
