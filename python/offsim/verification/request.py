"""How the command line verifies: python -m offsim.verification.request REPLY SOURCE [NAME=VALUE...]

REPLY gets the result or, with an exit status of 2 or 3, one line that says what is wrong.
"""

from __future__ import annotations

import sys

from offsim.errors import OffsimError, UnavailableError
from offsim.files import json_bytes
from offsim.reply import reply_with


def _verified(source: str, words: tuple[str, ...]) -> bytes:
    try:
        from offsim.verification.named_models import verify_named

        return json_bytes(verify_named(source, dict(word.split("=", 1) for word in words)))
    except ImportError as error:
        raise UnavailableError(f"verify needs a library that {sys.executable} lacks ({error})") from error
    except OffsimError as error:
        error.args = (str(error).replace("pass device='cpu'", "give --device cpu"),)
        raise


def main(reply: str, source: str, *words: str) -> int:
    return reply_with(reply, lambda: _verified(source, words))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
