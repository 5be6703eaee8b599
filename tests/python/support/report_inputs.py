"""What the tests of reports share."""

import csv

import layer_tables
from command_line import run

# Each layer uploads in 10 ms and computes for 3 ms.
IDEAL = ("--gpu", "ideal", "--link", "10GB/s")
LAYERS = [f"blocks.{number}" for number in range(4)]
HOSTILE = [
    "</script><script>window.ran=1</script>",
    '<img src=x onerror="window.ran=1">',
    "<!--<script>{{timeline}}",
    "=HYPERLINK(1)",
    "+1",
    "-1",
    "@SUM(1)",
    "'quoted",
    '""";raise SystemExit#',
    r"$\nope$",
    "NA",
    "__proto__",
    "a,b 层",
]


def write_table(path, names=LAYERS):
    return layer_tables.write_table(path, [(name, "100MB", 3) for name in names])


def succeed(*arguments):
    done = run(*arguments)
    assert done.returncode == 0, done.stderr


def rows_in(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
