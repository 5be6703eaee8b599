"""What every command's result can do."""

from __future__ import annotations

import copy
import html
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from offsim import tables
from offsim.errors import InputError
from offsim.files import Json, write_json, write_output
from offsim.options import File

if TYPE_CHECKING:
    import pandas as pd

    from offsim._core import Values

_FILE_FIELDS = ("format", "version", "command")
_SUMMARY = "summary"


class Record(Mapping[str, Any]):
    """A JSON object whose fields are also attributes. Subclasses declare the types of theirs."""

    def __init__(self, fields: Json) -> None:
        self._fields = fields

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._fields})

    def __repr__(self) -> str:
        return repr(self._fields)

    if not TYPE_CHECKING:  # so that a type checker refuses a misspelled field

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            if name not in self._fields:
                raise AttributeError(f"there is no field {name!r}; the fields are {', '.join(self._fields)}")
            return _with_attributes(self._fields[name])

    def to_dict(self) -> Json:
        """A copy of the fields, as `--json` prints them."""
        return copy.deepcopy(self._fields)


def _with_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return Record(value)
    return [_with_attributes(item) for item in value] if isinstance(value, list) else value


class Result(Record):
    """A command's answer. `notes` is what the command line prints beside it, and `passed` its exit status."""

    _main_table: ClassVar[str] = _SUMMARY  # the default of to_pandas()
    _shown_fields: ClassVar[tuple[str, ...]] = ()  # by default, all
    _shown_tables: ClassVar[dict[str, tuple[str, ...]]] = {}  # with their columns; by default, all

    def __init__(
        self,
        fields: Json,
        notes: list[str],
        passed: bool = True,
        inputs: Sequence[Path] = (),
        values: Values | None = None,
    ) -> None:
        super().__init__(fields)
        self.notes = notes
        self.passed = passed
        self._inputs = inputs
        self._values = values

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_values": None}  # they live in the core

    @property
    def table_names(self) -> list[str]:
        return [_SUMMARY, *self._tables()]

    def to_pandas(self, table: str | None = None) -> pd.DataFrame:
        """One of `table_names`, by default the main one. A column's name ends in its unit."""
        import pandas as pd

        return pd.DataFrame(self._rows(table or self._main_table))

    def to_csv(self, path: File, table: str | None = None) -> None:
        """Writes what `to_pandas` returns, such that a spreadsheet takes no name for a formula."""
        text = tables.as_csv(self._rows(table or self._main_table))
        write_output(Path(path), text.encode(errors="replace"), self._inputs)

    def save(self, path: File) -> None:
        """Writes what `--json` prints, which `compare` reads."""
        write_json(Path(path), self._fields, self._inputs)

    def _tables(self) -> dict[str, list[Json]]:
        return {
            name: rows
            for name, rows in self._fields.items()
            if isinstance(rows, list) and name != "notes" and all(isinstance(row, dict) for row in rows[:1])
        }

    def _rows(self, table: str) -> list[Json]:
        if table == _SUMMARY:
            return [tables.flatten({key: self[key] for key in self if key not in _FILE_FIELDS})]
        if table not in (known := self._tables()):
            raise InputError(f"there is no table {table!r}; the tables are {', '.join(self.table_names)}")
        return [tables.flatten(row) for row in known[table]]

    def _code(self) -> str | None:
        """Code for the user to paste."""
        return self.get("python")

    def _shown_columns(self, table: str) -> tuple[str, ...]:
        return self._shown_tables.get(table, ())

    def _sections(self) -> Iterator[tuple[str, tables.Table]]:
        summary = self._rows(_SUMMARY)[0]
        names = self._shown_fields or [name for name in summary if name not in ("notes", "python")]
        if pairs := {name: summary[name] for name in names if summary.get(name) not in (None, "")}:
            yield "", tables.pairs_of(pairs)
        for table in self._shown_tables or self._tables():
            if table in self._tables() and (rows := self._rows(table)):
                present = tables.columns_of(rows)
                columns = [column for column in self._shown_columns(table) if column in present]
                yield table, tables.table_of(rows, columns or present)

    def __repr__(self) -> str:
        parts = [f"{title}:\n" * bool(title) + tables.as_text(table) for title, table in self._sections()]
        parts.append("\n".join(map(tables.printable, (self._code() or "").splitlines())))
        parts.append("\n".join(f"note: {tables.printable(note)}" for note in self.notes))
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        parts = [
            f"<h4>{html.escape(title)}</h4>" * bool(title) + tables.as_html(table)
            for title, table in self._sections()
        ]
        if code := self._code():
            parts.append(f"<pre>{html.escape(code)}</pre>")
        parts += [f"<p><small>note: {html.escape(tables.printable(note))}</small></p>" for note in self.notes]
        # The classes keep MathJax from reading dollar signs in names.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
