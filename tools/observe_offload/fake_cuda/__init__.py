"""A CUDA device with streams and events, on which every tensor really lives on the CPU.

It follows weights by their addresses, so they may be packed into blocks of bytes. Races are judged by
happens-before. That includes the host's writes to pinned memory, which an upload reads when it runs and not
when it is issued. A release is seen when the last reference to a storage dies. Activations only remember
whether the device or the host computed them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from observe_offload.fake_cuda.device import Device
from observe_offload.fake_cuda.kernels import Kernels
from observe_offload.fake_cuda.placement import CPU, GPU, ByteBlocks, ShownDevices
from observe_offload.fake_cuda.torch_api import replacements
from offsim.runtime.reader import Reader

__all__ = ["CPU", "GPU", "FakeCuda"]


class FakeCuda(Device):
    @contextlib.contextmanager
    def installed(self) -> Iterator[FakeCuda]:
        def serve_watched(reader: Reader) -> None:
            torch._C._push_on_torch_dispatch_stack(Kernels(self))  # a mode holds for one thread
            try:
                serve(reader)
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        serve = Reader._serve
        placement = ShownDevices(self) if self.shows_devices else ByteBlocks(self)
        with contextlib.ExitStack() as stack:
            for target, replacement in replacements(self).items():
                stack.enter_context(mock.patch(f"torch.{target}", replacement))
            stack.enter_context(mock.patch.object(Reader, "_serve", serve_watched))
            for context in (torch.no_grad(), Kernels(self), placement):
                stack.enter_context(context)
            yield self
