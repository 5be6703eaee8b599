import gc
import os
import shutil
import sys
from pathlib import Path

import pytest


def pytest_configure():
    """With no bytecode, each process that a test starts spends half of its time on compiling PyTorch."""
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        sys.pycache_prefix = sys.pycache_prefix or str(Path(__file__).parents[2] / "build/pycache")
        os.environ["PYTHONPYCACHEPREFIX"], sys.dont_write_bytecode = sys.pycache_prefix, False


@pytest.fixture
def table(tmp_path):
    """Four blocks that take 10 ms to copy at 1 GB/s and 3 ms to compute."""
    path = tmp_path / "layers.csv"
    path.write_text("name,bytes,compute_ms\nembed,0,0\n" + "".join(f"blocks.{i},10MB,3\n" for i in range(4)))
    return path


@pytest.fixture
def untouched_folder(tmp_path):
    """Its time of change stays 0 unless a name is made in it."""
    (folder := tmp_path / "untouched").mkdir()
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_RDWR))
    except OSError:
        pytest.skip("this file system has no files without a name")
    os.utime(folder, (0, 0))
    return folder


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "install chromium; ./run test does"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def small_heap():
    """Hides the imported libraries from the garbage collector, which `apply` asks for a weight's views."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def nsys(tmp_path, monkeypatch):
    """Makes the stand-in nsys the only program on PATH."""
    program = tmp_path / "bin/nsys"
    program.parent.mkdir()
    program.write_text(
        f"#!{sys.executable} -IS\n" + (Path(__file__).parents[1] / "profiler/doubles/nsys.py").read_text()
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
