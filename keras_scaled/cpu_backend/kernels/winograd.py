"""Dense 3x3 and 5x5 convolutions with a quarter and a third of the multiplications.

This is Winograd's minimal filtering, as in Lavin and Gray, https://arxiv.org/abs/1509.09308. Each
*cell* of 6x6 inputs is transformed, and so is the kernel. The convolution is then one GEMM for
each of the 36 positions, and the inverse transform gives 4x4 or 2x2 outputs.

The stride is 1, and the output is as large as the input.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval, polyvander

from keras_scaled.cpu_backend.instructions import CELL_SIZE, LANES
from keras_scaled.cpu_backend.kernels import filters, tiles
from keras_scaled.cpu_backend.kernels.batch_norm import update_statistics
from keras_scaled.cpu_backend.kernels.gemm import Matrix, Reduction, pad_rows, run_gemm
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Pointer,
    Record,
    as_floats,
    cast_to_words,
    inline,
    kernel,
    load,
    make_transform,
    safe_range,
    store,
)
from keras_scaled.cpu_backend.kernels.tiles import Patch, Tile

Strides = tuple[int, int]

_POINTS = [0, 1, -1, 2, -2]  # and infinity
_POSITIONS = CELL_SIZE * CELL_SIZE
_LAGRANGE_BASIS = [polyfromroots([q for q in _POINTS if q != p]) for p in _POINTS]


def _make_vandermonde(term_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial of `term_count` coefficients at the points."""
    return np.vstack([polyvander(_POINTS, term_count - 1), np.eye(term_count)[-1]])


def _make_kernel_matrix(size: int) -> np.ndarray:
    """Return the kernel transform (G in the paper) for a `size` x `size` kernel."""
    return _make_vandermonde(size) / np.c_[[*map(polyval, _POINTS, _LAGRANGE_BASIS), 1]]


def _compile_transform(matrix_3x3: np.ndarray, matrix_5x5: np.ndarray) -> Any:
    """Return a kernel that applies the transform matrix for a kernel size of 3 or 5."""
    transform_3x3, transform_5x5 = make_transform(matrix_3x3), make_transform(matrix_5x5)

    @kernel
    def transform(
        size: int, source: Pointer, in_strides: Strides, target: Pointer, out_strides: Strides
    ) -> None:
        if size == 3:
            transform_3x3(source, in_strides, target, out_strides)
        else:
            transform_5x5(source, in_strides, target, out_strides)

    return transform


_INPUT_MATRIX = np.vstack([*(np.r_[x, 0] for x in _LAGRANGE_BASIS), polyfromroots(_POINTS)])
_transform_input = make_transform(_INPUT_MATRIX)
_transform_taps = _compile_transform(_make_kernel_matrix(3), _make_kernel_matrix(5))
_restore_taps = _compile_transform(_make_kernel_matrix(3).T, _make_kernel_matrix(5).T)
_transform_output = _compile_transform(_make_vandermonde(4), _make_vandermonde(2))
_restore_output = _compile_transform(_make_vandermonde(4).T, _make_vandermonde(2).T)


class _CellGrid(NamedTuple):
    """The partition of a tile into cells."""

    side: int  # of a cell's output square
    rows: int
    columns: int
    total: int


@inline
def _make_grid(op: Record, tile: Tile) -> _CellGrid:
    side = CELL_SIZE + 1 - op.axis_h.size
    rows, columns = (tile.rows + side - 1) // side, (op.y.width + side - 1) // side
    return _CellGrid(side, rows, columns, tile.images * rows * columns)


@inline
def _make_cell_patch(op: Record, start: Pointer, tile: Tile, planes: int) -> Patch:
    """Return the patch that holds all the cells of `tile`, with their halo."""
    cells, halo = _make_grid(op, tile), op.axis_h.pad
    halo_tile = Tile(tile.image, tile.images, tile.top - halo, cells.rows * cells.side + 2 * halo)
    width = cells.columns * cells.side + 2 * halo
    return Patch(start, halo_tile, halo, width, tiles.get_odd_stride(planes))


@kernel
def _transform_kernel(op: Record, first: int, last: int, scratch: Pointer, backward: bool) -> None:
    """Transform the kernel to `[plane][position][channel][lane]`, flipped if `backward`."""
    size, span = op.axis_h.size, op.y.channels if backward else op.x.channels
    taps, stride = scratch + op.scratch.products, tiles.get_odd_stride(span)
    origin, sign = ((size * size - 1) * span * LANES, -1) if backward else (0, 1)
    in_strides = sign * size * span * LANES, sign * span * LANES
    for plane in range(first, last):
        if backward:
            filters.pack_transposed_kernel(op, plane, plane + 1, taps)
        else:
            filters.pack_kernel(op, plane, plane + 1, taps)
        target = scratch + (op.scratch.weights + (plane - first) * _POSITIONS * stride)
        for offset in range(0, span * LANES, LANES):
            source = taps + (origin + offset)
            _transform_taps(size, source, in_strides, target + offset, (CELL_SIZE * stride, stride))


