"""The GPU code in the built plug-in, as NVIDIA's cuobjdump lists it."""

import re
import subprocess
from importlib.metadata import files

import pytest

from command_line import BINARY

PLUGIN = BINARY.parents[1] / "lib/liboffsim_cuda.so"


def architectures(listing):
    cuobjdump = next(file for file in files("nvidia-cuda-cuobjdump") if file.name == "cuobjdump").locate()
    done = subprocess.run([cuobjdump, listing, PLUGIN], capture_output=True, text=True, check=True)
    return {int(number) for number in re.findall(r"\.sm_(\d+)\.", done.stdout)}


@pytest.mark.skipif(not PLUGIN.exists(), reason="built without CUDA")
def test_every_generation_from_turing_to_blackwell_has_native_code_and_later_ones_ptx():
    assert architectures("--list-elf") >= {75, 80, 90, 100, 120}
    assert architectures("--list-ptx") == {120}
