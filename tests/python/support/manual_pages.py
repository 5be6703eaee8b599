"""Reads the manual's Markdown. docs/architecture.md says how a page marks its blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

from command_line import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

FENCED = re.compile(
    r"^(?:<!-- (?P<marker>not run|file): (?P<value>[^\n]+) -->\n)?```(?P<language>\w*)\n(?P<text>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    file: str | None
    why_not_run: str | None


def blocks_of(page: Path) -> list[Block]:
    source = page.read_text()
    return [
        Block(
            place=f"{page.name}:{source.count(chr(10), 0, found.start('text'))}",
            language=found["language"],
            text=found["text"],
            file=found["value"] if found["marker"] == "file" else None,
            why_not_run=found["value"] if found["marker"] == "not run" else None,
        )
        for found in FENCED.finditer(source)
    ]


def prose_of(page: Path) -> str:
    return FENCED.sub("", page.read_text())


def links_of(page: Path) -> list[str]:
    """The targets inside the repository."""
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    targets = re.findall(r"\]\(([^)\s]+)\)", prose) + re.findall(r"^\[[^]]+\]: (\S+)$", prose, re.MULTILINE)
    return [target for target in targets if "://" not in target]


def anchors_of(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}
