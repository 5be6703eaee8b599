"""What both tools for published measurements write: stored predictions, and tables in the manual."""

import argparse
import csv
import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path

from published_fit import Costs
from published_runs import ROOT, Json

PAGE = ROOT / "docs/appendix/published.md"
FIT_COLUMNS = ["constant", "fitted_to_all", "least_with_one_left_out", "most_with_one_left_out", "prior"]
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


def with_section(command: str, text: str) -> str:
    """The page, with new text in the part that this command writes."""
    old = PAGE.read_text()
    begin, end = f"<!-- Written by {command} -->\n", f"<!-- End of {command} -->\n"
    if not 0 <= old.find(begin) < old.find(end):
        sys.exit(f"{PAGE}: restore the lines {begin.strip()} and {end.strip()}")
    return f"{old[: old.index(begin)]}{begin}\n{text}\n{old[old.index(end) :]}"


def percent(error: float) -> str:
    return f"{error:+.0%}" if round(error, 2) else "0%"


def error_range(errors: Iterable[float]) -> str:
    ordered = sorted(errors)
    return " to ".join(dict.fromkeys(map(percent, ordered[:1] + ordered[-1:])))


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    top, *body = ("| " + " | ".join(cells) + " |\n" for cells in [header, *rows])
    return f"{top}|{'---|' * len(header)}\n{''.join(body)}"


def studies_table(columns: list[str], rows: list[tuple[Json, list[str]]], causes: dict[str, str]) -> str:
    """A row for each study, which names its causes of error by their keys, and then each cause once."""
    named = {key for study, _ in rows for key in study.get("causes", ())}
    if odd := named ^ causes.keys():
        sys.exit(f"a cause needs both a text and a study that names it: {', '.join(sorted(odd))}")
    cells = (
        [f"[{study['title']}]({study['source']})", *errors, ", ".join(study.get("causes", ()))]
        for study, errors in rows
    )
    texts = "".join(f"- **{key}:** {text}\n" for key, text in causes.items())
    return f"{table(['Study', *columns, 'Likely causes'], cells)}\n{texts}"


def csv_text(header: list[str], rows: Iterable[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def drift_problems(where: str, fitted: Costs, shipped: Costs, file: Path, command: str) -> list[str]:
    return [
        f"{where}: the fit puts the {name} cost at {ratio:.2f} times the shipped one; "
        f"take its value from {file.name}, and run {command} --fit"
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
