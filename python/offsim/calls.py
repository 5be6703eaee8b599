"""Runs a command of the C++ core with Python's values, and turns its failures into exceptions."""

from __future__ import annotations

import difflib
import functools
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from keyword import iskeyword
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from offsim.errors import InputError, OffsimError, UnavailableError
from offsim.files import Json, json_bytes
from offsim.options import PlanText, Saveable
from offsim.policies.sources import NamedPolicy, PolicyRuns, file_of_policy, load_policy, with_labels
from offsim.progress import ProgressBar
from offsim.reply import BAD_INPUT, UNAVAILABLE

if TYPE_CHECKING:
    from offsim._core import Command, Option, Outcome, Schedule, Values, Watch, Workload

_ERROR_OF_STATUS = {BAD_INPUT: InputError, UNAVAILABLE: UnavailableError}
_PRINTING_OPTIONS = ("--json", "--format", "--all", "--runtime")  # Python gets the whole result
_POLL_S = 0.05


class Answer(NamedTuple):
    fields: Json  # what --json prints
    notes: list[str]  # what goes to standard error
    passed: bool  # the exit status is 0
    inputs: list[Path]  # the files that were read, which saving the answer must not replace
    values: Values  # what the command made besides


class Loaded:
    """What `offsim.load` adds to a description: the core's value, and how it was made."""

    _value: Workload
    _source: object
    _options: dict[str, Any]
    _inputs: Sequence[Path]


class _Call:
    """One call's arguments as the core takes them. A value gets a word, by which results name it."""

    def __init__(self) -> None:
        self.values: dict[bytes, Workload | Schedule | bytes] = {}
        self.files: list[bytes] = []
        self.policies = PolicyRuns()

    def word_for(self, keyword: str, option: Option, item: object) -> str:
        from offsim.native import core

        name = f"{type(item).__name__.lower()}-{len(self.values) + 1}.json"
        self.files += map(os.fsencode, getattr(item, "_inputs", ()))
        if option.files is core.FileUse.SCHEDULE:
            if isinstance(item, NamedPolicy):
                return self._keep(f"policy-{len(self.values) + 1}", self.policies.schedule_of(item))
            if isinstance(item, PlanText):
                text = item.text.encode() if isinstance(item.text, str) else item.text
                return self._keep(name, core.plan_schedule(text, name.encode()))
            if isinstance(item, str | os.PathLike) and file_of_policy(word := word_of(keyword, item)):
                return self._keep(word, self.policies.schedule_of(load_policy(word)))
        if option.files is core.FileUse.WORKLOAD:
            if isinstance(item, Loaded):
                return self._keep(name, item._value)
            if isinstance(item, Saveable):
                return self._keep(name, core.parse_workload(json_bytes(item.to_dict()), name.encode()))
        if option.files is core.FileUse.RESULTS and isinstance(item, Saveable):
            return self._keep(name, json_bytes(item.to_dict()))
        return word_of(keyword, item)

    def _keep(self, word: str, value: Workload | Schedule | bytes) -> str:
        self.values[os.fsencode(word)] = value
        return word


@functools.cache
def commands() -> dict[str, Command]:
    from offsim.native import core

    return {command.name: command for command in core.commands()}


def options_of(command: str) -> dict[str, Option]:
    """By keyword: `-o,--output` is `output`, `--page-cache` is `page_cache`, and `--from` is `from_`."""
    options = {}
    for option in commands()[command].options:
        if option.name not in _PRINTING_OPTIONS:
            name = option.name.split(",")[-1].lstrip("-").replace("-", "_")
            options[f"{name}_" if iskeyword(name) else name] = option
    return options


