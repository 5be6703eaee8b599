"""offsim.apply on mixtures of experts: only the chosen ones move, and the outputs stay the plain model's."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import offsim
from apply_helpers import FakeCuda
from apply_models import DEVICES, TOKENS, generate, linears, own_cache, watched, weight_bytes  # noqa: F401
from expert_models import (
    EXPERT_BYTES,
    EXPERTS,
    LAYERS,
    TOP_K,
    chosen_count,
    listed_mixture,
    lru_misses,
    mixture,
    routing_of,
    write_routing,
)
from offsim.runtime.device import Device
from offsim.runtime.fetching.on_cpu import run_member
from record_helpers import Lambda

pytestmark = [pytest.mark.filterwarnings("error::offsim.PlanWarning"), pytest.mark.usefixtures("small_heap")]
ALL_EXPERT_BYTES = LAYERS * EXPERTS * EXPERT_BYTES
EXACT = {"rtol": 0, "atol": 0}
MODELS = {
    "eager": lambda: mixture("eager"),
    "grouped": lambda: mixture("grouped_mm"),
    "batched": lambda: mixture("batched_mm"),
    "list": listed_mixture,
}


class Lru(offsim.Policy):
    granularity = "expert"

    def __init__(self, slots):
        self.slots, self.held = slots, []

    def route(self, chosen):
        self.held = [unit for unit in self.held if unit not in chosen] + list(chosen)
        while len(self.held) > self.slots:
            self.drop(self.held.pop(0))
        for unit in chosen:
            self.upload(unit, stream=unit.expert % 2)

    def enter(self, unit):
        self.wait(unit)


def run_plain(model, tokens=TOKENS, count=6):
    with torch.no_grad(), routing_of(model) as calls:
        return generate(model, tokens, count), calls


@DEVICES
@pytest.mark.parametrize("schedule", ["expert-cache:slots=9,evict=lru", Lru(9)], ids=["cache", "policy"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_cache_uploads_what_it_misses(kind, schedule, device):
    model = MODELS[kind]()
    expected, calls = run_plain(model)
    with watched(device, model) as gpu:
        with offsim.apply(model, schedule, device=device) as applied:
            dense = applied.uploaded_bytes
            assert_close(generate(model, count=6), expected, **EXACT)
            assert applied.uploaded_bytes - dense == lru_misses(calls, 9) * EXPERT_BYTES
            assert (applied.on_demand_bytes, gpu.peak_device_bytes) == (0, dense + 9 * EXPERT_BYTES)
            assert device == "cpu" or applied.pinned_bytes == ALL_EXPERT_BYTES
        assert device == "cpu" or (gpu.device_bytes, gpu.registered) == (0, {})
    assert lru_misses(calls, 9) < chosen_count(calls)
    assert_close(generate(model, count=6), expected, **EXACT)


@pytest.mark.parametrize("kind", ["grouped", "list"])
def test_the_bytes_are_the_simulators_for_the_same_routing(kind, tmp_path):
    model = MODELS[kind]()
    expected, calls = run_plain(model, count=12)
    with offsim.record(model) as recording:
        generate(model, count=12)
    routing = {"routing": write_routing(tmp_path / "routing.csv", calls)} if kind != "list" else {}
    settings = "slots=2", "slots=5", "slots=10,evict=lfu", "slots=8,per_layer=true", "size=100KiB"
    for schedule in (*(f"expert-cache:{each}" for each in settings), Lru(8)):
        simulated = offsim.simulate(recording, schedule, gpu="ideal", **routing)
        with offsim.apply(model, schedule, device="cpu") as applied:
            before = applied.uploaded_bytes
            assert_close(generate(model, count=12), expected, **EXACT)
            assert applied.uploaded_bytes - before == sum(it.h2d_bytes for it in simulated.passes), schedule


@DEVICES
@pytest.mark.parametrize("kind", MODELS)
def test_with_no_plan_only_the_chosen_experts_move_from_the_first_pass_on(kind, device):
    model, prompt = MODELS[kind](), torch.arange(1, 11)[None]
    expected, calls = run_plain(model, prompt, 8)
    dense = weight_bytes(model) - ALL_EXPERT_BYTES
    gathered = (
        len(prompt[0]) * TOP_K * EXPERT_BYTES * (kind == "batched")
    )  # it copies an expert for each token
    memory = dense + ALL_EXPERT_BYTES * 7 // 8 + gathered
    with watched(device, model) as gpu, offsim.apply(model, memory=memory, device=device) as applied:
        assert_close(generate(model, prompt, 8), expected, **EXACT)
        recorded = applied.on_demand_bytes  # the prompt and the first token
        assert 0 <= recorded - 2 * dense - chosen_count(calls[: 2 * LAYERS]) * EXPERT_BYTES < EXPERT_BYTES
        before, plan = applied.uploaded_bytes, applied.plan
        assert_close(generate(model, prompt, 8), expected, **EXACT)
        assert 0 < applied.uploaded_bytes - before < chosen_count(calls) * EXPERT_BYTES
        assert (applied.on_demand_bytes, applied.plan) == (recorded, plan)
        assert gpu.peak_device_bytes < memory


def test_the_plan_that_apply_made_simulates_to_the_bytes_that_it_uploads(tmp_path):
    model = mixture()
    _, calls = run_plain(model, count=12)
    with offsim.record(model) as recording:
        generate(model, count=12)
    with offsim.apply(model, memory=weight_bytes(model) * 3 // 4, device="cpu") as applied:
        generate(model, count=12)
        plan = applied.plan
    simulated = offsim.simulate(
        recording, plan, gpu="ideal", routing=write_routing(tmp_path / "r.csv", calls)
    )
    with offsim.apply(model, plan, device="cpu") as applied:
        before = applied.uploaded_bytes
        generate(model, count=12)
        assert applied.uploaded_bytes - before == sum(it.h2d_bytes for it in simulated.passes) > 0


def test_a_fused_tensor_that_exceeds_the_memory_is_no_obstacle():
    model = mixture(num_local_experts=32)
    expected, _ = run_plain(model)
    memory = model.model.layers[0].mlp.experts.gate_up_proj.nbytes * 3 // 4
    with watched("cpu", model) as counted, offsim.apply(model, memory=memory, device="cpu"):
        assert_close(generate(model, count=6), expected, **EXACT)
        assert counted.peak_device_bytes < memory


def test_a_short_prompt_after_a_long_one_has_room_for_the_copies_that_a_gpu_makes(monkeypatch):
    # At 1 GB/s, the default implementation copies an expert for each choice of up to 11 tokens.
    monkeypatch.setitem(transformers.integrations.moe._DEVICE_STRATEGIES, "cpu", lambda _: (1e9, False))
    model, long, short = mixture("auto"), torch.arange(1, 17)[None], torch.arange(1, 12)[None]
    expected, _ = run_plain(model, short, 3)
    copies = short.numel() * TOP_K * EXPERT_BYTES
    with offsim.apply(model, memory=copies + weight_bytes(model), device="cpu") as applied:
        for prompt in long, long, short:
            generate(model, prompt, 3)
        assert_close(generate(model, short, 3), expected, **EXACT)
        assert applied.plan["peak_device_bytes"] > copies


def test_a_long_text_needs_few_plans():
    model = mixture("batched_mm")
    expected, _ = run_plain(model, TOKENS[:, :1], 60)
    with offsim.apply(model, memory=weight_bytes(model), device="cpu") as applied:
        assert_close(generate(model, TOKENS[:, :1], 60), expected, **EXACT)
        a_pass = weight_bytes(model) - ALL_EXPERT_BYTES + LAYERS * TOP_K * EXPERT_BYTES
        assert applied.on_demand_bytes // a_pass < 10  # recorded passes


def test_experts_that_fit_stay_on_the_device():
    model = mixture()
    with offsim.apply(model, memory=2 * weight_bytes(model), device="cpu") as applied:
        generate(model, TOKENS[:, :1])
        before = applied.uploaded_bytes
        generate(model, TOKENS[:, 1:2], count=8)
        assert applied.uploaded_bytes == before


def test_every_way_to_generate_gives_the_plain_models_output():
    model = mixture()
    padded = {"input_ids": torch.tensor([[0, 0, 5, 6], [1, 2, 3, 4]])}
    padded["attention_mask"] = padded["input_ids"].ne(0).long()
    ways = [
        {"input_ids": TOKENS, "do_sample": True},
        {"input_ids": TOKENS, "num_beams": 3},
        padded,
        padded | {"cache_implementation": "static"},
        {"input_ids": TOKENS.repeat(1, 4), "prefill_chunk_size": 16},
    ]

    def generate_all():
        torch.manual_seed(1)
        outputs = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 4}
        return [(it.sequences, it.logits) for it in (model.generate(**way, **outputs) for way in ways)]

    expected, memory = generate_all(), weight_bytes(model) * 9 // 10
    with watched("cpu", model) as counted, offsim.apply(model, memory=memory, device="cpu"):
        assert_close(generate_all(), expected, **EXACT)
        assert counted.peak_device_bytes < memory


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm", "auto", "raw"])
def test_transposed_experts_with_biases_run_under_any_implementation(implementation, monkeypatch):
    def raw(module, *args):
        """As a C++ extension does, it takes the tensors' memory without asking their class."""
        with torch._C.DisableTorchFunction():
            assert all(it.data_ptr() for it in (module.gate_up_proj, module.down_proj))
        return type(module).forward.__wrapped__(module, *args)

    monkeypatch.setitem(transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "raw", raw)
    model, prompt = mixture(implementation, "GptOss"), TOKENS.repeat(1, 4)
    expected, calls = run_plain(model, prompt)
    size = sum(it[0].nbytes for it in model.model.layers[0].mlp.experts.parameters())
    with offsim.apply(model, f"expert-cache:slots={EXPERTS}", device="cpu") as applied:
        before = applied.uploaded_bytes
        assert_close(generate(model, prompt, 6), expected, **EXACT)
        assert applied.uploaded_bytes - before == lru_misses(calls, EXPERTS) * size


