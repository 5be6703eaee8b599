"""How the command line asks for a recording: python -m offsim.catalog.request REPLY SOURCE [NAME=VALUE...]

REPLY gets the workload or, with an exit status of 2 or 3, one line that says what is wrong.
"""

import sys

from offsim.catalog import find_recipe, record_recipe
from offsim.catalog.cache import cache_file, read_cached, store
from offsim.catalog.settings import parsed
from offsim.errors import UnavailableError
from offsim.files import json_bytes
from offsim.reply import reply_with


def _recording(source: str, words: list[str]) -> bytes:
    recipe, settings = find_recipe(source), parsed(dict(word.split("=", 1) for word in words))
    path = cache_file(recipe, settings)
    if cached := read_cached(path):
        return cached
    if sys.stderr.isatty():
        print(f"recording {source} in this shape; later runs will reuse it", file=sys.stderr)
    workload = json_bytes(record_recipe(recipe, settings))
    try:
        store(path, workload)
    except OSError as error:
        print(
            f"note: cannot keep the recording in {path.parent} ({error.strerror}); set XDG_CACHE_HOME",
            file=sys.stderr,
        )
    return workload


def _answer(source: str, words: list[str]) -> bytes:
    try:
        return _recording(source, words)
    except ImportError as error:
        raise UnavailableError(
            f"recording {source} needs a library that {sys.executable} lacks ({str(error).strip()[:200]}); "
            "install it there with pip, or set OFFSIM_PYTHON to a Python that has it"
        ) from error


def main(reply: str, source: str, *words: str) -> int:
    return reply_with(reply, lambda: _answer(source, list(words)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