@kernel
def _transform_patch(op: Record, patch: Patch, tile: Tile, planes: int, scratch: Pointer) -> int:
    """Transform `patch` to `[position][cell][channel]`, and return the stride of a position."""
    cells, target = _make_grid(op, tile), scratch + op.scratch.cells
    stride = tiles.get_odd_stride(cells.total * patch.pitch // LANES)
    in_strides, out_strides = (patch.width * patch.pitch, patch.pitch), (CELL_SIZE * stride, stride)
    for image in range(tile.images):
        for i in range(cells.rows):
            for j in range(cells.columns):
                row, column = patch.tile.top + i * cells.side, j * cells.side - patch.left
                origin = tiles.locate_pixel(patch, image, row, column)
                for offset in range(0, planes * LANES, LANES):
                    source = patch.start + (origin + offset)
                    _transform_input(source, in_strides, target + offset, out_strides)
                target += patch.pitch
    return stride


@kernel
def _store_outputs(
    op: Record, tile: Tile, products: Pointer, out: Pointer, buffer: Pointer
) -> None:
    """Inverse-transform one plane of `tile`. A cell that crosses the edge goes via `buffer`."""
    cells, width, size = _make_grid(op, tile), op.y.width, op.axis_h.size
    side = cells.side
    in_strides = (CELL_SIZE * tiles.get_odd_stride(cells.total), tiles.get_odd_stride(cells.total))
    for image in range(tile.images):
        for top in safe_range(0, tile.rows, side):
            for left in safe_range(0, width, side):
                origin = out + ((image * tile.rows + top) * width + left) * LANES
                if top + side <= tile.rows and left + side <= width:
                    _restore_output(size, products, in_strides, origin, (width * LANES, LANES))
                else:
                    _restore_output(size, products, in_strides, buffer, (side * LANES, LANES))
                    for i in range(min(side, tile.rows - top)):
                        for j in range(min(side, width - left)):
                            value = load(buffer + (i * side + j) * LANES)
                            store(origin + (i * width + j) * LANES, value)
                products += LANES


@inline
def _fill_offsets(op: Record, scratch: Pointer, count: int, pitch: int) -> tuple[Pointer, Pointer]:
    """Return the GEMM's offset lists for `count` evenly spaced rows and a single run."""
    rows = cast_to_words(scratch + op.scratch.pixel_offsets)
    runs = cast_to_words(scratch + op.scratch.run_offsets)
    for row in range(count):
        rows[2 * row], rows[2 * row + 1] = row * pitch, row * LANES
    pad_rows(rows, count)
    runs[0] = runs[1] = 0
    return rows, runs


@kernel
def _apply_kernel(
    op: Record, scratch: Pointer, patch: Patch, tile: Tile, channels: int,
    target: Matrix, planes: int,
) -> None:  # fmt: skip
    """Convolve `patch` with the transformed kernel, and write `planes` planes to `target`."""
    stride = _transform_patch(op, patch, tile, tiles.count_planes(channels), scratch)
    count = _make_grid(op, tile).total
    rows, runs = _fill_offsets(op, scratch, count, patch.pitch)
    cells, products = scratch + op.scratch.cells, scratch + op.scratch.products
    k = Reduction(runs, 1, channels, 1, LANES)
    y_stride, w_stride = tiles.get_odd_stride(count), tiles.get_odd_stride(channels)
    for plane in safe_range(0, planes, op.filter.panel):
        panel = min(op.filter.panel, planes - plane)
        for position in range(_POSITIONS):
            start = scratch + (op.scratch.weights + (plane * _POSITIONS + position) * w_stride)
            weights = Matrix(start, _POSITIONS * w_stride)
            result = Matrix(products + position * y_stride, _POSITIONS * y_stride)
            run_gemm(cells + position * stride, rows, count, weights, k, result, panel, False)
        for i in range(panel):
            buffer = scratch + op.scratch.tap_offsets
            output = target.start + (plane + i) * target.stride
            _store_outputs(op, tile, products + i * _POSITIONS * y_stride, output, buffer)


@kernel
def convolve(op: Record, chunk: int, block: int, scratch: Pointer) -> None:
    """Compute one chunk of rows for one block of output planes."""
    x, y = op.x, op.y
    first, last = tiles.get_block_planes(op, y, block)
    _transform_kernel(op, first, last, scratch, False)
    start, stop = tiles.get_chunk_rows(op, chunk, y.height)
    row = start
    while row < stop:
        tile = tiles.get_tile(op, row, stop, y.height)
        patch = _make_cell_patch(op, scratch, tile, tiles.count_planes(x.channels))
        tiles.fill_padding(x, patch, 0.0)
        tiles.load_tile(x, 0, tiles.count_planes(x.channels), patch, 0)
        output = as_floats(y.values) + tiles.locate_row(y, first, tile.image, tile.top)
        target = Matrix(output, y.plane_stride)
        _apply_kernel(op, scratch, patch, tile, x.channels, target, last - first)
        for plane in range(first, last):
            update_statistics(y, plane, tile, chunk, row == start)
        row += tile.images * tile.rows


@kernel
def _add_kernel_gradient(
    op: Record, scratch: Pointer, tile: Tile, inputs: Patch, channels: int,
    gradient: Patch, accumulate: bool,
) -> None:  # fmt: skip
    """Accumulate a tile's part of the transformed kernel's gradient, for `channels` inputs."""
    stride = _transform_patch(op, inputs, tile, tiles.count_planes(channels), scratch)
    cells = _make_grid(op, tile)
    rows, runs = _fill_offsets(op, scratch, channels, 1)
    products, planes = scratch + op.scratch.products, tiles.count_planes(op.y.channels)
    k = Reduction(runs, 1, cells.total, inputs.pitch, LANES)
    y_stride, w_stride = tiles.get_odd_stride(cells.total), tiles.get_odd_stride(channels)
    in_strides = gradient.width * gradient.pitch, gradient.pitch
    for plane in safe_range(0, planes, op.filter.panel):
        panel = min(op.filter.panel, planes - plane)
        for i in range(panel):
            target = products + i * _POSITIONS * y_stride
            for image in range(tile.images):
                for top in safe_range(tile.top, tile.top + tile.rows, cells.side):
                    for left in safe_range(0, op.y.width, cells.side):
                        offset = tiles.locate_pixel(gradient, image, top, left)
                        origin = gradient.start + (offset + (plane + i) * LANES)
                        out_strides = (CELL_SIZE * y_stride, y_stride)
                        _transform_output(op.axis_h.size, origin, in_strides, target, out_strides)
                        target += LANES
        for position in range(_POSITIONS):
            sums = scratch + (op.scratch.sums + (plane * _POSITIONS + position) * w_stride)
            y_grad = Matrix(products + position * y_stride, _POSITIONS * y_stride)
            result = Matrix(sums, _POSITIONS * w_stride)
            source = scratch + (op.scratch.cells + position * stride)
            run_gemm(source, rows, channels, y_grad, k, result, panel, accumulate)


@kernel
def convolve_backward(op: Record, chunk: int, block: int, scratch: Pointer) -> None:
    """Compute the kernel and input gradients for one chunk and one block of input planes."""
    x, y, size = op.x, op.y, op.axis_h.size
    first, last = tiles.get_block_planes(op, x, block)
    channels = min(last * LANES, x.channels) - first * LANES
    if x.gradient:
        _transform_kernel(op, first, last, scratch, True)
    start, stop = tiles.get_chunk_rows(op, chunk, y.height)
    row = start
    while row < stop:
        tile = tiles.get_tile(op, row, stop, y.height)
        buffer = scratch + op.scratch.second_tile
        gradient = _make_cell_patch(op, buffer, tile, tiles.count_planes(y.channels))
        tiles.fill_padding(y, gradient, 0.0)
        tiles.load_gradient(y, 0, tiles.count_planes(y.channels), gradient)
        if op.filter.partials:
            inputs = _make_cell_patch(op, scratch, tile, last - first)
            tiles.fill_padding(x, inputs, 0.0)
            tiles.load_tile(x, first, last, inputs, 0)
            _add_kernel_gradient(op, scratch, tile, inputs, channels, gradient, row > start)
        if x.gradient:
            target = Matrix(scratch, tile.images * tile.rows * x.width * LANES)
            _apply_kernel(op, scratch, gradient, tile, y.channels, target, last - first)
            for plane in range(first, last):
                patch = tiles.make_patch(scratch + (plane - first) * target.stride, tile, x)
                tiles.store_gradient(x, plane, patch, chunk, row == start, 0, 0)
        row += tile.images * tile.rows
    w_stride, tap_stride = tiles.get_odd_stride(channels), x.channels * LANES
    for plane in range(tiles.count_planes(y.channels) if op.filter.partials else 0):
        sums = scratch + (op.scratch.sums + plane * _POSITIONS * w_stride)
        partials = filters.get_partial_gradient(op, chunk, plane) + first * LANES * LANES
        for offset in range(0, channels * LANES, LANES):
            in_strides = CELL_SIZE * w_stride, w_stride
            out_strides = size * tap_stride, tap_stride
            _restore_taps(size, sums + offset, in_strides, partials + offset, out_strides)
