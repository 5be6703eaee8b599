"""Lets autograd run forward through a plan, and refuses the way back."""

from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

import torch

from offsim.errors import InputError


def refusing_backward() -> AbstractContextManager[None]:
    """Outputs require gradients as they would without a plan, but no tensor is kept for computing them."""
    if not torch.is_grad_enabled():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse)


def _refuse(_: None) -> NoReturn:
    raise InputError(
        "backward() cannot run through a model that runs a plan: the plan reuses each weight's memory once "
        "the forward pass has read it, and keeps no activations. Call offsim.remove(model) and run the "
        "forward pass again, or detach the model's output"
    )
