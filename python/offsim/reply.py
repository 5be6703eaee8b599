"""How a module answers the C++ core that started it, as `ask_python` in api/python_process.hpp expects."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path

from offsim.errors import OffsimError, UnavailableError

ANSWERED, BAD_INPUT, UNAVAILABLE = 0, 2, 3
_LONGEST_MESSAGE = 800  # characters; a library may list every class that it has


def reply_with(path: str, work: Callable[[], bytes]) -> int:
    """Writes the answer, or one line that says what is wrong. Gives the exit status."""
    # The libraries warn about weights, tokenizers and devices, which a model made from a config lacks.
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    try:
        Path(path).write_bytes(work())
    except OffsimError as error:
        Path(path).write_text(" ".join(str(error).split())[:_LONGEST_MESSAGE], errors="replace")
        return UNAVAILABLE if isinstance(error, UnavailableError) else BAD_INPUT
    return ANSWERED
