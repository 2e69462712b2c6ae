"""Identify the checkpoint in a timm `.safetensors` file.

The tensors determine the architecture, but not the padding convention or the normalization
statistics, and wrong values for those change many predictions.
"""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from keras_scaled.architecture.families import FAMILIES
from keras_scaled.errors import InputError
from keras_scaled.models.weights.catalog import Pretrained, pretrained_weights
from keras_scaled.models.weights.compatibility import Weights
from keras_scaled.models.weights.timm import convert_state_dict
from keras_scaled.storage import hash_content

_DIGESTS = {digest: name for family in FAMILIES.values() for digest, name in family.digests.items()}


def is_timm_file(weights: str | os.PathLike[str]) -> bool:
    return Path(weights).suffix.lower() == ".safetensors"


def read_timm_file(path: Path) -> tuple[Pretrained, Weights]:
    """Return the file's checkpoint and weights. It is identified by digest, config or path."""
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(f"{path} cannot be read as a .safetensors file: {error}") from error
    catalog = pretrained_weights()
    name = _DIGESTS.get(hash_content(path)[:16])
    in_path = [c for c in catalog.values() if c.name.removeprefix("timm/") in str(path.absolute())]
    hinted = [catalog[name]] if name else _match_config(path.with_name("config.json")) or in_path
    matches = _match_tensors(hinted, tensors) or _match_tensors(list(catalog.values()), tensors)
    if not matches:
        builders = ", ".join(x.builder_name for x in FAMILIES.values() if x.checkpoints)
        raise InputError(f"{path} is not one of timm's supported architectures ({builders}).")
    if len({(c.convention, c.mean, c.std) for c in matches}) > 1:
        raise InputError(
            f"{path} does not say which padding and pixel statistics it was trained with. Put its "
            "config.json beside it, or name it after its checkpoint, as in "
            f"{matches[0].name.removeprefix('timm/')}.safetensors."
        )
    checkpoint = replace(matches[0], name=str(path))
    return checkpoint, convert_state_dict(checkpoint, tensors)


def _match_config(path: Path) -> list[Pretrained]:
    """Return the checkpoints of the architecture in timm's config.json, with its statistics."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = json.loads(path.read_bytes())
        statistics = {key: tuple(config["pretrained_cfg"][key]) for key in ("mean", "std")}
        prefix = f"timm/{config['architecture']}."
        entries = (c for c in pretrained_weights().values() if c.name.startswith(prefix))
        return [replace(c, mean=statistics["mean"], std=statistics["std"]) for c in entries]
    return []


def _match_tensors(entries: list[Pretrained], tensors: dict[str, np.ndarray]) -> list[Pretrained]:
    """Return those of `entries` whose architecture has exactly these `tensors`."""
    specs = []
    for spec, checkpoint in {c.spec: c for c in entries}.items():
        with suppress(InputError):
            convert_state_dict(checkpoint, tensors)
            specs.append(spec)
    return [c for c in entries if c.spec in specs]
