"""keras-scaled describe. It imports TensorFlow only to measure latency."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from absl.flags import FlagValues

from keras_scaled.architecture.cost import compute_cost
from keras_scaled.architecture.families import FAMILIES, FAMILY_KEYS
from keras_scaled.architecture.scaling import Scaling
from keras_scaled.architecture.spec import Spec
from keras_scaled.cli.command import Command, check_argument_count
from keras_scaled.cli.output import print_json, print_table
from keras_scaled.errors import InputError
from keras_scaled.validation import parse_image_size, parse_quantity


def _collect_family_flags() -> dict[str, tuple[str, str]]:
    """Return the type and help text of each family option. Families may share an option."""
    flags: dict[str, tuple[str, str]] = {}
    for family in FAMILIES.values():
        for key, text in family.option_help.items():
            kind = {int: "integer", bool: "bool"}.get(type(family.option_defaults[key]), "string")
            earlier_text = f"{flags[key][1]} " if key in flags else ""
            flags[key] = kind, f"{earlier_text}{family.builder_name}: {text}"
    return flags


_FLAGS = {
    "phi": ("float", "Position in the scaling table: 0 to 7 are B0 to B7."),
    "scaling": ("list", "Multipliers instead of phi: DEPTH,WIDTH,RESOLUTION."),
    "classes": ("integer", "Number of classes."),
    "image_size": ("string", "A side or HEIGHTxWIDTH, instead of the scaled resolution."),
    **_collect_family_flags(),
    "small_images": ("bool", "Drop the early strides, for inputs of 28 to 64 px."),
    "macs": ("string", "Find the largest network within this, such as 600M or 1.5G."),
    "params": ("string", "Or within this many weights, such as 5M."),
    "latency_ms": ("float", "Or within this time for an image, on this machine."),
    "format": ("string", "The export to time: savedmodel (default), litert or onnx."),
    "triple": ("list", "Fit the budget along ALPHA,BETA,GAMMA, not the table."),
}


def _run_describe(values: FlagValues, arguments: list[str]) -> None:
    """Print an architecture's stages and cost, after scaling it to any budget in the flags."""
    check_argument_count(arguments, f"one of {', '.join(FAMILIES)}", 1, 1)
    size = values.image_size
    options = values.flag_values_dict() | {"stages": _parse_stages(values.stages)}
    spec = Spec(
        arguments[0].lower(),
        scaling=values.scaling and Scaling(*_parse_triple("scaling", values.scaling)),
        input_shape=None if size is None else (*parse_image_size(size), 3),
        small_images=bool(values.small_images),
        **{key: options[key] for key in ("phi", "classes", *FAMILY_KEYS) if key in options},
    )
    limits = (
        parse_quantity("--macs", values.macs),
        parse_quantity("--params", values.params),
        values.latency_ms,
    )
    if values.format and values.latency_ms is None:
        raise InputError("--format is for --latency_ms: give that too.")
    if limits != (None,) * 3 or values.triple:
        from keras_scaled.experiments.budget import fit_spec

        triple = values.triple and _parse_triple("triple", values.triple)
        fitted = fit_spec(spec, limits, values.format or "savedmodel", triple)
        spec = replace(spec, phi=None, scaling=fitted)
    cost, scaling, resolution = spec.cost, spec.multipliers, spec.image_size
    if values.json:
        print_json(asdict(cost) | {"resolution": resolution, "scaling": asdict(scaling)})
        return
    print(
        f"{spec.baseline.name} at {spec.size_label}: depth x{scaling.depth:g}, "
        f"width x{scaling.width:g}, resolution x{scaling.resolution:g}\n"
    )
    total = ("total", "", "", f"{cost.params:,}", f"{cost.macs:,}")
    print_table(("part", "blocks", "output", "params", "MACs"), [*_iterate_stage_rows(spec), total])


def _parse_triple(flag: str, items: list[str]) -> tuple[float, float, float]:
    try:
        depth, width, resolution = map(float, items)
    except ValueError:
        raise InputError(f"--{flag} takes three numbers, such as --{flag}=1.4,1.2,1.3.") from None
    return depth, width, resolution


def _parse_stages(text: str | None) -> Any:
    """Parse --stages: rows separated by "/", of integers separated by ","."""
    try:
        return None if text is None else [[*map(int, row.split(","))] for row in text.split("/")]
    except ValueError:
        raise InputError("Write --stages like 1,24,1,8/1,56,1,8/4,152,1,8/7,368,1,8.") from None


def _iterate_stage_rows(spec: Spec) -> Iterator[tuple[object, ...]]:
    """Yield (name, blocks, output shape, params, MACs) for the stem, each stage and the head."""
    grouped = groupby(spec.body_ops, lambda op: op.name.split("_")[0])
    shape = (*spec.sides, 3)
    head_ops = spec.ops[len(spec.body_ops) :]
    for name, ops in [*((name, tuple(ops)) for name, ops in grouped), ("head", head_ops)]:
        cost, shape = compute_cost(ops, shape)
        units = {op.name.split("_")[1] for op in ops if name.startswith("stage")}
        blocks = sum(unit.startswith(("block", "layer")) for unit in units)
        yield name, blocks or "", "x".join(map(str, shape)), f"{cost.params:,}", f"{cost.macs:,}"


_USAGE = f"{'|'.join(FAMILIES)} [flags]"
DESCRIBE = Command("Show a network's stages and cost.", _USAGE, _run_describe, _FLAGS)
