"""Batch normalization statistics and gradients. A bias is the case with only a shift."""

import numpy as np

from keras_scaled.cpu_backend.instructions import AFFINE_SIZE, INV_STD, LANES, MEAN, SCALE, SHIFT
from keras_scaled.cpu_backend.kernels import tiles
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Pointer,
    Record,
    Vector,
    as_floats,
    inline,
    kernel,
    load,
    load_lanes,
    select_less,
    splat,
    sqrt,
    store,
    store_lanes,
)

_SQUARES, _COUNT = LANES, 2 * LANES  # offsets in a chunk's statistics; the mean is at 0


@inline
def _sum_deviations(values: Pointer, count: int, center: Vector) -> tuple[Vector, Vector]:
    """Return the sum and the sum of squares of `values - center`."""
    total, squares = splat(0), splat(0)
    for i in range(count):
        deviation = load(values + i * LANES) - center
        total += deviation
        squares += deviation * deviation
    return total, squares


@kernel
def update_statistics(y: Record, plane: int, tile: tiles.Tile, chunk: int, is_first: bool) -> None:
    """Add a tile that was just written to its chunk's running mean and variance.

    Deviations are taken from the running mean, to avoid catastrophic cancellation.
    """
    if not y.partials:
        return
    values = as_floats(y.values) + tiles.locate_row(y, plane, tile.image, tile.top)
    count, pointer = tile.images * tile.rows * y.width, tiles.get_partials(y, chunk, plane)
    if is_first:
        center = _sum_deviations(values, count, splat(0))[0] / splat(count)
        squares, seen_count = splat(0), splat(count)
    else:
        center = load(pointer)
        squares = load(pointer + _SQUARES)
        seen_count = load(pointer + _COUNT) + splat(count)
    total, tile_squares = _sum_deviations(values, count, center)
    store(pointer, center + total / seen_count)
    store(pointer + _SQUARES, squares + tile_squares - total * total / seen_count)
    store(pointer + _COUNT, seen_count)


@inline
def _merge_statistics(y: Record, plane: int, chunks: int) -> tuple[Vector, Vector]:
    """Return the batch mean and variance, merged from the statistics of each chunk."""
    mean, squares, seen_count = splat(0), splat(0), splat(0)
    for chunk in range(chunks):
        pointer = tiles.get_partials(y, chunk, plane)
        delta, count = load(pointer) - mean, load(pointer + _COUNT)
        fraction = count / (seen_count + count)
        mean += delta * fraction
        squares += load(pointer + _SQUARES) + delta * (delta * (seen_count * fraction))
        seen_count += count
    return mean, select_less(squares, splat(0), splat(0), squares) / seen_count


@inline
def _load_channels(source: int, plane: int, channels: int, fill: float) -> Vector:
    offset = plane * LANES
    return load_lanes(as_floats(source) + offset, 0, channels - offset) if source else splat(fill)


@inline
def _store_channels(target: int, plane: int, channels: int, vector: Vector) -> None:
    if target:
        store_lanes(as_floats(target) + plane * LANES, 0, channels - plane * LANES, vector)


@kernel
def compute_affine(op: Record, block: int) -> None:
    """Compute the mean, scale and shift that the consumers of `op.y` apply."""
    y, norm, channels = op.y, op.norm, op.y.channels
    epsilon = splat(np.int32(norm.epsilon).view(np.float32))
    first, last = tiles.split_range(tiles.count_planes(channels), block, op.blocks)
    for plane in range(first, last):
        if norm.is_training:
            mean, variance = _merge_statistics(y, plane, op.partial_count)
            _store_channels(norm.mean, plane, channels, mean)
            _store_channels(norm.variance, plane, channels, variance)
        else:
            mean = _load_channels(norm.mean, plane, channels, 0)
            variance = _load_channels(norm.variance, plane, channels, 1)
        inv_std = splat(1) / sqrt(variance + epsilon)
        pointer = as_floats(y.affine) + plane * AFFINE_SIZE
        store(pointer + MEAN, mean)
        store(pointer + SCALE, inv_std * _load_channels(norm.gamma, plane, channels, 1))
        store(pointer + SHIFT, _load_channels(norm.beta, plane, channels, 0))
        store(pointer + INV_STD, inv_std)


@kernel
def reduce_gradients(op: Record, block: int) -> None:
    """Reduce the partial sums to the gradients of gamma and beta, and the correction terms."""
    y, channels, count = op.y, op.y.channels, splat(op.batch_size * op.y.height * op.y.width)
    first, last = tiles.split_range(tiles.count_planes(channels), block, op.blocks)
    for plane in range(first, last):
        total, moment = splat(0), splat(0)
        for chunk in range(op.partial_count):
            total += load(tiles.get_partials(y, chunk, plane))
            moment += load(tiles.get_partials(y, chunk, plane) + LANES)
        inv_std = load(as_floats(y.affine) + (plane * AFFINE_SIZE + INV_STD))
        _store_channels(op.norm.beta_gradient, plane, channels, total)
        _store_channels(op.norm.gamma_gradient, plane, channels, moment * inv_std)
        if y.corrections:
            pointer = as_floats(y.corrections) + plane * 2 * LANES
            store(pointer, total / count)
            store(pointer + LANES, moment * inv_std * inv_std / count)
