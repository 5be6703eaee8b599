"""Names policies, loads them from files, and hands them to the core."""

from __future__ import annotations

import ast
import copy
import hashlib
import importlib.util
import inspect
import marshal
import os
import pickle
import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offsim.errors import InputError
from offsim.policies.policy import Policy
from offsim.policies.turn import Script, Turn

if TYPE_CHECKING:
    from offsim._core import Schedule

_GRANULARITIES = ("block", "leaf", "expert")  # as in schedules/policies/scripted.hpp
_VALUE = r"\s*(-?\d+(\.\d+)?|true|false)\s*"
_SEVERAL_VALUES = re.compile(rf"{_VALUE}((\.\.|\|){_VALUE})+", re.IGNORECASE)


@dataclass(frozen=True)
class NamedPolicy:
    policy: Policy
    label: str  # its `schedule` in results


@dataclass
class PolicyRuns:
    """What one call shares with the policies that it runs, on whichever thread."""

    failures: list[BaseException] = field(default_factory=list)
    is_stopped: bool = False

    def schedule_of(self, named: NamedPolicy) -> Schedule:
        from offsim.native import core

        policy, name = copy.deepcopy(named.policy), type(named.policy).__name__
        if policy.granularity not in _GRANULARITIES:
            raise InputError(f"{name}.granularity is {policy.granularity!r}; give one of {_GRANULARITIES}")

        def write(*described: Any) -> Script | None:
            try:
                return Turn(*described).play(policy, lambda: self.is_stopped)
            except BaseException as error:  # it is raised again once the core has unwound
                self.failures.append(error)
                return None

        wants_choices = type(policy).route is not Policy.route
        return core.policy_schedule(
            name, os.fsencode(named.label), _GRANULARITIES.index(policy.granularity), write, wants_choices
        )


def with_labels(schedules: Iterable[object]) -> list[object]:
    """Each policy gets a label of its own, spelt like a built-in schedule: `Ahead:depth=2`."""
    uses: Counter[str] = Counter()
    labelled = []
    for schedule in schedules:
        if isinstance(schedule, type) and issubclass(schedule, Policy):
            raise TypeError(
                f"schedule is the class {schedule.__name__}; give an object of it, {schedule.__name__}()"
            )
        if not isinstance(schedule, Policy):
            labelled.append(schedule)
            continue
        settings = ",".join(
            f"{key}={str(value).lower() if isinstance(value, bool) else value}"
            for key, value in vars(schedule).items()
            if not key.startswith("_") and isinstance(value, int | float | str)
        )
        label = type(schedule).__name__ + f":{settings}" * bool(settings)
        uses[label] += 1
        labelled.append(NamedPolicy(schedule, label if uses[label] == 1 else f"{label} #{uses[label]}"))
    return labelled


def file_of_policy(word: str) -> Path | None:
    """FILE.py of the schedule FILE.py:Class."""
    from offsim.native import core

    file = core.file_of_policy(os.fsencode(word))
    return None if file is None else Path(os.fsdecode(file))


def load_policy(word: str) -> NamedPolicy:
    """From FILE.py:Class, or FILE.py:Class:key=value,... with arguments for the class."""
    path = file_of_policy(word)
    name, _, settings = word.partition(".py:")[2].partition(":")
    spec = (
        path and path.is_file() and importlib.util.spec_from_file_location(f"offsim_policy_{path.stem}", path)
    )
    if not spec or not spec.loader:
        raise InputError(f"{path}: no such file; write the schedule as FILE.py:Class")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(Path(str(path)).read_bytes(), str(path), "exec"), vars(module))  # leaves no __pycache__
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Policy) and value is not Policy
    }
    if name not in classes:
        raise InputError(
            f"{path} has no policy {name!r}; write FILE.py:Class, with one of: {', '.join(classes)}"
        )
    (named,) = with_labels([classes[name](**_arguments(classes[name], settings))])
    assert isinstance(named, NamedPolicy)
    return named


def _arguments(policy: type[Policy], settings: str) -> dict[str, object]:
    """Spelt as a built-in schedule's options, so a bare name is true."""
    arguments = {}
    for setting in filter(str.strip, settings.split(",")):
        key, equals, value = map(str.strip, setting.partition("="))
        if _SEVERAL_VALUES.fullmatch(value):  # as text, `false|true` would pass for true
            raise InputError(
                f"{policy.__name__}: {key}={value} is several values, and a policy of your own takes one; "
                "give a schedule for each"
            )
        arguments[key] = _literal(value) if equals else True
    signature = inspect.signature(policy)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        options = ", ".join(signature.parameters) or "none"
        raise InputError(f"{policy.__name__}: {error}. Its options: {options}") from None
    return arguments


def _literal(text: str) -> object:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def fingerprint(named: NamedPolicy) -> str:
    """Changes with the policy's attributes, its classes' code, and the files that define them."""
    digest = hashlib.sha256(named.label.encode())
    try:
        digest.update(pickle.dumps(vars(named.policy)))
    except (pickle.PicklingError, TypeError, AttributeError):
        digest.update(os.urandom(16))  # nothing shows that it is the same, so no answer is reused
    for owner in type(named.policy).__mro__[:-1]:
        for key, member in vars(owner).items():
            if code := getattr(member, "__code__", None):
                closure = [cell.cell_contents for cell in member.__closure__ or ()]
                digest.update(marshal.dumps(code, 2) + repr((member.__defaults__, closure)).encode())
                used = (member.__globals__.get(name) for name in code.co_names)
                digest.update(repr([it for it in used if isinstance(it, int | float | str)]).encode())
            elif not key.startswith("_") and not isinstance(member, property):
                digest.update(repr((key, member)).encode())
        if (file := getattr(sys.modules.get(owner.__module__), "__file__", None)) and Path(file).is_file():
            digest.update(Path(file).read_bytes())
    return digest.hexdigest()
