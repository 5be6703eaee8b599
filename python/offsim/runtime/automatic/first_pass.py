"""Records a pass while it runs on demand.

`offsim.record` would not do here. It switches autograd off, needs the profiler on a GPU, and refuses what it
cannot describe, whereas this pass is the user's own and must end as it would have.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from offsim.files import Json
from offsim.recorder.interception import intercepted
from offsim.recorder.inventory import Inventory
from offsim.recorder.kernels import ATTENTIONS, Kernel, operator_name
from offsim.recorder.operators import OperatorMode
from offsim.recorder.tensors import tensors_in, written_arguments
from offsim.recorder.trace import Trace
from offsim.runtime.addresses import state_of
from offsim.runtime.automatic.call_shapes import CallShape, cache_lengths, tensors_of
from offsim.runtime.automatic.expert_reads import ExpertReads
from offsim.runtime.automatic.limits import Limits
from offsim.runtime.automatic.process_state import recording_state
from offsim.runtime.automatic.recordings import Form, RecordedPass
from offsim.runtime.casting import diffusers_hooks
from offsim.runtime.contents import Contents
from offsim.runtime.custom_layers import is_custom
from offsim.runtime.device import COMPUTE
from offsim.runtime.hooks import regions_below
from offsim.runtime.installation import Installation, Invocation
from offsim.runtime.quantized import repacks_for_cpu
from offsim.runtime.slots import storage_key, storage_of
from offsim.runtime.weights import Weight

# Stands for a kernel that the dispatcher does not see, such as Triton's or a C++ extension's.
UNSEEN_KERNEL = Kernel("unseen", "elementwise", "uint8", (1,), 0, 1, False, None)


class FirstPass:
    def __init__(
        self, contents: Contents, installation: Installation, call: Invocation, limits: Limits, taken: int
    ) -> None:
        """The model has `taken` bytes on the device for good."""
        self._inventory, self._runner, self._call = contents.inventory, installation.runner, call
        self._device, self._limits, self._taken = installation.device, limits, taken
        owners = self._runner.owners
        component = installation.found.components.index(contents)
        by_name, self._fetcher = installation.weights_by_name[component], installation.fetcher
        self._weights = {name: weights for name, weights in by_name.items() if weights}
        names: dict[Weight | None, str] = {it: name for name, each in self._weights.items() for it in each}
        layers = [layer for layer in self._fetcher.layers if layer.component == component]
        self._experts, self._fused = ExpertReads(layers, names), {id(layer.module) for layer in layers}
        self._blocks = {id(region.module) for region in regions_below(contents.root)}
        self._is_in_block = False
        with torch._C.DisableTorchFunctionSubclass():
            self._trace = _LiveTrace(
                "", self._inventory, storage_of(self._device.allocate(0, COMPUTE)).device
            )
        self._trace.name_of = lambda key: names.get(owners.by_slot.get(key))
        self._trace.check, self._trace.experts = self._check_memory, self._experts
        self._mode = _LiveOperators(self._trace)
        self._is_repeatable = False
        self._least_bytes = 0
        self._lengths = cache_lengths(call.args, call.kwargs)
        self.unfollowed: set[str] = set()  # weights that a module with children may hand to an extension

    def run(self, proceed: Callable[[], Any]) -> Any:
        site, modules = self._call.site, self._inventory.modules
        before = self._state()
        methods = [(it, "forward") for it in modules if it is not site.module or site.method != "forward"]
        self._trace.allocate(tensors_of(self._call.args, self._call.kwargs))
        self._runner.interpreter.unobserved = self._trace.paused
        self._fetcher.on_borrow = self._experts.note_slice
        try:
            with (
                recording_state.held(),
                intercepted(methods, self._on_call),
                self._mode,
                self._inside(site.module) if site.method == "forward" else nullcontext(),
            ):
                result = proceed()
        finally:
            self._runner.interpreter.unobserved, self._fetcher.on_borrow = nullcontext, None
            self._trace.finish()
        hooks = (hook for module in modules for hook in diffusers_hooks(module).values())
        has_state = any(hook._is_stateful for hook in hooks) or before != self._state()
        self._is_repeatable = not has_state and not self._mode.has_effects
        return result

    def recording(self, form: Form, fingerprint: str, shape: CallShape) -> RecordedPass:
        """Its steps are as in a workload file, except that a kernel names the weights that it reads."""
        ids: dict[Kernel, int] = {}
        steps = [
            ["kernel", ids.setdefault(step[1], len(ids)), step[2]] if step[0] == "kernel" else list(step)
            for step in self._trace.steps
        ]
        facts = shape.sizes, shape.has_cache, self._is_repeatable, self._least_bytes
        lengths = self._lengths | cache_lengths(self._call.args, self._call.kwargs)
        context = list(shape.of_context), sorted(lengths)
        layers = self._experts.rows(self._trace.steps, self._inventory)
        return RecordedPass(
            form, fingerprint, *facts, [kernel.row() for kernel in ids], steps, layers, *context
        )

    def _state(self) -> object:
        """A model may also take items out of a list that it is given."""
        arguments = list(map(id, tensors_of(self._call.args, self._call.kwargs)))
        return arguments, list(map(state_of, self._inventory.modules))

    def _check_memory(self, activation_bytes: int) -> None:
        bound = self._runner.interpreter.bound
        size = activation_bytes + sum(it.layout.nbytes * (1 if it.snapshot is None else 2) for it in bound)
        size += self._experts.device_bytes()
        self._least_bytes = max(self._least_bytes, size)
        self._limits.require(size + self._taken, f"this call, in {self._trace.location.lstrip('. ')},")

    def _on_call(
        self, module: nn.Module, name: str, method: Callable[..., Any], args: tuple[Any, ...], kwargs: Json
    ) -> Any:
        if not self._runner.is_in_call() or self._is_in_block:
            return method(*args, **kwargs)
        with self._inside(module):
            if self._device.device.type != "cpu" or not repacks_for_cpu(module):
                return method(*args, **kwargs)
            with self._trace.paused():
                result = method(*args, **kwargs)
            self._trace.allocate(result)
            return result

    @contextmanager
    def _inside(self, module: nn.Module) -> Iterator[None]:
        """A leaf or a compiled block finds all its weights on the device, however it reads them.

        A custom module finds its own. What it finds is checked for writes that no operator made.
        """
        trace, start = self._trace, len(self._trace.steps)
        self._is_in_block = id(module) in self._blocks
        is_whole, is_known = self._is_in_block or not module._modules, not is_custom(module)
        names = self._names_in(module.modules() if is_whole else [] if is_known else [module])
        if id(module) in self._fused:
            self._experts.begin_call()
        trace.enter(self._inventory.module_id(module) or 0)
        try:
            with self._runner.loans.holding(self._weights_of(names)):
                yield
                steps = trace.steps[start:] if names else []
                read = {name for step in steps if step[0] == "kernel" for name in step[2]}
                unseen = [name for name in names if name not in read]
                if unseen and is_whole:
                    trace.steps.append(("kernel", UNSEEN_KERNEL, unseen))
                elif unseen:
                    self.unfollowed.update(weight.name for weight in self._weights_of(unseen))
                self._runner.find_unseen_writes(self._weights_of(unseen if is_known else names))
            if names and self._runner.loans.holders:
                self._runner.loans.end_finished()
        finally:
            self._is_in_block = False
            trace.exit()

    def _weights_of(self, names: list[str]) -> list[Weight]:
        return [weight for name in names for weight in self._weights[name]]

    def _names_in(self, modules: Iterable[nn.Module]) -> list[str]:
        ids = map(self._inventory.module_id, modules)
        places = (place for each in ids if each is not None for place in self._inventory.places[each])
        names = (self._inventory.tensor_rows[place.tensor_id]["name"] for place in places)
        return [
            name
            for name in dict.fromkeys(names)
            if name in self._weights and name not in self._experts.fused_names
        ]


class _LiveTrace(Trace):
    name_of: Callable[[int | None], str | None]  # of the weight that a storage holds just now
    check: Callable[[int], None]  # gets the bytes of the activations at each kernel
    experts: ExpertReads

    def __init__(self, component: str, inventory: Inventory, device: torch.device) -> None:
        super().__init__(component, inventory, device)
        self._sizes: dict[int, int] = {}  # by slot
        self._level = self._counted = 0

    def on_device(self, tensor: Tensor) -> bool:
        is_plain = (
            tensor.layout == torch.strided and not tensor.is_nested and not _has_operators(type(tensor))
        )
        return is_plain and storage_of(tensor).device.type == self.device.type

    def launch(self, kernel: Kernel, operands: Iterable[Tensor]) -> None:
        operands = list(operands)
        names = sorted(set(filter(None, (self.name_of(storage_key(operand)) for operand in operands))))
        if not self.experts.add(self.steps, kernel, operands, names):
            self.steps.append(("kernel", kernel, names))
        steps = self.steps[self._counted :]
        self._counted += len(steps)
        for name, *values in steps:
            if name == "alloc":
                self._sizes[values[0]] = values[1]
                self._level += values[1]
            elif name == "free":
                self._level -= self._sizes.pop(values[0])
        self.check(self._level)

    def allocate(self, value: object, existing: Any = ()) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            tensors = (it for it in tensors_in(value) if not hasattr(it, "_ordinary_class"))
            tensors = (it for it in tensors if not self.experts.is_slice(it))
            super().allocate([it for it in tensors if not self.name_of(storage_key(it))], existing)


class _LiveOperators(OperatorMode):
    supports_higher_order_operators = True  # such as flex attention, which then runs unrecorded

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace, None)
        self.has_effects = False  # it draws random numbers, or writes to what it did not make
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(map(_has_operators, types)):
            return NotImplemented  # what such a class runs comes back here
        kwargs = kwargs or {}
        is_dense = all(it.layout == torch.strided and not it.is_nested for it in tensors_in(args))
        if self._trace.is_paused or not is_dense or not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            result = super().__torch_dispatch__(func, types, args, kwargs)
        written = written_arguments(func, args, kwargs)
        is_random = torch.Tag.nondeterministic_seeded in func.tags and not _draws_nothing(func, args)
        self.has_effects |= is_random or any(storage_of(it) not in self._made for it in written)
        if not written and not func.is_view:
            given = set(map(storage_key, tensors_in(args))) | {None}
            self._made.update(storage_of(it) for it in tensors_in(result) if storage_key(it) not in given)
        return result


def _has_operators(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _draws_nothing(func: OpOverload, args: Sequence[Any]) -> bool:
    """These are marked as random for the sake of training."""
    name = operator_name(func)
    return name in ATTENTIONS or (name.endswith("dropout") and not (args[1] and args[2]))