def refuse_unknown_keywords(function: str, keywords: Iterable[str], valid: Iterable[str]) -> None:
    known = sorted(valid)
    for keyword in keywords:
        if keyword not in known:
            close = difflib.get_close_matches(keyword, known, n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
            raise TypeError(f"{function}() has no option {keyword!r}; {advice}")


def is_several(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def word_of(keyword: str, value: object) -> str:
    """One value, as it would be typed."""
    if type(value).__name__ == "bool":  # NumPy's too
        return "on" if value else "off"
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, dict):
        return ",".join(f"{key}={word_of(keyword, item)}" for key, item in value.items())
    if not isinstance(value, str | os.PathLike):
        is_model = hasattr(value, "named_modules") or hasattr(value, "components")
        wanted = "its recording, from offsim.record" if is_model else "text, a number or a path"
        raise TypeError(f"{keyword} is a {type(value).__name__}; give {wanted}")
    word = os.fsdecode(value)
    if "\0" in word:  # the system would take it for the end of a file's name
        raise InputError(f"{keyword} is {word!r}; remove its null character")
    return word


def call(command: str, values: Mapping[str, object], requests: Iterable[str] = ()) -> Answer:
    """`values` are by keyword, and None is an option not given. `progress` is Python's own.

    cli/command.hpp lists the `requests`.
    """
    options = options_of(command)
    given = dict(values)
    progress = given.pop("progress", None)
    refuse_unknown_keywords(command, given, options)
    given = _with_workload_reloaded(command, given)
    made = _Call()
    words = {option.name: _words(key, option, given.get(key), made) for key, option in options.items()}
    words |= {name: [b"on"] for name in ("--json", *requests)}
    work = functools.partial(commands()[command].run, words, made.values, made.files)
    return answer_of(command, work, progress, made.policies)


def answer_of(
    task: str, work: Callable[[Watch], Outcome], progress: object, policies: PolicyRuns | None = None
) -> Answer:
    """Runs `work` with a progress bar, such that Ctrl-C stops it."""
    policies = policies or PolicyRuns()
    bar = ProgressBar(None if progress is None else bool(progress))
    status, fields, notes, error, read, kept = _run_watched(task, work, policies, bar)
    if policies.failures:
        raise policies.failures.pop(0)
    if error:
        raise _ERROR_OF_STATUS.get(status, OffsimError)(error)
    return Answer(fields, notes, status == 0, [Path(os.fsdecode(path)).absolute() for path in read], kept)


def _with_workload_reloaded(command: str, given: dict[str, object]) -> dict[str, object]:
    """Options that shape a loaded workload replace those that it was loaded with."""
    from offsim.native import core

    loaded = given.get("workload")
    if not isinstance(loaded, Loaded) or command == "lower":
        return given
    changes = {
        key: given[key] for key in options_of("show") if key != "workload" and given.get(key) is not None
    }
    is_lengthened = command == "check" and loaded._value.steps < core.STEPS_THAT_SHOW_ALL_HAZARDS
    if not changes and not is_lengthened:
        return given
    return given | loaded._options | changes | {"workload": loaded._source}


def _words(keyword: str, option: Option, value: object, made: _Call) -> list[bytes]:
    from offsim.native import core

    if value is None:
        if option.arity is core.Arity.REQUIRED:
            raise TypeError(f"{keyword} is None, and is required")
        return []
    if option.arity is core.Arity.FLAG:
        if value not in (True, False):
            raise TypeError(f"{keyword} is {value!r}; give True or False")
        return [b"on"] if value else []
    items = list(value) if isinstance(value, Iterable) and is_several(value) else [value]
    if not items:
        raise InputError(f"{keyword} is empty; give at least one value, or leave it out")
    words = [made.word_for(keyword, option, item) for item in with_labels(items)]
    if option.arity is not core.Arity.MANY:
        # Names that belong together are joined by commas, and alternatives by bars.
        if len(words) > 1 and made.values.keys() & set(map(os.fsencode, words)):
            raise TypeError(f"{keyword} has several values; give one, or use sweep")
        words = [("," if "," in option.value_name else "|").join(words)]
    return [os.fsencode(word) for word in words]


def _run_watched(
    name: str, work: Callable[[Watch], Outcome], policies: PolicyRuns, bar: ProgressBar
) -> Outcome:
    """Python runs signal handlers only between its own instructions, so the work gets another thread."""
    from offsim.native import core

    watch = core.Watch()
    outcome: Future[Outcome] = Future()
    finished = threading.Event()

    def run() -> None:
        try:
            outcome.set_result(work(watch))
        except BaseException as error:
            outcome.set_exception(error)
        finished.set()

    worker = threading.Thread(target=run, name=f"offsim {name}", daemon=True)
    with closing(bar):
        try:
            worker.start()
            while not finished.wait(_POLL_S):
                task, done, total = watch.progress() or (name.encode(), 0, 0)
                bar.show(task.decode(errors="replace"), done, total)
        finally:
            watch.stop()
            policies.is_stopped = not finished.is_set()
            if worker.is_alive():
                worker.join()  # so that it removes its partial files; a second Ctrl-C does not wait
    return outcome.result()
