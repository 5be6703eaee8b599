"""Records the built-in workloads into OUT_DIR/NAME.json.gz, and lists them in OUT_DIR/index.json."""

import argparse
import json
from pathlib import Path

from offsim.catalog import NAMES, record_recipe
from offsim.catalog.fingerprint import recorder_fingerprint
from offsim.catalog.recipes import RECIPES
from offsim.catalog.settings import as_text
from offsim.files import Json, json_bytes, write_own_file


def _summary(workload: Json, fingerprint: str) -> Json:
    """What `offsim list` shows, and what finds the file for a shape, without unpacking any."""
    components = [
        {
            "name": component["name"],
            "class": component["modules"][0]["class"],
            "weight_bytes": sum(tensor["bytes"] for tensor in component["tensors"] if "shares" not in tensor),
        }
        for component in workload["components"]
    ]
    summary = {key: workload[key] for key in ("name", "description")}
    summary["settings"] = {
        key: text for key, text in workload["settings"].items() if key != "passes_per_step"
    }
    return summary | {"recipe": fingerprint, "recorder": recorder_fingerprint(), "components": components}


def _record_into(folder: Path, name: str) -> None:
    recipe, index_path = RECIPES[name], folder / "index.json"
    for variant in {}, *recipe.variants:
        stem = name + "".join(f"@{key}-{value}" for key, value in as_text(variant).items())
        workload = record_recipe(recipe, variant)
        write_own_file(folder / f"{stem}.json.gz", json_bytes(workload))
        index = json.loads(index_path.read_text()) if index_path.exists() else {}
        index[stem] = _summary(workload, recipe.fingerprint())
        rows = (f"{json.dumps(key)}: {json.dumps(index[key])}" for key in sorted(index))
        index_path.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        print(folder / f"{stem}.json.gz", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m offsim.catalog", description=__doc__)
    parser.add_argument("out_dir", metavar="OUT_DIR", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"default: {' '.join(NAMES)}")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in NAMES:
            parser.error(f"no workload is called {name!r}; the catalog has {', '.join(NAMES)}")
    arguments.out_dir.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or NAMES:
        _record_into(arguments.out_dir, name)


if __name__ == "__main__":
    main()
