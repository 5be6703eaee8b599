"""Predicts the published measurements of published.toml, and writes their tables in docs/appendix.

published.json keeps each row's prediction, and the share of its time that follows each fitted cost.
"""

import sys

from published_files import (
    PAGE,
    drift_problems,
    parser_of,
    store_text,
    stored_predictions,
    with_section,
    write_or_check,
)
from published_fit import PRIORS, Costs, Sample, fit, time_factor
from published_page import Outcome, costs_csv, rows_csv, scores_text, studies_text
from published_runs import HOSTS, ROOT, Json, Row, all_rows, shares_of, shipped_costs, simulate, summary_of

STORE = ROOT / "tools/accuracy/published.json"
ROWS, FIT = PAGE.with_name("diffusion-rows.csv"), PAGE.with_name("diffusion-fit.csv")
COMMAND = "./run published"


def predict(rows: list[Row], stored: dict[str, Json], *, refits: bool, is_quick: bool) -> dict[str, Json]:
    predictions = {}
    for row in rows:
        known = stored.get(row.key)
        if known and is_quick and row.study.get("records"):
            predictions[row.key] = known
            continue
        result = simulate(row)
        predictions[row.key] = summary_of(row, result)
        if "time_s" in row.facts:
            predictions[row.key]["shares"] = (
                known["shares"] if known and not refits else shares_of(row, result)
            )
    return predictions


def fit_without(study: str | None, host: str, rows: list[Row], predictions: dict[str, Json]) -> Costs:
    samples = [
        Sample(row.study["id"], row.time_s, predictions[row.key]["time_s"], predictions[row.key]["shares"])
        for row in rows
        if "time_s" in row.facts and predictions[row.key]["host"] == host and row.study["id"] != study
    ]
    return fit(samples, shipped_costs(host), PRIORS[host])


def main() -> int:
    options = parser_of(COMMAND, __doc__).parse_args()
    rows = all_rows()
    predictions = predict(rows, stored_predictions(STORE), refits=options.fit, is_quick=options.check)
    fitted = {host: fit_without(None, host, rows, predictions) for host in HOSTS}
    studies = dict.fromkeys(row.study["id"] for row in rows)
    folds = {
        host: {study: fit_without(study, host, rows, predictions) for study in studies} for host in HOSTS
    }
    outcomes = []
    for row in rows:
        shipped = predictions[row.key]
        host = shipped["host"]
        factor = time_factor(shipped.get("shares", {}), shipped_costs(host), folds[host][row.study["id"]])
        outcomes.append(Outcome(row, shipped, factor))
    print(scores_text(outcomes), end="")

    files = {
        PAGE: with_section(COMMAND, f"{scores_text(outcomes)}\n{studies_text(outcomes)}"),
        ROWS: rows_csv(outcomes),
        FIT: costs_csv(fitted, {host: list(folds[host].values()) for host in HOSTS}),
        STORE: store_text(predictions),
    }
    problems = []
    for host, costs in fitted.items():
        where = f"workloads/machines/host_class.cpp, {host}"
        problems += drift_problems(where, costs, shipped_costs(host), FIT, COMMAND)
    return write_or_check(files, problems, COMMAND, checks=options.check)


if __name__ == "__main__":
    sys.exit(main())
