"""Runs what the README and docs/ show, page by page in an empty folder, and follows their links."""

import difflib
import json
import os
import re
import shlex
import subprocess
import sys
from functools import cache

import pytest

from command_line import BINARY, ROOT, run
from manual_pages import PAGES, Block, anchors_of, blocks_of, links_of, prose_of

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

PROGRAM = BINARY.resolve()  # before a test changes the working folder
RUN_LANGUAGES = {"sh", "python"}
OTHER_LANGUAGES = {"text", "json", "csv", "cpp", "cmake"}


class Reader:
    """Types a page's blocks one after another, and keeps what the last one printed."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.variables = {"__name__": "__main__"}
        self.printed = None
        (folder / "bin").mkdir()
        (folder / "bin/offsim").symlink_to(PROGRAM)
        (folder / "run").symlink_to(PROGRAM)

    def follow(self, block):
        if block.file:
            (self.folder / block.file).write_text(block.text)
        elif block.language in RUN_LANGUAGES:
            code = part_to_run(block)
            self.printed = None
            if code:
                self.printed = (self.shell if block.language == "sh" else self.python)(code, block.place)
        elif block.language == "text" and not block.why_not_run:
            assert self.printed is not None, f"{block.place}: no block that ran comes before this output"
            assert_excerpt(block, self.printed)

    def shell(self, code, place):
        code = re.sub(
            r"^(.+?) +# exits with (\d+).*$", r"s=0; \1 || s=$?; test $s = \2", code, flags=re.MULTILINE
        )
        environment = os.environ | {
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "OFFSIM_PYTHON": sys.executable,
        }
        done = subprocess.run(
            ["bash", "-exo", "pipefail", "-c", code],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, f"{place}:\n{done.stderr}"
        return done.stdout

    def python(self, code, place):
        # In this process, because importing PyTorch again would take longer than all the blocks.
        self.capsys.readouterr()
        exec(compile(code, place, "exec"), self.variables)
        return self.capsys.readouterr().out


def part_to_run(block):
    """A marker that starts with a quoted line leaves out only that line."""
    if not block.why_not_run:
        return block.text
    if not (quoted := re.match(r"`([^`]+)`", block.why_not_run)):
        return ""
    lines = block.text.splitlines()
    assert quoted[1] in lines, f"{block.place}: the marker quotes no line of its block"
    return "\n".join(line for line in lines if line != quoted[1])


def assert_excerpt(block, printed):
    """Each shown line was printed, whole and in this order."""
    lines = [line.rstrip() for line in printed.splitlines()]
    remaining = iter(lines)
    for shown in filter(None, block.text.splitlines()):
        nearest = difflib.get_close_matches(shown, lines, 1) if shown not in lines else []
        assert shown in remaining, "\n".join(
            [f"{block.place} shows a line that is not printed there, and then the nearest:", shown, *nearest]
        )


@cache
def options_of(command):
    done = run(command, "--help")
    assert done.returncode == 0
    assert f"offsim {command}" in done.stdout, f"{command} is no command"
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", done.stdout))


@each_page
def test_a_page_works_as_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as for a script in that folder
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    reader = Reader(tmp_path, capsys)
    for block in blocks_of(page):
        reader.follow(block)


@each_page
def test_what_is_not_run_is_well_formed_and_names_real_options(page):
    script_commands = re.findall(r"^# \./run ([a-z-]+)", (ROOT / "run").read_text(), re.MULTILINE)
    for block in blocks_of(page):
        assert block.language in RUN_LANGUAGES | OTHER_LANGUAGES, f"{block.place}: name the block's language"
        if block.language == "python":
            compile(block.text, block.place, "exec")
        elif block.language == "json":
            json.loads(block.text)
        elif block.language == "sh" and block.why_not_run:
            for line in re.findall(r"^(?:offsim|\./run) (.+)$", block.text, re.MULTILINE):
                command, *words = shlex.split(line.partition(" -- ")[0], comments=True)
                if command not in script_commands:
                    assert {word for word in words if word.startswith("-")} <= options_of(command), (
                        block.place
                    )
    assert not re.findall(r"\n\n    \S.*", prose_of(page)), "an indented block would never be run; fence it"


@each_page
def test_links_lead_somewhere(page):
    for link in links_of(page):
        name, _, anchor = link.partition("#")
        target = (page.parent / name) if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@each_page
def test_files_that_a_page_names_exist(page):
    folders = "|".join(
        path.parent.name for path in ROOT.glob("*/CMakeLists.txt") if path.parent.name != "build"
    )
    for name in re.findall(rf"`((?:{folders}|tools|docs)/[a-z0-9_./-]*)[` ]", prose_of(page)):
        assert (ROOT / name).exists(), name


def test_the_readme_lists_every_page_and_the_manual_every_command():
    readme, *pages = PAGES
    assert set(pages) <= {ROOT / link for link in links_of(readme)}

    commands = re.findall(r"^  ([a-z]+)  ", run("--help").stdout, re.MULTILINE)
    assert "simulate" in commands
    assert set(commands) <= set(
        re.findall(r"^\| `([a-z]+)", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    )


def test_the_readme_repeats_the_errors_that_were_measured():
    rows = re.findall(r"\| ([\d.]+%) \| ([\d.]+%) \|$", PAGES[0].read_text(), re.MULTILINE)
    accuracy = " ".join((ROOT / "docs/appendix/accuracy.md").read_text().split())
    studies = (ROOT / "docs/appendix/published.md").read_text()
    assert rows
    for median, worst in rows:
        is_measured = re.search(rf" {median}, worst {worst}", accuracy)
        assert is_measured or re.search(rf"\| {median} (\| \d+% )?\| {worst} \|", studies), (median, worst)


@pytest.mark.parametrize(
    "blocks",
    [
        [("sh", "offsim simulate\necho done\n")],
        [("sh", "offsim list  # exits with 1\n")],
        [("sh", "echo 18.3 s\n"), ("text", "18.4 s\n")],
        [("python", "print('a\\nb')\n"), ("text", "b\na\n")],
        [("text", "from nowhere\n")],
    ],
    ids=["failure", "status", "figure", "order", "source"],
)
def test_a_page_that_lies_is_caught(blocks, tmp_path, capsys):
    reader = Reader(tmp_path, capsys)
    *earlier, last = [Block("page.md:1", language, text, None, None) for language, text in blocks]
    for block in earlier:
        reader.follow(block)
    with pytest.raises(AssertionError, match=r"page\.md:1"):
        reader.follow(last)
