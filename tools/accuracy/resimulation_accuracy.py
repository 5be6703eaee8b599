"""Prints how well `simulate --schedule as-recorded` rebuilds each trace, for docs/appendix/accuracy.md.

Usage: resimulation_accuracy.py OFFSIM TRACE...
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

BAD_INPUT = 2
HEADER = (
    "| Trace | GPU busy | Recorded | Rebuilt | Error | Operations | Fixed in time "
    "| Waits without an event |\n"
    "|---|--:|--:|--:|--:|--:|--:|--:|"
)


def result_of(offsim: str, *arguments: str) -> dict[str, Any] | None:
    done = subprocess.run([offsim, *arguments, "--json"], capture_output=True, text=True, check=False)
    if done.returncode == BAD_INPUT:
        print(f"left out: {done.stderr.strip()}", file=sys.stderr)
        return None
    done.check_returncode()
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def main(offsim: str, traces: list[str]) -> None:
    errors, busy_errors = [], []
    print(HEADER)
    for trace in traces:
        shown = result_of(offsim, "show", trace)
        rebuilt = shown and result_of(offsim, "simulate", trace, "--schedule", "as-recorded")
        if not shown or not rebuilt:
            continue
        facts = rebuilt["reconstruction"]
        errors.append(abs(facts["change"]))
        if shown["busy_share"] > 0.5:
            busy_errors.append(errors[-1])
        print(
            f"| `{Path(trace).name.split('.')[0]}` | {shown['busy_share']:.0%} "
            f"| {1e3 * facts['recorded_s']:,.3f} ms | {1e3 * rebuilt['total_s']:,.3f} ms "
            f"| {facts['change']:+.2%} | {facts['operations']:,} | {facts['pinned_share']:.0%} "
            f"| {facts['unnamed_stream_waits']} |"
        )
    if errors:
        print(f"\nThe median error is {statistics.median(errors):.2%} over {len(errors)} traces.")
    if busy_errors:
        print(f"The worst of the {len(busy_errors)} that are more than half busy is {max(busy_errors):.2%}.")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2:])
