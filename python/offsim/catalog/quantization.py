"""Reads a checkpoint's `quantization_config`. The sizes and kernels follow in C++, as for --weights."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from offsim.errors import RecordingError
from offsim.files import Json

ADVICE = (
    "remove quantization_config from a copy of the config, and give the nearest type with --weights "
    "(docs/quantized-weights.md)"
)
SKIP_LISTS = "modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers", "ignore", "exclude_modules"
FP8, WEIGHT_ONLY = "float8_e4m3fn", {"unpacking": "in_product"}
MXFP4: Json = {"like": "nvfp4", "dtype": "mxfp4", "group_columns": 32, **WEIGHT_ONLY}
LINEARS, FUSED_EXPERTS = "Linear", "<experts>"  # targets besides names and patterns


@dataclass(frozen=True)
class Group:
    format: Json | None  # as `store_as` of a workload file has it; None leaves the weights alone
    targets: Sequence[str] = (LINEARS,)


@dataclass
class Scheme:
    type: str  # as --weights spells it, where it has such a type
    groups: list[Group]  # the first that has a module among its targets decides
    skipped: list[str] = field(default_factory=list)
    takes_output: bool = False  # the last projection of a language model
    only_text_blocks: bool = False


class _NotUnderstoodError(Exception):
    pass


def scheme_of(config: Json, source: str) -> Scheme | None:
    """None if the model's config leaves its weights unquantised."""
    holders = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    given = (holder.get(key) for holder in holders for key in ("quantization_config", "compression_config"))
    if not (settings := next(filter(None, given), None)):
        return None
    try:
        return _read(settings)
    except _NotUnderstoodError as error:
        problem = str(error)
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:  # JSON of another shape
        problem = f"a field is missing or malformed ({error})"
    raise RecordingError(f"{source}: cannot apply its quantization_config: {problem}; {ADVICE}")


def _read(settings: Json) -> Scheme | None:
    method = str(settings.get("quant_method", "")).lower()
    if not method and settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        method = "bitsandbytes"
    if not method and "quant_algo" in settings:
        method = "modelopt"
    if method not in METHODS:
        raise _NotUnderstoodError(f"quant_method is {method!r}, and offsim knows {', '.join(METHODS)}")
    if settings.get("dequantize") or (scheme := METHODS[method](settings)) is None:
        return None
    for key in SKIP_LISTS:
        scheme.skipped += _texts(settings.get(key) or [])
    for patterns in scheme.skipped, *(group.targets for group in scheme.groups):
        Names(patterns)  # refuses a bad pattern now
    return scheme


def _texts(values: object) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(each, str) for each in values):
        raise _NotUnderstoodError(f"{values!r:.60} should be a list of module names")
    return values


