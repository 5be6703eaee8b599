"""The package's exceptions."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offsim.result import Result


class OffsimError(Exception):
    """The base of the others. Raised itself only for a fault in offsim."""


class InputError(OffsimError, ValueError):
    """A file, name or option is wrong. The command line exits with 2."""


class OutputError(InputError, OSError):
    """A file cannot be saved under that name, or would replace an input."""


class UnavailableError(OffsimError):
    """Hardware, a library or memory is missing. The command line exits with 3."""


class NoPlanError(OffsimError):
    """No schedule fits the memory, or reaches the target. `result` has the figures."""

    result: Result


class PlanWarning(UserWarning):
    """An applied plan still gives the right result, but not in the time or memory that was predicted."""


class RecordingError(OffsimError):
    """The model cannot be recorded truthfully, or the recorder was misused."""
