"""Makes a workload file of a live model and its recorded passes."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from offsim.files import Json, write_json
from offsim.options import File
from offsim.recorder.fused_experts import find_expert_layers
from offsim.recorder.recording import FORMAT, VERSION
from offsim.recorder.tensors import dtype_name
from offsim.runtime.automatic.call_shapes import fingerprint
from offsim.runtime.automatic.recordings import Form, RecordedPass
from offsim.runtime.contents import Contents, immovable
from offsim.runtime.custom_layers import compared_places
from offsim.runtime.fetching.layers import is_expert_list

# A quantised weight's scales are not worth an upload of their own below this share of its values.
LEAST_STREAMED_SHARE = 1 / 64
NUMBER = re.compile(r"(?<![^.])\d+\.")  # of an item of a list of modules
MEMBER = re.compile(r".*experts\.[^.]+\.")  # how the names of an expert's weights start


@dataclass
class LiveWorkload:
    document: Json
    forms: list[list[Form]]  # of each pass of each stage

    def to_dict(self) -> Json:
        return self.document

    def save(self, path: File) -> None:
        write_json(Path(path), self.document)

    def follow_routing(self, choices: dict[str, list[list[int]]]) -> None:
        """By a module's name, the experts of its calls. Unless those are the passes, routing is drawn."""
        modules, passes = self.document["components"][0]["modules"], sum(map(len, self.forms))
        rows = self.document.get("mixture", {}).get("layers", [])
        layers = [choices.get(modules[row["module"]]["name"], []) for row in rows]
        if layers and all(len(calls) == passes for calls in layers):
            self.document["mixture"]["routes"] = {"prompt": 0, "sequences": 1, "layers": layers}


def _document(name: str, pipeline: str, components: list[Json], stages: list[Json]) -> Json:
    heading = {"format": FORMAT, "version": VERSION, "name": name, "description": "", "pipeline": pipeline}
    return heading | {"recorded_on": "cpu", "libraries": {}, "components": components, "stages": stages}


def empty_workload() -> LiveWorkload:
    module = {"name": "", "class": "Module", "kind": "other", "children": [], "tensors": []}
    passes = [{"entry": "forward", "steps": [["enter", 0], ["exit", 0]]}]
    component = {"name": "model", "modules": [module], "tensors": [], "kernels": [], "passes": passes}
    stage = {"name": "model", "component": 0, "passes": [[0, 1]]}
    return LiveWorkload(_document("empty", "", [component], [stage]), [])


def _largest_nested(modules: list[Json], sizes: dict[int, int]) -> int:
    """The largest sum over modules that lie one inside another."""
    below: dict[int, int] = {}

    def visit(module: int) -> int:
        if module not in below:
            below[module] = 0  # a child may refer back to it
            below[module] = sizes.get(module, 0) + max(map(visit, modules[module]["children"]), default=0)
        return below[module]

    return visit(0)


