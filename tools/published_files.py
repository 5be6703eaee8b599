"""What both tools for published measurements write: stored predictions, and tables in the manual."""

import argparse
import json
import sys
from pathlib import Path

from published_fit import Costs
from published_runs import Json

BEGIN = "<!-- Written by ./run published from here on. -->\n"
END = "<!-- End of what ./run published writes. -->\n"
REFIT_FROM = 0.1  # a shipped cost may be this far from the fit


def parser_of(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=command, description=description.splitlines()[0])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="write and record nothing; fail if out of date")
    mode.add_argument(
        "--fit", action="store_true", help="also find each cost's share anew, which takes longer"
    )
    return parser


def stored_predictions(store: Path) -> dict[str, Json]:
    return json.loads(store.read_text()) if store.exists() else {}


def store_text(predictions: dict[str, Json]) -> str:
    """A line for each prediction, so that a diff shows which of them moved."""
    lines = (f" {json.dumps(key)}: {json.dumps(each)}" for key, each in predictions.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def with_section(page: Path, text: str) -> str:
    old = page.read_text()
    if not 0 <= old.find(BEGIN) < old.find(END):
        sys.exit(f"{page}: restore the lines {BEGIN.strip()} and {END.strip()}")
    return f"{old[: old.index(BEGIN)]}{BEGIN}\n{text}\n{old[old.index(END) :]}"


def drift_problems(where: str, fitted: Costs, shipped: Costs, page: Path, command: str) -> list[str]:
    return [
        f"{where}: the fit puts the {name} cost at {ratio:.2f} times the shipped one; "
        f"take its value from {page.name}, and run {command} --fit"
        for name, cost in fitted.items()
        if abs((ratio := cost / shipped[name]) - 1) > REFIT_FROM
    ]


def write_or_check(files: dict[Path, str], problems: list[str], command: str, *, checks: bool) -> int:
    """Prints the problems, among them each file that a check finds out of date. Gives the exit status."""
    for path, text in files.items():
        if not checks:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            problems = [*problems, f"{path} is out of date; {command} rewrites it"]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0
