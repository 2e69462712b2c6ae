"""Download a timm checkpoint, and convert its state dict to weights by layer name."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from keras_scaled.architecture.families import FAMILIES
from keras_scaled.architecture.families.family import TimmNames
from keras_scaled.architecture.primitives import BatchNorm, Conv, Dense, walk_ops
from keras_scaled.errors import InputError
from keras_scaled.models.weights.catalog import REVISIONS, Pretrained
from keras_scaled.models.weights.channels import compute_input_weights
from keras_scaled.models.weights.compatibility import LayerArrays, Weights, get_widths


def fetch_checkpoint(repository: str) -> Path:
    """Return the path of the checkpoint's file. A cached file is used without a request."""
    # huggingface_hub is slow to import, and most models never need it.
    from keras_scaled.models.weights.hub import download_checkpoint

    return download_checkpoint(repository, REVISIONS.get(repository))


def read_timm_checkpoint(checkpoint: Pretrained) -> Weights:
    """Download `checkpoint` unless it is cached, and return its converted weights."""
    path = fetch_checkpoint(checkpoint.name)
    try:
        return convert_state_dict(checkpoint, load_file(path))
    except SafetensorError as error:
        raise InputError(
            f"{path.resolve()} is damaged ({error}). Delete it, and it is downloaded again."
        ) from error


def convert_state_dict(checkpoint: Pretrained, tensors: dict[str, np.ndarray]) -> Weights:
    """Rename and transpose a timm state dict. Every tensor must be used exactly once."""
    spec = checkpoint.spec
    ops = list(walk_ops(spec.ops))
    # These count the batches seen, and are not weights.
    unused = {key: x for key, x in tensors.items() if not key.endswith(".num_batches_tracked")}
    arrays: LayerArrays = {op.name: [] for op in ops}

    def pop_tensors(module: str, *keys: str) -> list[np.ndarray]:
        try:
            return [unused.pop(f"{module}.{key}") for key in keys]
        except KeyError as error:
            raise InputError(f"{checkpoint.name} lacks the tensor {error}.") from None

    names = FAMILIES[spec.family].timm_names[spec.baseline.name]
    weighted_ops = {op.name: op for op in ops if isinstance(op, Conv | Dense | BatchNorm)}
    for op in weighted_ops.values():
        module = _get_timm_module(op.name, names, weighted_ops)
        if isinstance(op, BatchNorm):
            arrays[op.name] = pop_tensors(module, "weight", "bias", "running_mean", "running_var")
        elif isinstance(op, Dense):
            arrays[op.name] = [tensor.T for tensor in pop_tensors(module, "weight", "bias")]
        else:
            kernel, *bias = pop_tensors(module, "weight", *(() if op.bias is None else ("bias",)))
            axes = (2, 3, 0, 1) if op.depthwise else (2, 3, 1, 0)
            arrays[op.name] = [kernel.transpose(axes), *bias]
    if unused:
        raise InputError(f"{checkpoint.name} has unused tensors, such as {min(unused)}.")
    mean, std = 255 * np.array([checkpoint.mean, checkpoint.std])
    arrays[f"{spec.baseline.name}_normalization"] = compute_input_weights(mean, std, spec.baseline)
    source = Weights(checkpoint.name, arrays)
    if source.widths != get_widths(spec):
        raise InputError(f"{checkpoint.name} does not have the channel counts of its network.")
    return source


def _get_timm_module(layer: str, names: TimmNames, layers: Collection[str]) -> str:
    """Return timm's name of `layer`, which is one of the network's `layers` with weights."""
    match = re.fullmatch(r"(stage(\d+)_block(\d+)_)(.*)", layer)
    if match is None:
        return names.layers[layer]
    prefix, stage, block, suffix = match.groups()
    suffixes = {name.removeprefix(prefix) for name in layers if name.startswith(prefix)}
    submodules = next(mapping for mapping in names.block_layers if suffixes <= mapping.keys())
    stage_index = int(stage) - 1 + names.first_stage_index
    module = names.block_prefix.format(stage=stage_index, block=int(block) - 1)
    return f"{module}.{submodules[suffix]}"
