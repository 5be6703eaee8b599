"""Predicts the published runs of published_language.toml, and writes their tables in docs/appendix.

published_language.json keeps each prediction, and the share of its time that follows each fitted constant.
"""

import json
import statistics
import sys
from dataclasses import dataclass

from published_files import (
    FIT_COLUMNS,
    PAGE,
    csv_text,
    drift_problems,
    error_range,
    parser_of,
    store_text,
    stored_predictions,
    studies_table,
    table,
    with_section,
    write_or_check,
)
from published_fit import Costs, Sample, fit, time_factor
from published_language_runs import (
    CONSTANTS,
    PRIOR,
    RATES,
    Case,
    all_cases,
    predicted_figure,
    published,
    shares_of,
    shipped_costs,
    simulate,
)
from published_runs import ROOT, Json

STORE = ROOT / "tools/accuracy/published_language.json"
PEERS = ROOT / "tools/accuracy/published_peers.json"
ROWS, FIT = PAGE.with_name("language-rows.csv"), PAGE.with_name("language-fit.csv")
COMMAND = "./run published-language"
A_TIE = 1.05  # measured rates closer than this give no verdict


@dataclass(frozen=True)
class Outcome:
    case: Case
    predicted: float  # with its computer left out of the fit

    @property
    def error(self) -> float:
        return self.predicted / self.case.measured - 1


def predict(cases: list[Case], stored: dict[str, Json], *, refits: bool, is_quick: bool) -> dict[str, Json]:
    """A quick run simulates only the first figure of each kind in a study, with a cache and without."""
    predictions, seen = {}, set()
    for case in cases:
        known, group = stored.get(case.key), (case.facts["id"], case.kind, "against" in case.facts)
        if known and is_quick and group in seen:
            predictions[case.key] = known
            continue
        seen.add(group)
        result = simulate(case)
        predictions[case.key] = {"predicted": predicted_figure(case, result)}
        if case.kind in RATES:
            predictions[case.key]["shares"] = (
                known["shares"] if known and not refits else shares_of(case, result)
            )
    return predictions


def fit_without(computer: str | None, cases: list[Case], predictions: dict[str, Json]) -> Costs:
    samples = [
        Sample(f"{case.facts['id']} {case.kind}", 1 / case.measured, 1 / known["predicted"], known["shares"])
        for case in cases
        if case.kind in RATES and case.computer != computer and (known := predictions[case.key])
    ]
    return fit(samples, shipped_costs(), PRIOR)


def outcomes_of(cases: list[Case], predictions: dict[str, Json], folds: dict[str, Costs]) -> list[Outcome]:
    return [
        Outcome(
            case,
            known["predicted"] / time_factor(known.get("shares", {}), shipped_costs(), folds[case.computer]),
        )
        for case in cases
        if (known := predictions[case.key])
    ]


def median_miss(errors: list[float]) -> str:
    return f"{statistics.median(map(abs, errors)):.0%}"


def cache_verdicts(outcomes: list[Outcome]) -> list[bool]:
    rates = {
        (each.case.facts["id"], each.case.facts["name"]): each
        for each in outcomes
        if each.case.kind == "decode"
    }
    pairs = [
        (each, rates[study, rival])
        for (study, _), each in rates.items()
        if (rival := each.case.facts.get("against"))
    ]
    return [
        (cache.predicted > other.predicted) == (cache.case.measured > other.case.measured)
        for cache, other in pairs
        if not 1 / A_TIE < cache.case.measured / other.case.measured < A_TIE
    ]


def scores_text(outcomes: list[Outcome]) -> str:
    groups = {}
    for kind, title in (("decode", "Decoding"), ("prefill", "Prefill")):
        groups[title] = [each for each in outcomes if each.case.kind == kind]
        groups[f"{title}, offloaded"] = [each for each in groups[title] if each.case.is_offloaded]
    groups["Peak VRAM"] = [each for each in outcomes if each.case.kind == "peak_mib"]
    rows = [
        [
            title,
            str(len(group)),
            median_miss([each.error for each in group]),
            f"{max(abs(each.error) for each in group):.0%}",
        ]
        for title, group in groups.items()
    ]
    verdicts = {
        "Whether a cache of experts wins": cache_verdicts(outcomes),
        "A run that lacked memory does not fit": [
            not each.predicted for each in outcomes if each.case.kind == "fits"
        ],
    }
    right = ([title, f"{sum(each)} of {len(each)}"] for title, each in verdicts.items())
    return f"{table(['Error', 'Figures', 'Median', 'Worst'], rows)}\n{table(['Verdict', 'Right'], right)}"


def peers_text(outcomes: list[Outcome]) -> str:
    rows = []
    for peer, rates in json.loads(PEERS.read_text()).items():
        for offloads, where in ((True, "offloaded"), (False, "resident")):
            shared = [
                each for each in outcomes if each.case.key in rates and each.case.is_offloaded == offloads
            ]
            theirs = [rates[each.case.key] / each.case.measured - 1 for each in shared]
            ours = [each.error for each in shared]
            rows.append([f"{peer}, {where}", str(len(shared)), median_miss(theirs), median_miss(ours)])
    return table(["Estimator", "Figures", "Its median error", "offsim's"], rows)


def constants_csv(fitted: Costs, folds: dict[str, Costs]) -> str:
    rows = []
    for name, constant in CONSTANTS.items():
        values = [constant.cost(fold[name]) for fold in folds.values()]
        figures = (constant.cost(fitted[name]), min(values), max(values), constant.prior)
        rows.append([constant.title, *(f"{each:.3g}" for each in figures)])
    return csv_text(FIT_COLUMNS, rows)


def rows_csv(outcomes: list[Outcome]) -> str:
    def row(each: Outcome) -> list[str]:
        case = each.case
        names = [case.facts["title"], case.facts["name"], case.kind, str(case.prompt)]
        error = "" if case.kind == "fits" else f"{each.error:.2f}"
        return [*names, f"{case.measured:g}", f"{each.predicted:.4g}", error]

    header = ["study", "row", "figure", "prompt_tokens", "measured", "predicted", "error"]
    return csv_text(header, map(row, outcomes))


def studies_text(outcomes: list[Outcome]) -> str:
    def errors(study: Json, kind: str) -> str:
        return error_range(
            each.error for each in outcomes if (each.case.facts["id"], each.case.kind) == (study["id"], kind)
        )

    rows = [(study, [errors(study, kind) for kind in (*RATES, "peak_mib")]) for study in published()["study"]]
    return studies_table(["Decoding", "Prefill", "VRAM"], rows, published()["causes"])


def main() -> int:
    options = parser_of(COMMAND, __doc__).parse_args()
    cases = all_cases()
    predictions = predict(cases, stored_predictions(STORE), refits=options.fit, is_quick=options.check)
    fitted = fit_without(None, cases, predictions)
    folds = {name: fit_without(name, cases, predictions) for name in {case.computer for case in cases}}
    outcomes = outcomes_of(cases, predictions, folds)
    print(scores_text(outcomes), end="")

    parts = [scores_text(outcomes), peers_text(outcomes), studies_text(outcomes)]
    files = {
        PAGE: with_section(COMMAND, "\n".join(parts)),
        ROWS: rows_csv(outcomes),
        FIT: constants_csv(fitted, folds),
        STORE: store_text(predictions),
    }
    problems = drift_problems("workloads/language/cpu_figures.cpp", fitted, shipped_costs(), FIT, COMMAND)
    return write_or_check(files, problems, COMMAND, checks=options.check)


if __name__ == "__main__":
    sys.exit(main())