def test_a_gpu_with_a_grouped_kernel_runs_each_expert_through_that(monkeypatch):
    model, groups = mixture().bfloat16(), []
    expected, _ = run_plain(model)
    with watched("cuda", model), offsim.apply(model, "expert-cache:slots=4"), monkeypatch.context() as patch:

        def _grouped_mm(rows, weight, real=torch._grouped_mm, **options):
            groups.append(len(weight))
            return real(rows, weight, **options)

        patch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        patch.setattr(torch, "_grouped_mm", _grouped_mm)
        assert_close(generate(model, count=6), expected, **EXACT)
    assert set(groups) == {EXPERTS}


def test_an_expert_that_is_called_with_no_token_is_not_uploaded():
    model = listed_mixture(calls_idle=True)
    expected, calls = run_plain(model)
    with watched("cuda", model), offsim.apply(model, "expert-cache:slots=9") as applied:
        before = applied.uploaded_bytes
        assert_close(generate(model, count=6), expected, **EXACT)
        assert applied.uploaded_bytes - before == lru_misses(calls, 9) * EXPERT_BYTES


@pytest.mark.parametrize("kind", ["grouped", "list"])
def test_an_expert_that_is_sent_to_the_cpu_is_not_uploaded(kind):
    class OddOnCpu(offsim.Policy):
        granularity = "expert"

        def route(self, chosen):
            for unit in chosen:
                if unit.expert % 2:
                    self.run_on_cpu(unit)
                else:
                    self.upload(unit, blocking=True)

    model = MODELS[kind]()
    expected, calls = run_plain(model)
    even = {(layer, expert) for layer, rows in calls for row in rows for expert in row if expert % 2 == 0}
    with FakeCuda(shows_devices=True).installed() as gpu:
        gpu.load(model)
        with offsim.apply(model, OddOnCpu()) as applied:
            before = applied.uploaded_bytes
            assert_close(generate(model, count=6), expected, rtol=1e-4, atol=1e-4)
            assert applied.uploaded_bytes - before == len(even) * EXPERT_BYTES
    assert gpu.hazards == []


