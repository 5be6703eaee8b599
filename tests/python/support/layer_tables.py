"""Writes the layer tables whose times the tests work out by hand."""

import csv


def write_table(path, rows):
    """Each row has a name, a size and milliseconds of compute."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("name", "bytes", "compute_ms"), *rows])
    return path
