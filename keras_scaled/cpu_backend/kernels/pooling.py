"""Per-plane kernels without weights: addition, global average pooling and max pooling."""

import math

import numpy as np

from keras_scaled.cpu_backend.instructions import LANES
from keras_scaled.cpu_backend.kernels import tiles
from keras_scaled.cpu_backend.kernels.batch_norm import update_statistics
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Pointer,
    Record,
    Vector,
    as_floats,
    inline,
    kernel,
    load,
    select_equal,
    select_less,
    splat,
    store,
    store_lanes,
)
from keras_scaled.cpu_backend.kernels.tiles import Patch, Tile

_LOWEST_FLOAT = float(np.finfo(np.float32).min)


@kernel
def add_maps(op: Record, chunk: int, plane: int, scratch: Pointer) -> None:
    """Write `op.x + op.x2` to `op.y`. Without `op.x2`, this materializes the view `op.x`."""
    y, x2_tile, has_x2 = op.y, scratch + op.scratch.second_tile, op.x2.values != 0
    start, stop = tiles.get_chunk_rows(op, chunk, y.height)
    row, lanes, stride = start, tiles.count_lanes(y, plane), y.pixel_stride
    while row < stop:
        tile = tiles.get_tile(op, row, stop, y.height)
        tiles.load_tile(op.x, plane, plane + 1, tiles.make_patch(scratch, tile, y), 0)
        if has_x2:
            tiles.load_tile(op.x2, plane, plane + 1, tiles.make_patch(x2_tile, tile, y), 0)
        target = as_floats(y.values) + tiles.locate_row(y, plane, tile.image, tile.top)
        for i in range(tile.images * tile.rows * y.width):
            total = load(scratch + i * LANES)
            total = total + load(x2_tile + i * LANES) if has_x2 else total
            store_lanes(target + i * stride, 0, lanes, total)
        update_statistics(y, plane, tile, chunk, row == start)
        row += tile.images * tile.rows


@kernel
def add_maps_backward(op: Record, chunk: int, plane: int, scratch: Pointer) -> None:
    """Backpropagate the output gradient to both operands."""
    start, stop = tiles.get_chunk_rows(op, chunk, op.y.height)
    row = start
    while row < stop:
        patch = tiles.make_patch(scratch, tiles.get_tile(op, row, stop, op.y.height), op.y)
        tiles.load_gradient(op.y, plane, plane + 1, patch)
        if op.x.gradient:
            tiles.store_gradient(op.x, plane, patch, chunk, row == start, 0, 0)
        if op.x2.gradient:
            tiles.store_gradient(op.x2, plane, patch, chunk, row == start, 0, 0)
        row += patch.tile.images * patch.tile.rows


@kernel
def average_pool(op: Record, chunk: int, plane: int, scratch: Pointer) -> None:
    """Write the spatial mean of each image in `chunk`."""
    x, scale = op.x, splat(1 / (op.x.height * op.x.width))
    row, stop = tiles.get_chunk_rows(op, chunk, x.height)
    while row < stop:
        tile = tiles.get_tile(op, row, stop, x.height)
        tiles.load_tile(x, plane, plane + 1, tiles.make_patch(scratch, tile, x), 0)
        count = tile.rows * x.width
        for image in range(tile.images):
            total = splat(0)
            target = as_floats(op.y.values) + tiles.locate_row(op.y, plane, tile.image + image, 0)
            for i in range(image * count, (image + 1) * count):
                total += load(scratch + i * LANES)
            store(target, total * scale + load(target) if tile.top else total * scale)
        row += tile.images * tile.rows