@DEVICES
@pytest.mark.parametrize("kind", ["grouped", "list"])
def test_a_change_to_cached_experts_takes_effect(kind, device):
    model, plain = MODELS[kind](), MODELS[kind]()

    def double(it):
        for name, weight in it.named_parameters():
            if "experts" in name:
                weight.data *= 2

    changes = double, lambda it: it.load_state_dict(MODELS[kind]().state_dict()), nn.Module.bfloat16
    expected = [generate(plain)]
    for change in changes:
        change(plain)
        expected.append(generate(plain))
    with watched(device, model), offsim.apply(model, "expert-cache:slots=16", device=device) as applied:
        assert_close(generate(model), expected[0], **EXACT)
        for change, output in zip(changes[: 1 if device == "cuda" else 3], expected[1:], strict=False):
            change(model)
            assert_close(generate(model), output, **EXACT)
        assert applied.on_demand_bytes == 0


@pytest.mark.parametrize("kind", ["grouped", "list"])
def test_a_cache_keeps_its_size_and_its_slots_after_interrupts(kind, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model = MODELS[kind]()
    expected, calls = run_plain(model)
    with (
        watched("cpu", model) as counted,
        offsim.apply(model, "expert-cache:slots=9", device="cpu") as applied,
    ):
        dense = applied.uploaded_bytes
        for _ in range(3):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
                patch.setattr(Device, "copy", interrupt)
                generate(model)
        assert_close(generate(model, count=6), expected, **EXACT)
        assert applied.uploaded_bytes - dense == lru_misses(calls, 9) * EXPERT_BYTES
        assert counted.peak_device_bytes == dense + 9 * EXPERT_BYTES


def test_experts_that_pick_their_tokens_run_under_a_cache():
    def forward(self, x):
        tokens = x[:, :2].topk(len(x), dim=0).indices
        return sum(expert(x[tokens[:, number]]) for number, expert in enumerate(self.experts))

    model, x = Lambda(forward, experts=nn.ModuleList(linears(2))), torch.randn(5, 64)
    expected = model(x)
    with offsim.apply(model, "expert-cache:slots=1", device="cpu"):
        assert_close(model(x), expected, **EXACT)


def test_an_expert_on_the_cpu_follows_the_gpus_autocast():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4).bfloat16()
    with pytest.MonkeyPatch.context() as patch:  # PyTorch would refuse to switch it on with no GPU
        patch.setattr(torch, "is_autocast_enabled", lambda kind: kind == "cuda")
        patch.setattr(torch, "get_autocast_dtype", lambda _: torch.bfloat16)
        result = run_member({}, lambda it: layer(it).dtype, (x,), {}, torch.device("cuda"))
    assert result == torch.bfloat16


