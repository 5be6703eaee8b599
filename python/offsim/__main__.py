"""The `offsim` command of an installed package, and `python -m offsim`."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from typing import TYPE_CHECKING

from offsim.errors import InputError, UnavailableError
from offsim.policies.sources import PolicyRuns, load_policy
from offsim.reply import UNAVAILABLE

if TYPE_CHECKING:
    from offsim._core import Schedule


def main() -> int:
    # As in the C++ program, these end the process. Python's handlers would wait for the command to finish.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        from offsim.native import core
    except UnavailableError as error:
        print(f"offsim: {error}", file=sys.stderr)
        return UNAVAILABLE
    policies = PolicyRuns()

    def schedule_of(word: bytes) -> Schedule | bytes:
        """Or why there is none."""
        try:
            return policies.schedule_of(load_policy(os.fsdecode(word)))
        except InputError as error:
            return os.fsencode(str(error))
        except Exception as error:
            policies.failures.append(error)
            return word + b": loading the policy failed"

    status = core.main([os.fsencode(word) for word in sys.argv[1:]], schedule_of)
    if policies.failures:
        traceback.print_exception(policies.failures[0])
    return status


if __name__ == "__main__":
    sys.exit(main())
