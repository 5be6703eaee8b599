# The types of python/bindings.cpp.
import enum

class Watch:
    def stop(self) -> None: ...
    def progress(self) -> tuple[bytes, int, int] | None: ...

class Arity(enum.Enum):
    FLAG = 0
    SWITCH = 1
    OPTIONAL = 2
    REQUIRED = 3
    MANY = 4

class FileUse(enum.Enum):
    NONE = 0
    INPUT = 1
    WORKLOAD = 2
    SCHEDULE = 3
    RESULTS = 4
    FOLDER = 5
    PROGRAM_WORD = 6
    OUTPUT = 7
    EXPORT = 8

class Option:
    name: str
    help: str
    arity: Arity
    value_name: str
    files: FileUse

class Command:
    name: str
    options: list[Option]
    def run(
        self, values: dict[str, list[bytes]], watch: Watch, /
    ) -> tuple[int, bytes, list[bytes], bytes, list[bytes]]: ...

def commands() -> list[Command]: ...
def set_plugin_folder(folder: bytes, /) -> None: ...
def write_file(path: bytes, content: bytes, inputs: list[bytes], /) -> bytes: ...
def expand_ranges(pattern: bytes, /) -> list[bytes]: ...
def main(words: list[bytes], /) -> int: ...
