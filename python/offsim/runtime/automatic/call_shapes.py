"""Tells calls apart by their arguments, and models by their structure."""

import contextlib
import hashlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offsim.files import Json
from offsim.recorder.fused_experts import TOP_K_NAMES
from offsim.recorder.generation import TOKEN_ARGUMENTS
from offsim.recorder.inventory import without_compile_wrapper
from offsim.runtime.casting import diffusers_hooks
from offsim.runtime.contents import library_of
from offsim.runtime.hooks import region_of
from offsim.runtime.quantized import class_of

# Attributes by which PyTorch, peft and diffusers choose what a call runs.
SWITCHES = (
    *("training", "_active_adapter", "_disable_adapters", "merged_adapters"),
    *(
        "use_slicing",
        "use_tiling",
        "tile_latent_min_size",
        "tile_sample_min_height",
        "processor",
        "_chunk_size",
    ),
)
IMPLEMENTATIONS = "_attn_implementation", "_experts_implementation"  # in a transformers config
# `sdpa_kernel` switches these off, and attention may then store its scores.
FUSED_ATTENTIONS = "flash_sdp", "mem_efficient_sdp", "cudnn_sdp"


@dataclass(frozen=True)
class CallShape:
    form: str  # which tensors and switches there are. Calls of one form run the same modules
    sizes: tuple[int, ...]  # the elements of those tensors
    has_cache: bool  # of keys and values, which the call extends
    has_objects: bool  # any other that the call could change
    of_context: tuple[bool, ...]  # for each size, whether it is a cache's or a mask's


def shape_of(args: Sequence[object], kwargs: object, device: torch.device) -> CallShape:
    sizes: Counter[str] = Counter()
    switches = (
        {str(torch.get_autocast_dtype(device.type))} if torch.is_autocast_enabled(device.type) else set()
    )
    switches.update(
        f"no_{it}" for it in FUSED_ATTENTIONS if not getattr(torch.backends.cuda, f"{it}_enabled")()
    )
    if dispatch := sys.modules.get("diffusers.models.attention_dispatch"):  # `attention_backend()` sets it
        backend = getattr(dispatch._AttentionBackendRegistry, "_active_backend", "native")
        switches.update({str(getattr(backend, "value", backend))} - {"native"})
    has_cache = has_objects = False
    of_context: dict[str, bool] = {}
    for path, value, is_cached in _leaves([dict(enumerate(args)), kwargs], "", False):
        if isinstance(value, Tensor):
            if elements := value.numel():
                sizes[name := f"{path}:{value.dtype}:{value.dim()}"] += elements
                of_context[name] = is_cached or "mask" in path
                has_cache |= is_cached
        elif isinstance(value, bool) and not is_cached:
            switches.add(f"{path}={value}")
        elif path.endswith("logits_to_keep"):  # transformers makes logits for every token if it is 0
            switches.add(f"{path}={bool(value)}")
        elif not isinstance(value, int | float | str | None):
            has_objects = True
    names = sorted(sizes)
    form, counts = " ".join([*names, *sorted(switches)]), tuple(sizes[it] for it in names)
    return CallShape(form, counts, has_cache, has_objects, tuple(of_context[it] for it in names))


def cache_lengths(args: object, kwargs: object) -> set[int]:
    """The tokens that the layers of its cache hold just now."""
    leaves = _leaves([args, kwargs], "", False)
    cached = (value for _, value, is_cached in leaves if is_cached and isinstance(value, Tensor))
    return {tensor.shape[-2] for tensor in cached if tensor.dim() > 1 and tensor.numel()}


def tensors_of(args: object, kwargs: object) -> list[Tensor]:
    return [value for _, value, _ in _leaves([args, kwargs], "", False) if isinstance(value, Tensor)]


def _leaves(value: object, path: str, is_cached: bool) -> Iterator[tuple[str, object, bool]]:
    """The items of a list share their path, so that a longer list is a larger call of the same form."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}", is_cached)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, path, is_cached)
    else:
        yield path, value, is_cached
        kind = type(value)
        is_cache = kind.__name__.endswith("Cache") or kind.__module__ == "transformers.cache_utils"
        if is_cache and hasattr(value, "__dict__"):
            yield from _leaves(vars(value), path, True)


class Switches:
    """Tells, cheaply enough for every pass, whether a setting has changed that chooses what runs."""

    def __init__(self, root: nn.Module) -> None:
        tables = map(vars, root.modules())
        self._places = [(table, key) for table in tables for key in SWITCHES if key in table]
        configs = {id(it): it for module in root.modules() if (it := vars(module).get("config")) is not None}
        self._configs = [it for it in configs.values() if hasattr(it, "_attn_implementation")]
        self._experts = {type(it): it for it in root.modules() if {"has_gate", "config"} <= vars(it).keys()}
        self.seen = self._look()

    def chosen_by_size(self, args: Sequence[object], kwargs: Json) -> str:
        """On a GPU, transformers' default copies an expert for each token, but only of a small call.

        The recording of a larger call would leave no room for those copies.
        """
        given = *map(kwargs.get, TOKEN_ARGUMENTS), *args[:1]
        tokens = next((it.shape[:2].numel() for it in given if isinstance(it, Tensor) and it.dim() > 1), 0)
        if tokens and any(_copies_experts(it, tokens) for it in self._experts.values()):
            return f" batched_mm={not torch.is_grad_enabled()}"  # with gradients, it may not
        return ""

    def has_changed(self) -> bool:
        return self._look() != self.seen

    def _look(self) -> str:
        values = [table.get(key) for table, key in self._places]
        plain = [it if isinstance(it, int | str | list | None) else type(it) for it in values]
        backends = [name for it in values if (name := getattr(it, "_attention_backend", None))]  # diffusers'
        return repr(
            plain + backends + [getattr(it, key, None) for it in self._configs for key in IMPLEMENTATIONS]
        )


def _copies_experts(module: Any, tokens: int) -> bool:
    with contextlib.suppress(AttributeError, KeyError), torch.no_grad():  # from other versions and libraries
        if module.config._experts_implementation == "auto":
            top_k = next(filter(None, (getattr(module.config, it, None) for it in TOP_K_NAMES)), None)
            if type(top_k) is int:
                rows = torch.empty(tokens, top_k, device="meta")
                choose = sys.modules["transformers.integrations.moe"].get_best_experts_implementation
                return bool(choose(module, rows, rows) == "batched_mm")
    return False


def fingerprint(root: nn.Module) -> str:
    """Equal for components whose recordings are. Values play no part, nor buffers, which passes replace."""
    lines = [str(getattr(sys.modules.get(name), "__version__", "")) for name in _libraries_of(root)]
    lines += [str(region_of(root) is not None), Switches(root).seen]
    with torch._C.DisableTorchFunctionSubclass():
        for name, module in without_compile_wrapper(root).named_modules():
            ways = region_of(module) is not None, list(diffusers_hooks(module))
            lines.append(f"{name} {type(module).__module__}.{type(module).__qualname__} {ways}")
            if type(module).__module__.startswith("torch.nn.") and not module._modules:
                lines.append(type(module).extra_repr(module))  # sizes that no weight shows, such as a stride
            for key, weight in module._parameters.items():
                if weight is not None:
                    lines.append(f"{key} {class_of(weight).__name__} {weight.dtype} {tuple(weight.shape)}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def _libraries_of(root: nn.Module) -> list[str]:
    return sorted({"torch", *map(library_of, root.modules())})