def test_outputs_require_gradients_and_backward_is_refused():
    model = mixture().requires_grad_(False)
    model.model.layers[1].mlp.experts.requires_grad_()
    with offsim.apply(model, "expert-cache:slots=4", device="cpu"):
        logits = model(TOKENS).logits
        with pytest.raises(offsim.InputError, match="backward"):
            logits.sum().backward()


def test_experts_that_a_module_reads_all_together_move_whole():
    def forward(self, x, choice):
        return (x @ self.up @ self.down).sum(0) * choice.sum()

    fused = {name: nn.Parameter(torch.randn(4, 8, 8)) for name in ("up", "down")}
    model = Lambda(lambda self, *inputs: self.experts(*inputs), experts=Lambda(forward, **fused))
    inputs = torch.randn(2, 8), torch.tensor([[1], [1]])
    with torch.no_grad():
        expected = model(*inputs)
        with offsim.apply(model, device="cpu"):
            assert_close([model(*inputs) for _ in range(3)], [expected] * 3, **EXACT)


@DEVICES
def test_a_policy_of_blocks_runs_live_and_its_mistakes_are_made_good(device):
    class Ahead(offsim.Policy):
        def enter(self, unit):
            if unit.index:
                self.wait(unit)
            self.upload(self.units[(unit.index + 1) % len(self.units)])

        def leave(self, unit):
            self.drop(unit)

    model, x = Lambda(lambda self, x: self.blocks(x), blocks=linears(4)), torch.randn(2, 64)
    expected = copy.deepcopy(model)(x)
    with watched(device, model) as gpu, offsim.apply(model, Ahead(), device=device) as applied:
        with pytest.warns(offsim.PlanWarning, match="Ahead does not (upload|wait for) blocks.0"):
            assert_close([model(x), model(x)], [expected] * 2, **EXACT)
        assert (applied.uploaded_bytes, applied.on_demand_bytes) == (9 * 64 * 64 * 4, 64 * 64 * 4)
        assert gpu.peak_device_bytes == 2 * 64 * 64 * 4


def test_what_cannot_run_live_is_refused_and_leaves_the_model_alone():
    class Oracle(offsim.Policy):
        granularity = "expert"

        def set_up(self):
            self.upcoming()

    model = mixture()
    refusals = {"expert-cache:slots=4,evict=belady": "looks ahead", "expert-cache:slot=4": "slot"}
    for schedule, message in (*refusals.items(), (Oracle(), "looks ahead")):
        with pytest.raises(offsim.InputError, match=message):
            offsim.apply(model, schedule, device="cpu")
    with pytest.raises(offsim.InputError, match="has none"):
        offsim.apply(linears(), "expert-cache:slots=4", device="cpu")
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_choice_on_the_host_selects_experts_on_the_device():
    def forward(self, x, choice):
        return (self.up[choice.flatten()] @ self.down[choice.flatten()]).sum(0) @ x

    experts = Lambda(forward, **{name: nn.Parameter(torch.randn(4, 8, 8)) for name in ("up", "down")})
    model, x = (
        Lambda(lambda self, x: self.experts(x, torch.tensor([[0, 1], [2, 3]])), experts=experts),
        torch.eye(8),
    )
    expected = model(x).tolist()
    with torch.no_grad(), FakeCuda(shows_devices=True).installed() as gpu:
        gpu.load(model)
        with offsim.apply(model, "expert-cache:slots=2"):
            assert model(x.to("cuda")).tolist() == expected
    assert gpu.hazards == []