def _count(value: object, name: str, most: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 1 <= value <= most:
        raise _NotUnderstoodError(f"{name} is {value!r:.40}, not a whole number from 1 to {most}")
    return value


def _group_size(value: object) -> int:
    """0 for a whole row."""
    return 0 if value in (None, -1) else _count(value, "the group size", 1 << 24)


def _packed_integers(like: str, bits: object, group_size: object, zero_points: bool = True) -> Json:
    width = _count(bits, "the number of bits", 8)
    sizes = {"bits": width, "group_columns": _group_size(group_size), "group_bits": 16 + width * zero_points}
    return {"like": like, "dtype": f"int{width}", **sizes}


def _blocks(sides: Any) -> Json:
    rows, columns = sides or (-1, -1)
    return {"group_rows": _group_size(rows), "group_columns": _group_size(columns)}


def _fp8(settings: Json) -> Scheme:
    scale_bits = 8 if settings.get("scale_fmt") == "ue8m0" else 32
    blocks = _blocks(settings.get("weight_block_size"))
    groups = [Group({"like": "w8a8", "group_bits": scale_bits, **blocks})]
    if settings.get("expert_dtype") == "fp4":
        groups.insert(0, Group(MXFP4, [FUSED_EXPERTS]))
    return Scheme("w8a8", groups)


def _awq(settings: Json) -> Scheme:
    bits = settings.get("bits", settings.get("w_bit", 4))
    group_size = settings.get("group_size", settings.get("q_group_size", 128))
    return Scheme("awq", [Group(_packed_integers("awq", bits, group_size))], only_text_blocks=True)


def _gptq(settings: Json) -> Scheme:
    def stored(changes: Json) -> Json:
        merged = {"group_size": 128} | settings | changes
        return _packed_integers("gptq", merged["bits"], merged["group_size"])

    groups = [  # GPTQModel's exceptions, in which "-:" leaves modules out
        Group(None if key.startswith("-:") else stored(changes), ["re:" + re.sub("^[-+]:", "", key)])
        for key, changes in (settings.get("dynamic") or {}).items()
    ]
    chosen = [name for names in settings.get("modules_in_block_to_quantize") or [] for name in _texts(names)]
    groups.append(Group(stored({}), chosen or [LINEARS]))
    return Scheme("gptq", groups, takes_output=bool(settings.get("lm_head")), only_text_blocks=True)


def _bitsandbytes(settings: Json) -> Scheme:
    if settings.get("load_in_4bit") or settings.get("_load_in_4bit"):
        # Quantised a second time, a scale has 8 bits, and 256 of them share a float32.
        scale_bits = 8 + 32 / 256 if settings.get("bnb_4bit_use_double_quant") else 32
        return Scheme("4bit", [Group({"like": "4bit", "group_bits": scale_bits})])
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        return Scheme("int8", [Group({"like": "w8a8", "dtype": "int8"})])
    raise _NotUnderstoodError("it sets neither load_in_4bit nor load_in_8bit")


def _compressed_format(weights: Json, inputs: Json | None) -> tuple[str, Json]:
    bits, is_float = weights.get("num_bits", 8), weights.get("type", "int") == "float"
    size = _group_size(weights.get("group_size"))
    if is_float and bits == 4:
        nvfp4 = {"like": "nvfp4", "group_columns": size, **({} if inputs else WEIGHT_ONLY)}
        return ("mxfp4", MXFP4) if size == 32 else ("nvfp4", nvfp4)
    if is_float and bits != 8:
        raise _NotUnderstoodError(f"it has floats of {bits!r:.20} bits")
    stored = _packed_integers("awq", bits, size or None, not weights.get("symmetric", True))
    if weights.get("strategy") in ("block", "tensor"):
        stored |= _blocks(weights.get("block_structure"))
    if weights.get("actorder") in ("group", True):
        stored["column_bits"] = 32
    if is_float:
        stored |= {"dtype": FP8, "group_bits": 8 if size == 32 else 16}  # MXFP8's scales are exponents
    if bits == 8 and inputs and inputs.get("num_bits", 8) == 8:
        return "w8a8" if is_float else "int8", stored | {"unpacking": "none"}
    return "fp8" if is_float else "int8" if bits == 8 else "gptq", stored


def _compressed_tensors(settings: Json) -> Scheme | None:
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _NotUnderstoodError(f"its weights are sparse ({sparsity!r:.40})")
    types, groups = [], []
    for group in (settings.get("config_groups") or {}).values():
        if group.get("weights"):
            name, stored = _compressed_format(group["weights"], group.get("input_activations"))
            types.append(name)
            groups.append(Group(stored, _texts(group["targets"])))
    groups.sort(key=lambda group: LINEARS in group.targets)  # a name comes before a class
    return Scheme(types[0], groups, takes_output=True) if groups else None  # else only the cache is quantised


def _modelopt(settings: Json) -> Scheme:
    algorithm = str(settings.get("quant_algo") or settings.get("quant_type"))
    known: dict[str, tuple[str, Json]] = {
        "FP8": ("w8a8", {"like": "w8a8", **_blocks(None)}),
        "FP8_PER_CHANNEL_PER_TOKEN": ("w8a8", {"like": "w8a8"}),
        "FP8_PB_WO": ("fp8", {"like": "w8a8", **_blocks([128, 128]), **WEIGHT_ONLY}),
        "NVFP4": ("nvfp4", {"like": "nvfp4"}),
        "W4A16_AWQ": ("awq", _packed_integers("awq", 4, settings.get("group_size", 128), zero_points=False)),
    }
    if algorithm not in known:
        raise _NotUnderstoodError(f"its algorithm is {algorithm!r:.40}, and offsim knows {', '.join(known)}")
    name, stored = known[algorithm]
    return Scheme(name, [Group(stored)])


def _torchao_format(given: Any, keywords: Json) -> tuple[str, Json]:
    """`given` is a saved config object, or one of the names that older releases took."""
    name, keywords = (
        (given["_type"], given.get("_data") or {}) if isinstance(given, dict) else (given, keywords)
    )
    plain = name.lower().replace("_", "")
    if plain.startswith(("int8weightonly", "int8wo")):
        return "int8", {
            "like": "int8",
            "group_columns": _group_size(keywords.get("group_size")),
            "group_bits": 40,
        }
    if plain.startswith(("int8dynamicactivationint8", "int8dq")):
        return "int8", {"like": "w8a8", "dtype": "int8"}
    if plain.startswith(("int4weightonly", "int4wo")):  # a scale and a zero point of 16 bits each
        return "gptq", _packed_integers("awq", 4, keywords.get("group_size", 128)) | {"group_bits": 32}
    if plain.startswith(("float8weightonly", "float8wo")):
        return "fp8", {"like": "w8a8", "unpacking": "scale"}
    if plain.startswith(("float8dynamicactivationfloat8", "float8dq")):
        return "w8a8", {"like": "w8a8"}
    if plain.startswith("nvfp4"):
        return "nvfp4", {"like": "nvfp4", **(WEIGHT_ONLY if "weightonly" in plain else {})}
    raise _NotUnderstoodError(f"offsim does not know torchao's {name!r:.60}")


def _torchao(settings: Json) -> Scheme:
    given = settings["quant_type"]
    given = given.get("default", given) if isinstance(given, dict) else given
    if settings.get("include_input_output_embeddings"):
        raise _NotUnderstoodError("it quantises the embeddings too")
    name, stored = _torchao_format(given, settings.get("quant_type_kwargs") or {})
    return Scheme(name, [Group(stored)])


METHODS: dict[str, Callable[[Json], Scheme | None]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda _: Scheme("w8a8", [Group({"like": "w8a8"})]),
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Scheme("mxfp4", [Group(MXFP4, [FUSED_EXPERTS])]),
    "mxfp8": lambda _: Scheme("w8a8", [Group({"like": "w8a8", "group_columns": 32, "group_bits": 8})]),
    "nvfp4": lambda _: Scheme("nvfp4", [Group({"like": "nvfp4"})]),
    "torchao": _torchao,
}


class Names:
    """Module names as the libraries list them: parts of a path, with `*`, or `re:` and an expression."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._expressions = [re.compile(each[3:]) for each in patterns if each.startswith("re:")]
        plain = [_without_wrappers(each) for each in patterns if not each.startswith("re:")]
        self._paths = set(plain)
        self._wildcards = [
            re.compile(
                r"(?:^|\.)" + re.sub(r"(?:\\\*)+", ".*", re.escape(each.removeprefix(".*"))) + r"(?:\.|$)"
            )
            for each in plain
            if "*" in each
        ]

    def __contains__(self, name: str) -> bool:
        path = _without_wrappers(name)
        parts = path.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        spellings = name, path, f"model.{path}", f"language_model.{path}", f"language_model.model.{path}"
        is_text = "vis" not in parts[0] and "projector" not in parts[0]
        return (
            not self._paths.isdisjoint(runs)
            or any(each.search(path) for each in self._wildcards)
            or any(
                each.match(text) for each in self._expressions for text in spellings[: 5 if is_text else 2]
            )
        )


def _without_wrappers(name: str) -> str:
    """transformers has moved these in its models since many checkpoints were saved."""
    return ".".join(part for part in name.split(".") if part not in ("model", "language_model")) or name
