"""Tiny mixtures of experts, and what their routers choose."""

import contextlib
from collections import Counter

import torch
import transformers
from torch import nn

LAYERS, EXPERTS, TOP_K, WIDTH = 2, 8, 3, 32
EXPERT_BYTES = 3 * WIDTH * WIDTH * 4
SIZES = {
    "vocab_size": 32, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": LAYERS, "num_experts_per_tok": TOP_K,
    "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.3,
}  # fmt: skip


def mixture(implementation="grouped_mm", kind="Mixtral", **changes):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES | {"num_local_experts": EXPERTS} | changes)
    model = getattr(transformers, f"{kind}ForCausalLM")(config).eval()
    model.config._experts_implementation = implementation
    for name, weight in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which would hide a wrong one
            nn.init.normal_(weight, std=0.3)
    return model


class ListedExperts(nn.Module):
    """As remote code and transformers 4 have them. `calls_idle` also calls those that got no token."""

    def __init__(self, calls_idle):
        super().__init__()
        self.calls_idle, self.gate = calls_idle, nn.Linear(WIDTH, EXPERTS, bias=False)
        sizes = (WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH // 4), (WIDTH // 4, 2 * WIDTH)
        self.experts = nn.ModuleList(
            nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes)) for _ in range(EXPERTS)
        )

    def forward(self, states):
        rows, result = states.flatten(0, 1), torch.zeros_like(states)
        shares, self.chosen = self.gate(rows).softmax(-1).topk(TOP_K)
        for number, expert in enumerate(self.experts):
            token, rank = torch.where(self.chosen == number)
            if len(token) or self.calls_idle:
                output = expert(rows[token])[:, :WIDTH] * shares[token, rank, None]
                result.view_as(rows).index_add_(0, token, output)
        return result


def listed_mixture(calls_idle=False):
    """Its experts have the bytes of the fused ones."""
    model = mixture()
    for layer in model.model.layers:
        layer.mlp = ListedExperts(calls_idle).eval()
    return model


@contextlib.contextmanager
def routing_of(model):
    """Gives a list with an item for each call of a layer: its number, and a row of experts for each token."""
    calls, hooks = [], []
    for number, layer in enumerate(model.model.layers):

        def note(module, args, _, number=number):
            calls.append((number, (module.chosen if len(args) == 1 else args[1]).tolist()))

        is_listed = isinstance(layer.mlp, ListedExperts)
        hooks.append((layer.mlp if is_listed else layer.mlp.experts).register_forward_hook(note))
    yield calls
    for hook in hooks:
        hook.remove()


def write_routing(path, calls):
    """Of one sequence, whose first pass is the prompt."""
    lines, steps = ["phase,step,layer,expert"], Counter()
    for index, (layer, rows) in enumerate(calls):
        for row in rows:
            lines += [f"{int(index >= LAYERS)},{steps[layer]},{layer},{expert}" for expert in row]
            steps[layer] += 1
    path.write_text("\n".join(lines) + "\n")
    return path


def chosen_count(calls):
    return sum(len({expert for row in rows for expert in row}) for _, rows in calls)


def lru_misses(calls, slots):
    """A layer's experts are looked up together, and none is evicted for another of them."""
    held, misses = [], 0
    for layer, rows in calls:
        wanted = sorted({(layer, expert) for row in rows for expert in row})
        misses += sum(key not in held for key in wanted)
        held = [key for key in held if key not in wanted] + wanted
        del held[:-slots]
    return misses
