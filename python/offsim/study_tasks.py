"""The unit of a study's work: what a worker is sent, and what a checkpoint keeps."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from offsim.calls import Loaded, call, is_several, word_of
from offsim.errors import InputError, UnavailableError
from offsim.files import Json, write_json
from offsim.policies.sources import NamedPolicy, file_of_policy, fingerprint, with_labels

Point = str | NamedPolicy

MOST_POINTS = 1_000_000
FILE_OPTIONS = ("workload", "model", "machine")
_BATCH_SCHEDULES = 64  # enough to repay loading the workload, and little to lose with a worker
_FORMAT = {"format": "offsim-study-part", "version": 1}
_ALL_REJECTED = "every point of the sweep is rejected; "


@dataclass(frozen=True)
class Task:
    """One sweep. Its key covers all that the answer depends on: the options, the files and the core."""

    key: str
    values: Json
    digests: dict[str, str]  # of the files that it reads, by absolute path
    core_digest: str


def schedule_batches(schedule: object) -> list[list[Point]]:
    """One empty batch stands for the common settings, which depend on the case."""
    from offsim.native import core

    if schedule is None:
        return [[]]
    points: list[Point] = []
    for pattern in with_labels(
        schedule if isinstance(schedule, Iterable) and is_several(schedule) else [schedule]
    ):
        if isinstance(pattern, NamedPolicy):
            points.append(pattern)
        elif file_of_policy(word := word_of("schedule", pattern)) or _digest(Path(word)):
            points.append(word)
        else:
            points += map(os.fsdecode, core.expand_ranges(os.fsencode(word)))
        if len(points) > MOST_POINTS:
            raise InputError(f"the study passes the limit of {MOST_POINTS} points; split it")
    if not points:
        raise InputError("schedule is empty; give at least one, or leave it out")
    return [points[start : start + _BATCH_SCHEDULES] for start in range(0, len(points), _BATCH_SCHEDULES)]


def tasks_of(cases: list[Json], batches: list[list[Point]]) -> list[Task]:
    """Case by case, one for each batch."""
    locate = functools.cache(_locate)
    tasks = []
    for given in cases:
        case = _with_sources(given)
        named = {option: locate(case[option]) for option in FILE_OPTIONS if case.get(option)}
        for batch in batches:
            schedules = [(point, {}) if isinstance(point, NamedPolicy) else locate(point) for point in batch]
            values = case | {option: word for option, (word, _) in named.items()}
            values["schedule"] = [word for word, _ in schedules] or None
            digests = {path: it for _, files in (*named.values(), *schedules) for path, it in files.items()}
            identity = json.dumps([values, digests, _core_digest()], sort_keys=True, default=fingerprint)
            tasks.append(Task(hashlib.sha256(identity.encode()).hexdigest(), values, digests, _core_digest()))
    return tasks


def _with_sources(case: Json) -> Json:
    """A worker loads a workload anew, from its source and options."""
    if not isinstance(loaded := case["workload"], Loaded):
        return case
    own = {key: value for key, value in case.items() if value is not None}
    options = {
        key: value if type(value) in (bool, int, float) else _words_of(key, value)
        for key, value in loaded._options.items()
        if value is not None
    }
    if not isinstance(loaded._source, str | os.PathLike):
        raise TypeError("a study takes a recording as a file, which its workers can read; save it first")
    return options | own | {"workload": os.fsdecode(loaded._source)}


def _words_of(keyword: str, value: object) -> str | list[str]:
    if isinstance(value, Iterable) and is_several(value):
        return [word_of(keyword, item) for item in value]
    return word_of(keyword, value)


def run_task(task: Task) -> Json:
    """Bad input is an answer, since the other cases may be fine. A faulty worker is an error."""
    if task.core_digest != _core_digest():
        raise UnavailableError("a worker has another build of offsim; install the same wheel on all of them")
    for path, digest in task.digests.items():
        if _digest(Path(path)) != digest:
            raise UnavailableError(
                f"{path} is missing or different on a worker; keep it unchanged on a shared file system"
            )
    try:
        fields, notes, *_ = call("sweep", {**task.values, "progress": False})
    except InputError as error:
        if str(error).startswith(_ALL_REJECTED):  # other batches of the case may have rows
            return {"rows": [], "skipped": [str(error).removeprefix(_ALL_REJECTED)], "notes": []}
        return {"error": str(error)}
    machine = fields["machine"]
    resolved = {
        "link_bytes_per_s": machine["link_bytes_per_s"],
        "memory_bytes": machine["device_memory_bytes"],
        "ram_bytes": machine["ram_bytes"],
        "pinned_limit_bytes": machine["pinned_limit_bytes"],
    }
    rows = [{**resolved, **row, "basis": fields["basis"]} for row in fields["rows"]]
    return {"rows": rows, "skipped": fields["skipped"], "notes": notes}


class Checkpoint:
    """A folder with a file for each finished task, so that a kill at any moment loses no other."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}; give a folder that can be written") from None
        self._folder = folder

    def read(self, key: str) -> Json | None:
        """None if it is absent or damaged; the task then runs again."""
        try:
            document = json.loads((self._folder / f"{key}.json").read_bytes())
            return {field: list(document[field]) for field in ("rows", "skipped", "notes")}
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, key: str, answer: Json) -> None:
        write_json(self._folder / f"{key}.json", _FORMAT | answer)


def _locate(word: str) -> tuple[str, dict[str, str]]:
    """Makes a path absolute, since a worker has its own folder. `word` may end in /COMPONENT or :Class."""
    for path in (word, word.rpartition("/")[0]) if not (file := file_of_policy(word)) else (str(file),):
        if path and path.lower() not in _built_in_names() and (digest := _digest(Path(path))):
            return str(Path(word).absolute()), {str(Path(path).absolute()): digest}
    return word, {}


def _digest(path: Path) -> str | None:
    """Of a file, or of the configs in a model's folder. None if it is neither."""
    try:
        is_model = (path / "model_index.json").is_file() or (path / "config.json").is_file()
        files = sorted([*path.glob("*.json"), *path.glob("*/*config.json")]) if is_model else [path]
        digests = []
        for file in filter(Path.is_file, files):
            with file.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").digest())
    except OSError:
        return None
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else None


@functools.cache
def _built_in_names() -> set[str]:
    """These win over a file or folder of the same name."""
    listing = call("list", {"progress": False}).fields
    return {entry["name"] for entry in listing["workloads"] + listing["schedules"]}


@functools.cache
def _core_digest() -> str:
    from offsim.native import library

    return _digest(library) or ""