class Tables:
    """The modules of a model, and the tensors that a plan may move. Make it while no plan is on the model."""

    def __init__(self, model: object, components: dict[str, Contents], staying: set[str]) -> None:
        self._name, self._is_pipeline = type(model).__name__, "" not in components
        self._index = {name: index for index, name in enumerate(components)}
        self._components: list[Json] = []
        self._ids: list[dict[str, list[int]]] = []  # of the tensors behind each weight
        self.fingerprints = {name: fingerprint(it.root) for name, it in components.items()}
        self.movable_bytes = 0
        self.snapshot_bytes: dict[str, int] = {}  # by component; see Interpreter.comparing
        self._slices: dict[str, int] = {}  # of the fused tensors of experts
        unmoved = immovable(components.values())
        staying_bytes: dict[int, int] = {}
        for component, contents in components.items():
            tensors: list[Json] = []
            ids: dict[str, list[int]] = {name: [] for name in contents.held}
            for name, held in contents.held.items():
                least = held.parts[name].nbytes * LEAST_STREAMED_SHARE
                for path, part in held.parts.items():
                    is_staying = id(part) in unmoved or f"{component}.{path}".lstrip(".") in staying
                    if is_staying or part.nbytes <= least:
                        staying_bytes[id(part)] = part.nbytes
                        continue
                    ids[name].append(len(tensors))
                    sizes = {"dtype": dtype_name(part.dtype), "elements": part.numel(), "bytes": part.nbytes}
                    tensors.append({"name": path, "kind": held.row["kind"], **sizes})
                    self.movable_bytes += part.nbytes
            rows = contents.inventory.tensor_rows
            for layer in find_expert_layers(contents.inventory).values():
                self._slices |= {rows[tensor]["name"]: layer.experts for tensor in layer.elements}
            modules = [
                row | {"tensors": [it for tensor in row["tensors"] for it in ids[rows[tensor]["name"]]]}
                for row in contents.inventory.module_rows
            ]
            self._components.append({"name": component or "model", "modules": modules, "tensors": tensors})
            self._ids.append(ids)
            compared = {
                module: sum(tensors[it]["bytes"] for at in places for it in ids[rows[at.tensor_id]["name"]])
                for module, places in compared_places(contents).items()
            }
            self.snapshot_bytes[component] = _largest_nested(modules, compared)
        self.staying_bytes = sum(staying_bytes.values())

    def largest_weight(self) -> tuple[str, int]:
        """Of a fused tensor, one expert counts."""
        tensors = (row for component in self._components for row in component["tensors"])
        rows = ((row["name"], row["bytes"] // self._slices.get(row["name"], 1)) for row in tensors)
        return max(rows, key=lambda row: row[1], default=("the model", 0))

    def unchosen_bytes(self, recorded: RecordedPass) -> int:
        """Of the largest layer that the pass left out though it read its like, as it may an expert's."""
        index = self._index[recorded.form.component]
        tensors, ids = self._components[index]["tensors"], self._ids[index]
        kinds = {NUMBER.sub("", name) for name in recorded.reads}
        layers = Counter[str]()
        for name in ids.keys() - recorded.reads:
            if NUMBER.sub("", name) in kinds:
                layers[name.rpartition(".")[0]] += sum(tensors[it]["bytes"] for it in ids[name])
        return max(layers.values(), default=0)

    def routing(self, passes: Iterable[RecordedPass]) -> Json:
        """The planner's option for it. A pass that left out members of a list will call others next time."""
        modules = self._components[0]["modules"] if len(self._components) == 1 else []
        lists = [set(row["children"]) for row in modules if is_expert_list(row)]
        called = ({step[1] for step in it.steps if step[0] == "enter"} for it in passes if lists)
        is_routed = any(0 < len(members & each) < len(members) for each in called for members in lists)
        return {"routing": "realistic"} if is_routed else {}

    def passing_bytes(self, recorded: RecordedPass) -> int:
        """Of what an expert takes outside the pool, when a call chooses more of them than that holds."""
        component, ids = self._components[0], self._ids[0]
        tensors, sizes = component["tensors"], Counter[str]()
        for row in recorded.expert_layers if len(self._components) == 1 else ():
            for tensor in (it for name in row["fused"] for it in ids.get(name, ())):
                sizes[tensors[tensor]["name"]] = tensors[tensor]["bytes"] // row["experts"]
        for row in tensors if self.routing([recorded]) else ():
            if member := MEMBER.match(row["name"]):
                sizes[member[0]] += row["bytes"]
        return max(sizes.values(), default=0)

    def on_demand(self) -> Json:
        """As `offsim lower` would print a plan that has no calls."""
        lowered: Json = {"workload": self._name, "streams": 1, "events": 0}
        lowered |= {
            key: []
            for key in ("components", "modules", "tensors", "whole", "buffers", "setup", "bodies", "stages")
        }
        for component in self._components:
            ids = {
                key: list(range(len(lowered[key]), len(lowered[key]) + len(component[key])))
                for key in ("modules", "tensors")
            }
            lowered["components"].append({"name": component["name"], **ids})
            lowered["modules"] += [row["name"] for row in component["modules"]]
            lowered["tensors"] += component["tensors"]
        return lowered

    def called_in_order(self) -> LiveWorkload:
        """Of a bare module, with one pass in which each module reads its own weights."""
        component = self._components[0]
        seen: set[int] = set()

        def steps_of(module: int) -> list[list[object]]:
            row = component["modules"][module]
            seen.add(module)
            inner = [step for child in row["children"] if child not in seen for step in steps_of(child)]
            own = [["enter", module], ["kernel", 0, sorted(set(row["tensors"]))], *inner, ["exit", module]]
            return inner if row["kind"] == "list" and module else own

        kernel = {"op": "read", "kind": "elementwise", "dtype": "uint8", "shape": [1], "flops": 0, "bytes": 1}
        called = component | {"kernels": [kernel], "passes": [{"entry": "forward", "steps": steps_of(0)}]}
        stage = {"name": "model", "component": 0, "passes": [[0, 1]]}
        return LiveWorkload(_document(self._name, "", [called], [stage]), [])

    def workload(
        self, runs: list[tuple[RecordedPass, int]], growth: dict[RecordedPass, float]
    ) -> LiveWorkload:
        components: list[Json] = [row | {"kernels": [], "passes": []} for row in self._components]
        layers = self._expert_layers(runs)
        fused = {tensor for layer in layers for tensor in layer["fused"]}
        numbers = {
            it: self._add_pass(components, it, growth[it], fused)
            for it in dict.fromkeys(it for it, _ in runs)
        }
        stages, forms, seen = [], [], Counter[str]()
        for component, group in itertools.groupby(runs, key=lambda run: run[0].form.component):
            index, passes = self._index[component], list(group)
            seen[component] += 1
            name = components[index]["name"] + (f"#{seen[component]}" if seen[component] > 1 else "")
            stages.append(
                {"name": name, "component": index, "passes": [[numbers[it], count] for it, count in passes]}
            )
            forms.append([it.form for it, count in passes for _ in range(count)])
        pipeline = self._name if self._is_pipeline else ""
        mixture = {"mixture": {"layers": layers}} if layers else {}
        return LiveWorkload(_document(self._name, pipeline, components, stages) | mixture, forms)

    def _expert_layers(self, runs: list[tuple[RecordedPass, int]]) -> list[Json]:
        """A pass stands for one token there, so `top_k` is what the most frequent pass read."""
        if len(self._components) > 1:
            return []
        in_order = sorted(runs, key=lambda run: run[1])
        rows = {row["module"]: row for recorded, _ in in_order for row in recorded.expert_layers}
        ids = self._ids[0]
        movable = (row for row in rows.values() if all(ids.get(name) for name in row["fused"]))
        return [row | {"fused": [ids[name][0] for name in row["fused"]]} for row in movable]

    def _add_pass(
        self, components: list[Json], recorded: RecordedPass, growth: float, fused: set[int]
    ) -> int:
        index = self._index[recorded.form.component]
        component, ids = components[index], self._ids[index]
        first, steps, kernels = len(component["kernels"]), [], list(recorded.kernels)
        for step in recorded.steps:
            if step[0] == "kernel":
                step = ["kernel", first + step[1], sorted(it for name in step[2] for it in ids.get(name, ()))]
                if "experts" in (kernel := kernels[step[1] - first]) and fused.isdisjoint(step[2]):
                    step[1] = first + len(kernels)
                    kernels.append({key: value for key, value in kernel.items() if key != "experts"})
            elif step[0] == "alloc":
                step = ["alloc", step[1], math.ceil(step[2] * growth)]
            steps.append(step)
        component["kernels"] += kernels
        component["passes"].append({"entry": recorded.form.entry, "steps": steps})
        return len(component["passes"]) - 1


def with_numbered_entries(lowered: Json, workload: LiveWorkload, numbers: dict[Form, int]) -> Json:
    """So that each call finds the passes of its own form, as a prompt and a generated token must."""
    stages = []
    for stage, forms in zip(lowered["stages"], workload.forms, strict=True):
        bodies = [repeat["body"] for repeat in stage["passes"] for _ in range(repeat["times"])]
        passes = [
            {"body": body, "entry": f"{form.entry}#{numbers[form]}", "times": 1}
            for body, form in zip(bodies, forms, strict=True)
        ]
        stages.append(stage | {"passes": passes})
    return lowered | {"stages": stages}