@kernel
def average_pool_backward(op: Record, chunk: int, plane: int, scratch: Pointer) -> None:
    """Broadcast each image's output gradient, divided by its area, to all its pixels."""
    x, scale = op.x, splat(1 / (op.x.height * op.x.width))
    start, stop = tiles.get_chunk_rows(op, chunk, x.height)
    for image in range(start // x.height, stop // x.height):
        pixel = tiles.make_patch(scratch, Tile(image, 1, 0, 1), op.y)
        tiles.load_gradient(op.y, plane, plane + 1, pixel)
        store(scratch, load(scratch) * scale)
        broadcast = Patch(scratch, Tile(image, 1, 0, x.height), 0, x.width, 0)
        tiles.store_gradient(x, plane, broadcast, chunk, image * x.height == start, 0, 0)


@inline
def _load_windows(op: Record, plane: int, tile: Tile, scratch: Pointer) -> Patch:
    """Load and pad the inputs of the output `tile`, and return their patch."""
    patch = tiles.make_input_patch(scratch, tile, op, LANES)
    tiles.fill_padding(op.x, patch, -math.inf if op.ignores_padding else 0.0)
    tiles.load_tile(op.x, plane, plane + 1, patch, 0)
    return patch


@inline
def _get_window_offset(op: Record, patch: Patch, image: int, row: int) -> int:
    return tiles.locate_pixel(patch, image, row * op.axis_h.stride - op.axis_h.pad, -patch.left)


@inline
def _reduce_max(corner: Pointer, height: int, width: int, row_stride: int, is_copy: int) -> Vector:
    """Return a window's maximum. As in TensorFlow, it skips NaN and is at least `_LOWEST_FLOAT`."""
    result = load(corner) if is_copy else splat(_LOWEST_FLOAT)
    for i in range(height):
        for j in range(width):
            value = load(corner + (i * row_stride + j) * LANES)
            result = select_less(result, value, value, result)
    return result


@inline
def _count_padded_cells(op: Record, row: int, column: int, patch_width: int) -> int:
    """Return the offset from a window's corner to its first cell that is not "same" padding."""
    above = max(op.axis_h.pad - row * op.axis_h.stride, 0)
    before = max(op.axis_w.pad - column * op.axis_w.stride, 0)
    return above * patch_width + before if op.ignores_padding else 0


@kernel
def max_pool(op: Record, chunk: int, plane: int, scratch: Pointer) -> None:
    """Write the maximum of each window in `chunk`."""
    y = op.y
    height = op.axis_h.size
    width = op.axis_w.size
    stride = op.axis_w.stride * LANES
    start, stop = tiles.get_chunk_rows(op, chunk, y.height)
    row = start
    is_copy = op.is_copy
    while row < stop:
        tile = tiles.get_tile(op, row, stop, y.height)
        patch = _load_windows(op, plane, tile, scratch)
        for image in range(tile.images):
            for y_row in range(tile.top, tile.top + tile.rows):
                source = scratch + _get_window_offset(op, patch, image, y_row)
                target = as_floats(y.values) + tiles.locate_row(y, plane, tile.image + image, y_row)
                for i in range(y.width):
                    result = _reduce_max(source + i * stride, height, width, patch.width, is_copy)
                    store(target + i * LANES, result)
        update_statistics(y, plane, tile, chunk, row == start)
        row += tile.images * tile.rows


@kernel
def max_pool_backward(op: Record, chunk: int, plane: int, scratch: Pointer) -> None:
    """Route each gradient to its window's first maximum. Windows overlap, so a tile is an image."""
    y = op.y
    height = op.axis_h.size
    width = op.axis_w.size
    stride = op.axis_w.stride * LANES
    x_grad, y_grad, zero = scratch + op.scratch.second_tile, scratch + op.scratch.weights, splat(0)
    start, stop = tiles.get_chunk_rows(op, chunk, y.height)
    for image in range(start // y.height, stop // y.height):
        tile = Tile(image, 1, 0, y.height)
        patch = _load_windows(op, plane, tile, scratch)
        tiles.load_gradient(y, plane, plane + 1, tiles.make_patch(y_grad, tile, y))
        rows = max(patch.tile.rows, op.axis_h.pad + op.x.height)
        result = Patch(x_grad, Tile(image, 1, patch.tile.top, rows), patch.left, patch.width, LANES)
        for i in range(rows * patch.width):
            store(x_grad + i * LANES, zero)
        for row in range(y.height):
            for column in range(y.width):
                corner = _get_window_offset(op, patch, 0, row) + column * stride
                window_max = _reduce_max(scratch + corner, height, width, patch.width, op.is_copy)
                remaining = load(y_grad + (row * y.width + column) * LANES)
                for i in range(height):
                    for j in range(width):
                        offset = corner + (i * patch.width + j) * LANES
                        routed = select_equal(load(scratch + offset), window_max, remaining, zero)
                        store(x_grad + offset, load(x_grad + offset) + routed)
                        remaining -= routed
                # If no value equals the maximum (all are NaN), the first one takes the gradient.
                offset = corner + _count_padded_cells(op, row, column, patch.width) * LANES
                store(x_grad + offset, load(x_grad + offset) + remaining)
        tiles.store_gradient(op.x, plane, result, chunk, image * y.height == start, 0, 0)
