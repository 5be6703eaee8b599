"""The tables on diffusion models, from each row's prediction with its study left out of the fit."""

import itertools
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from published_files import FIT_COLUMNS, csv_text, error_range, studies_table, table
from published_fit import PRIORS, Costs
from published_runs import Json, Row, published

CLEARLY_APART = 1.25  # measured times this far apart should be predicted in their order
FIGURES = {"time_s": "Time", "peak_gib": "VRAM", "ram_gib": "RAM"}
COST_NAMES = {
    "python": "Python's time, against the server of tests/data/h200",
    "staging": "The driver's staging of a pageable copy, GB/s",
    "faults": "Faulting in fresh pages, GB/s",
    "copy": "Copying into pinned memory, GB/s",
}


@dataclass(frozen=True)
class Outcome:
    row: Row
    shipped: Json  # the prediction with the presets as they are
    factor: float  # on its times, from the fit without the row's study

    def error(self, key: str) -> float:
        if key == "time_s":
            return float(self.shipped[key] * self.factor / self.row.time_s - 1)
        return float(self.shipped[key] / self.row.facts[key] - 1)

    @property
    def range_s(self) -> tuple[float, float]:
        return self.shipped["low_s"] * self.factor, self.shipped["high_s"] * self.factor

    @property
    def is_in_range(self) -> bool:
        low, high = self.row.interval
        return self.range_s[0] <= high and low <= self.range_s[1]

    @property
    def ran(self) -> bool:
        return bool(self.row.facts.get("fits", True))


def public(outcomes: list[Outcome]) -> list[Outcome]:
    return [each for each in outcomes if not each.row.study.get("own")]


def having(key: str, outcomes: Iterable[Outcome]) -> list[Outcome]:
    return [each for each in outcomes if key in each.row.facts]


def errors_text(outcomes: list[Outcome], own: list[Outcome]) -> str:
    offloaded = [each for each in outcomes if each.row.is_offloaded]
    on_desktops = [each for each in offloaded if each.shipped["host"] == "desktop"]
    kinds = [
        ("Time, all", "time_s", outcomes),
        ("Time, offloaded", "time_s", offloaded),
        ("Time, offloaded, on GeForce cards", "time_s", on_desktops),
        ("Time, resident", "time_s", [each for each in outcomes if not each.row.is_offloaded]),
        ("Peak VRAM", "peak_gib", outcomes),
        ("Peak RAM", "ram_gib", outcomes),
        ("Time of this project's H100 and H200 runs", "time_s", own),
    ]
    rows = []
    for name, key, chosen in kinds:
        scored = having(key, chosen)
        errors = [abs(each.error(key)) for each in scored]
        studies = [
            statistics.median(abs(each.error(key)) for each in group)
            for _, group in itertools.groupby(scored, lambda each: each.row.study["id"])
        ]
        figures = (statistics.median(errors), statistics.median(studies), max(errors))
        rows.append([name, str(len(errors)), str(len(studies)), *(f"{each:.0%}" for each in figures)])
    return table(["Error", "Rows", "Studies", "Median row", "Median study", "Worst row"], rows)


def ranges_text(timed: list[Outcome]) -> str:
    offloaded = [each for each in timed if each.row.is_offloaded]
    rows = []
    for name, chosen in (
        ("In pinned memory", [each for each in offloaded if each.shipped["pinned"]]),
        ("In pageable memory or on disk", [each for each in offloaded if not each.shipped["pinned"]]),
        ("Resident", [each for each in timed if not each.row.is_offloaded]),
        ("All", timed),
    ):
        widths = [each.range_s[1] / each.range_s[0] for each in chosen]
        inside = sum(each.is_in_range for each in chosen)
        share = f"{inside} of {len(chosen)} ({inside / len(chosen):.0%})"
        rows.append([name, share, f"{statistics.median(widths):.2f}", f"{max(widths):.2f}"])
    return table(["Weights", "Time within `range_s`", "Median width (slow / fast)", "Widest"], rows)


def verdicts_text(outcomes: list[Outcome]) -> str:
    in_order = [
        slower.shipped["time_s"] * slower.factor > faster.shipped["time_s"] * faster.factor
        for slower, faster in itertools.permutations(having("time_s", outcomes), 2)
        if slower.row.study is faster.row.study and slower.row.time_s > CLEARLY_APART * faster.row.time_s
    ]
    verdicts = {
        "A run that lacked memory does not fit": [not e.shipped["fits"] for e in outcomes if not e.ran],
        "A run that completed fits": [each.shipped["fits"] for each in outcomes if each.ran],
        f"Which of two runs is faster, if they are over {CLEARLY_APART - 1:.0%} apart": in_order,
    }
    return table(["Verdict", "Right"], ([name, f"{sum(v)} of {len(v)}"] for name, v in verdicts.items()))


def costs_csv(fitted: dict[str, Costs], folds: dict[str, list[Costs]]) -> str:
    def row(host: str, name: str) -> list[str]:
        def shown(costs: Costs) -> float:
            return costs[name] if name == "python" else 1 / costs[name]

        spread = sorted(map(shown, folds[host]))
        figures = (shown(fitted[host]), spread[0], spread[-1], shown(PRIORS[host]))
        return [host, COST_NAMES[name], *(f"{each:.2g}" for each in figures)]

    return csv_text(["host", *FIT_COLUMNS], (row(host, name) for host in fitted for name in COST_NAMES))


def row_cells(each: Outcome) -> list[str]:
    facts = each.row.facts
    cells = [each.row.study["title"], facts["name"]]
    for key in FIGURES:
        if key in facts:
            measured = each.row.time_s if key == "time_s" else facts[key]
            error = each.error(key)
            cells += [f"{measured:.4g}", f"{measured * (1 + error):.3g}", f"{error:.2f}"]
        else:
            cells += [""] * 3
    cells += [f"{end:.3g}" if "time_s" in facts else "" for end in each.range_s]
    return [*cells, str(each.ran), str(each.shipped["fits"])]


def rows_csv(outcomes: list[Outcome]) -> str:
    figures = (f"{part}_{key}" for key in FIGURES for part in ("measured", "predicted", "error_of"))
    header = ["study", "row", *figures, "low_s", "high_s", "ran", "predicted_to_fit"]
    return csv_text(header, map(row_cells, public(outcomes)))


def studies_text(outcomes: list[Outcome]) -> str:
    def errors(group: list[Outcome]) -> list[str]:
        return [error_range(each.error(key) for each in having(key, group)) for key in FIGURES]

    groups = [
        list(group) for _, group in itertools.groupby(public(outcomes), lambda each: each.row.study["id"])
    ]
    rows = [(group[0].row.study, errors(group)) for group in groups]
    return studies_table(list(FIGURES.values()), rows, published()["causes"])


def scores_text(outcomes: list[Outcome]) -> str:
    own = [each for each in outcomes if each.row.study.get("own")]
    others = public(outcomes)
    return "\n".join([errors_text(others, own), ranges_text(having("time_s", others)), verdicts_text(others)])
