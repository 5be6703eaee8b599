"""No command and no `save` loses a file. The options are found from the commands' own tables."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

import offsim
from command_line import BINARY, ROOT, run
from offsim.native import core

SAMPLES = ROOT / "tests/data/formats"
USE = core.FileUse
WRITES = (USE.OUTPUT, USE.EXPORT)
# The words by which --help says that a value is not a file. A new word must be put here or get a FileUse.
NOT_FILES = {
    *("N", "F", "NAME", "TEXT", "SIZE", "TIME", "RATE", "SPEED", "SHARE", "PERCENT", "FACTOR", "A,B", "F,B"),
    *(
        "MODE",
        "bf16|fp16|fp32",
        "STATE",
        "CLASS",
        "METHOD",
        "LETTERS",
        "COMPONENT/MODULE",
        "TYPE",
        "FORM",
        "on|off",
        "skip|all",
    ),
}
OPTIONS = [(command, option) for command in core.commands() for option in command.options]
OUTPUTS = [(command, option) for command, option in OPTIONS if option.files in WRITES]


def pairs(wanted):
    return [
        pytest.param(command, output, other, id=f"{command.name} {output.name} {other.name}")
        for command, output in OUTPUTS
        for other in command.options
        if other.name != output.name and other.files is not USE.NONE and wanted(other)
    ]


def command_line(command, given):
    """Whatever else is required gets a name that no file has, since the guard comes before any reading."""
    flags, positionals = [], []
    for option in command.options:
        value = given.get(option.name, "absent.json" if option.arity is core.Arity.REQUIRED else None)
        if value is not None and option.name.startswith("-"):
            flags += [option.name.split(",")[0], value]
        elif value is not None:
            positionals.append(value)
    return [command.name, *flags, *positionals]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def other_names(folder, name):
    """Ways to reach `folder / name`."""
    (folder / "here").symlink_to(".")
    (folder / "soft.json").symlink_to(name)
    names = [name, f"./{name}", str(folder / name), f"here/{name}", "soft.json"]
    if (folder / name).exists():
        (folder / "hard.json").hardlink_to(folder / name)
        names.append("hard.json")
    return names


def test_every_option_that_names_a_file_says_so():
    unguarded = {
        (c.name, o.name) for c, o in OPTIONS if o.files is USE.NONE and o.value_name not in NOT_FILES
    }
    assert unguarded == set()
    assert all(option.files in WRITES for _, option in OPTIONS if option.help.startswith(("Write", "Save")))


@pytest.mark.parametrize(("command", "output", "read"), pairs(lambda other: other.files not in WRITES))
def test_an_output_that_is_an_input_is_refused(command, output, read, tmp_path):
    (tmp_path / "in.json").write_text("precious")
    given = "." if read.files is USE.FOLDER else "in.json"
    for name in other_names(tmp_path, "in.json"):
        done = run(*command_line(command, {read.name: given, output.name: name}), cwd=tmp_path)
        assert (done.returncode, "would replace the input" in done.stderr) == (2, True), done.stderr
    assert (tmp_path / "in.json").read_text() == "precious"


@pytest.mark.parametrize(("command", "output", "other"), pairs(lambda other: other.files in WRITES))
def test_two_outputs_cannot_share_a_file(command, output, other, tmp_path):
    for name in other_names(tmp_path, "out.json"):
        done = run(*command_line(command, {other.name: "out.json", output.name: name}), cwd=tmp_path)
        assert (done.returncode, "name the same file" in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(("command", "output"), OUTPUTS, ids=lambda it: it.name)
def test_an_output_that_cannot_be_written_is_refused_before_any_work(command, output, tmp_path):
    (tmp_path / "kept.json").write_text("precious")
    (tmp_path / "kept.json").chmod(0o444)
    for name, cause in ("kept.json", "read-only"), ("no/out.json", "no folder"), (".", "a folder"):
        done = run(*command_line(command, {output.name: name}), cwd=tmp_path)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "plan w.json/model -o w.json",
        "plan pipe -o pipe/vae/config.json",
        "plan pipe/transformer -o pipe/model_index.json",
        "plan pipe/model_index.json -o pipe/vae/config.json",
        "compare old new -o old/deep/x.json",
        "compare old new -o new/report.json",
        "compare old new -o r.md -o ./r.md",
        "simulate two-block -s resident --report r.csv -o r.summary.csv",
        "record -o w.json -- python run.py --config=w.json",
    ],
)
def test_the_files_behind_a_name_are_guarded_too(arguments, tmp_path):
    for name in "w.json", "pipe/model_index.json", "pipe/vae/config.json", "old/deep/x.json", "new/x.json":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    done = run(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, "; choose a" in done.stderr) == (2, True), done.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
def test_standard_output_continues_a_log(name, table, tmp_path):
    log = tmp_path / "log.txt"
    log.write_text("earlier\n")
    with log.open("a") as stream:
        subprocess.run([BINARY, "plan", table, "--gpu", "ideal", "-o", name], stdout=stream, check=True)
    earlier, rest = log.read_text().split("\n", 1)
    plan, end = json.JSONDecoder().raw_decode(rest)
    assert (earlier, plan["format"], "layers, 1 step" in rest[end:]) == ("earlier", "offsim-plan", True)


def test_an_output_cannot_replace_the_log_that_the_command_prints_to(table, tmp_path):
    log = tmp_path / "log.txt"
    log.write_text("earlier\n")
    with log.open("a") as stream:
        done = subprocess.run([BINARY, "plan", table, "-o", log], stdout=stream, check=False)
    assert (done.returncode, log.read_text()) == (2, "earlier\n")


def test_a_pipe_is_written_to_and_stays(table, tmp_path):
    pipe, received = tmp_path / "pipe.json", []
    os.mkfifo(pipe)
    for write in (
        lambda: run("plan", table, "-o", pipe),
        lambda: offsim.plan(table).save(pipe),
        lambda: offsim.plan(table, output=pipe),
    ):
        reader = threading.Thread(target=lambda: received.append(json.loads(pipe.read_text())["format"]))
        reader.start()
        write()
        reader.join()
    assert (received, pipe.is_fifo()) == (["offsim-plan"] * 3, True)


def test_a_dangling_link_is_written_through(table, tmp_path):
    for name, write in ("a", lambda path: run("plan", table, "-o", path)), ("b", offsim.plan(table).save):
        link = tmp_path / f"{name}.json"
        link.symlink_to(f"{name}-target.json")
        write(link)
        assert link.is_symlink()
        assert json.loads((tmp_path / f"{name}-target.json").read_text())["format"] == "offsim-plan"


def test_saving_from_python_replaces_neither_an_input_nor_a_read_only_file(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, plan = offsim.simulate(table.name, "resident"), offsim.plan(table.name)
    monkeypatch.chdir("/")
    (kept := tmp_path / "kept.json").write_text("precious")
    kept.chmod(0o444)
    before = contents(tmp_path)
    for save, path in itertools.product((result.save, result.to_csv, plan.save), (table, kept)):
        with pytest.raises(offsim.InputError, match=r"would replace the input|read-only") as refusal:
            save(path)
        assert isinstance(refusal.value, OSError)
    assert contents(tmp_path) == before


UNSAFE = "vllm"  # once a cache skips its blocks


def test_a_second_export_leaves_only_its_own_tables(table, tmp_path):
    for folder, schedules in ("twice", (UNSAFE, "resident")), ("once", ("resident",)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "r.advice.csv").write_text("my own advice\n")
        for schedule in schedules:
            options = ("--steps", 3, "--cache", "first-block", "--cache-pattern", "mhm", "-s", schedule)
            done = run("simulate", table, *options, "--report", tmp_path / folder / "r.csv")
            assert done.returncode == 0, done.stderr
            assert (tmp_path / folder / "r.hazards.csv").exists() == (schedule == UNSAFE)
    assert contents(tmp_path / "twice") == contents(tmp_path / "once")
    assert (tmp_path / "twice/r.advice.csv").read_text() == "my own advice\n"


@pytest.mark.parametrize("name", ["r.csv", "r.ipynb"])
def test_every_table_of_an_export_is_known_again_by_the_next(name, table, tmp_path):
    for arguments in (
        ("plan", table, "--memory", "30MB", "--gpu", "ideal", "--report"),
        ("sweep", table, "--weights", "fp8|int8", "-s", "prefetch", "--report"),
        ("replay", table, "--gpu", "ideal", "--scale", 0.01, "--repeats", 1, "--report"),
        ("export", SAMPLES / "trace.json", "-o"),
    ):
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        for folder in tmp_path / "used", tmp_path / "fresh":
            folder.mkdir(exist_ok=True)
            done = run(*arguments, folder / name)
            assert done.returncode == 0, done.stderr
        assert contents(tmp_path / "used").keys() == contents(tmp_path / "fresh").keys()


def test_a_table_does_not_replace_a_file_of_the_users_and_then_nothing_is_written(table, tmp_path):
    (tmp_path / "r.stages.csv").write_text("my own stages\n")
    before = contents(tmp_path)
    done = run("plan", table, "-o", "plan.json", "--report", "r.csv", cwd=tmp_path)
    assert (done.returncode, "r.stages.csv" in done.stderr) == (2, True)
    assert contents(tmp_path) == before


def interrupt(arguments, folder, scratch, has_begun, how):
    process = subprocess.Popen(
        [BINARY, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not has_begun(process.pid):
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(how)
    assert process.wait() == -how


def sizes_open_under(folder, pid):
    sizes = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if descriptor.readlink().is_relative_to(folder):
                sizes.append(descriptor.stat().st_size)
    return sizes


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("output", ["--report r.csv", "--trace r.sqlite", "--trace r.json -o run.json"])
def test_an_interrupted_export_changes_nothing(how, output, table, tmp_path):
    (out := tmp_path / "out").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    arguments = ["simulate", table, "-s", "prefetch", *output.split()]
    assert run(*arguments, cwd=out).returncode == 0
    before = contents(out)

    def has_begun(pid):
        return len(sizes_open_under(out, pid)) > 1 or sizes_open_under(scratch, pid)

    interrupt([*arguments, "--steps", 10_000], out, scratch, has_begun, how)
    assert (contents(out), list(scratch.iterdir())) == (before, [])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_disk_replay_leaves_no_file(how, table, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    arguments = ["replay", table, "--gpu", "ideal", "--steps", 100, "-s", "diffusers:disk=true"]
    interrupt(arguments, tmp_path, scratch, lambda pid: any(sizes_open_under(scratch, pid)), how)
    assert list(scratch.iterdir()) == []


def test_a_disk_replays_file_never_has_a_name_that_a_kill_could_leave(table, untouched_folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(untouched_folder))
    done = run("replay", table, "--gpu", "ideal", "--repeats", 1, "-s", "diffusers:disk=true")
    assert (done.returncode, untouched_folder.stat().st_mtime) == (0, 0), done.stderr
