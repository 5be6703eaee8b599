"""The three installs, each used from outside the checkout: a wheel, a git URL and `cmake --install`."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from command_line import ROOT

pytestmark = pytest.mark.install

BUILD = ROOT / "build"
SEQUENTIAL_S = 4 * (0.010 + 0.003)  # the `table` fixture, with no overlap
# With these as in the checkout's build, ccache has every object of the library already.
COMPILE_SETTINGS = (
    r"CMAKE_(?:BUILD_TYPE|CXX_COMPILER(?:_LAUNCHER)?|CXX_FLAGS|UNITY_BUILD\w*)|OFFSIM_WARNINGS_AS_ERRORS"
)
OUTSIDE = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "OFFSIM", "GIT_"))
}


def output_of(*command, cwd, **variables):
    environment = OUTSIDE | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def building_in(folder):
    """The variables for a build that takes its tools from this environment, and its objects from ccache."""
    cache = re.findall(
        rf"^({COMPILE_SETTINGS}):\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE
    )
    settings = dict(cache) | {"OFFSIM_CUDA": "OFF"}
    return {
        "SKBUILD_CMAKE_BUILD_TYPE": settings.pop("CMAKE_BUILD_TYPE"),
        "SKBUILD_CMAKE_DEFINE": ";".join(f"{name}={value}" for name, value in settings.items()),
        "SKBUILD_BUILD_DIR": BUILD.name,
        "CMAKE_BUILD_PARALLEL_LEVEL": len(os.sched_getaffinity(0)),
        "CCACHE_BASEDIR": folder,
        "TMPDIR": folder,
        "PYTHONPATH": sysconfig.get_path("purelib"),
    }


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is tested includes uncommitted changes."""
    folder = tmp_path_factory.mktemp("repository")
    git = ("git", f"--git-dir={folder}/.git", "-c", "user.name=offsim", "-c", "user.email=offsim@localhost")
    output_of("git", "init", cwd=folder)
    output_of(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    output_of(*git, "commit", "--no-gpg-sign", "--message=Snapshot", cwd=folder)
    output_of(*git, "reset", "--hard", cwd=folder)
    return folder


def install_and_use(requirement, folder, table):
    """In an environment that has nothing else: no PyTorch, and not even pandas."""
    python, command = folder / "venv/bin/python", folder / "venv/bin/offsim"
    output_of(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    pip = (
        python,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--no-cache-dir",
    )
    output_of(*pip, "--ignore-installed", requirement, cwd=folder, **building_in(folder))

    words = (
        "simulate",
        table,
        "--schedule",
        "accelerate-sequential",
        "--gpu",
        "ideal",
        "--link",
        "1GB/s",
        "--json",
    )
    assert json.loads(output_of(command, *words, cwd=folder))["total_s"] == pytest.approx(SEQUENTIAL_S)
    assert (
        subprocess.run([command, "show", "no-such-model"], capture_output=True, check=False).returncode == 2
    )

    code = """
import importlib.metadata, importlib.util, json, offsim, offsim.native
print(json.dumps({
    "torch": importlib.util.find_spec("torch") is not None,
    "version": importlib.metadata.version("offsim"),
    "core": str(offsim.native.library),
    "fmt": [line.split()[-1] for line in open("/proc/self/maps") if "libfmt" in line],
    "parameters": offsim.show("flux-dev/transformer").parameters,
}))"""
    seen = json.loads(output_of(python, "-c", code, cwd=folder))
    assert not seen["torch"]
    assert all(path.startswith(f"{folder}/venv/") for path in [seen["core"], *seen["fmt"]])
    assert seen["parameters"] == 11_901_408_320  # FluxTransformer2DModel with FLUX.1-dev's config
    assert output_of(command, "--version", cwd=folder).split() == ["offsim", seen["version"]]


def test_a_wheel_built_from_the_source_archive_works(repository, tmp_path, table):
    build = (sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", tmp_path)
    output_of(*build, cwd=repository, **building_in(tmp_path))
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"offsim/py.typed", "offsim/_core.pyi"} <= set(archive.namelist())
    install_and_use(wheel, tmp_path, table)


def test_an_install_from_a_git_url_works(repository, tmp_path, table):
    install_and_use(f"git+{repository.as_uri()}", tmp_path, table)


def test_the_installed_library_is_found_by_cmake_after_it_has_moved(tmp_path, table):
    output_of("cmake", "--install", BUILD, "--prefix", "staged", cwd=tmp_path)
    prefix = (tmp_path / "staged").rename(tmp_path / "prefix")
    assert not [file for file in prefix.rglob("*.cmake") if str(ROOT) in file.read_text()]
    shutil.copytree(ROOT / "tests/install", tmp_path / "project")
    shutil.copy(ROOT / "docs/examples/one_ahead.cpp", tmp_path / "project")
    assert not (prefix / "include/offsim/sim/engine/interpreter.hpp").exists()
    output_of(
        "cmake", "-S", "project", "-B", "out", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path
    )
    output_of("cmake", "--build", "out", cwd=tmp_path)
    predicted = output_of("out/predict", table, "accelerate-sequential", cwd=tmp_path)
    assert float(predicted) == pytest.approx(SEQUENTIAL_S)
    totals = dict(map(str.split, output_of("out/compare_policy", table, cwd=tmp_path).splitlines()))
    assert float(totals["one-ahead"]) == pytest.approx(2 * (4 * 0.010 + 0.003))
    assert float(totals["plan"]) < float(totals["one-ahead"]) < float(totals["accelerate-sequential"])
    assert "flux-dev" in output_of(prefix / "bin/offsim", "list", cwd=tmp_path)
