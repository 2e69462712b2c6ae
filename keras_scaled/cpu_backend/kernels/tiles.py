"""Move one tile of a batch between main memory and a thread's cache-resident scratch buffer.

All elementwise operations are fused into these copies: batch normalization, the activation, the
gate and their gradients. None of them needs a separate pass over memory.
"""

from typing import NamedTuple

from keras_scaled.cpu_backend import instructions
from keras_scaled.cpu_backend.instructions import LANES, MEAN, SCALE, SHIFT, STRIP_SIZE
from keras_scaled.cpu_backend.kernels import activations
from keras_scaled.cpu_backend.kernels.activations import activate
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Pointer,
    Record,
    Vector,
    as_floats,
    inline,
    kernel,
    load,
    load_lanes,
    prefetch,
    splat,
    store,
    store_lanes,
)

_PREFETCH_DISTANCE = 32 * LANES  # in floats


class Tile(NamedTuple):
    """A range of rows of one image, or several whole images."""

    image: int
    images: int
    top: int
    rows: int


class Patch(NamedTuple):
    """A tile in the scratch buffer, in pixel-major order. It may extend past the image's edges."""

    start: Pointer
    tile: Tile
    left: int  # columns of padding
    width: int
    pitch: int  # floats from one pixel to the next


@inline
def count_planes(channels: int) -> int:
    return (channels + LANES - 1) // LANES


@inline
def split_range(total: int, index: int, part_count: int) -> tuple[int, int]:
    """Return the bounds of part `index` when `range(total)` is split evenly into `part_count`."""
    return total * index // part_count, total * (index + 1) // part_count


@inline
def get_odd_stride(vector_count: int) -> int:
    """Return a stride in floats of an odd number of cache lines, to avoid conflict misses."""
    return (vector_count | 1) * LANES


@inline
def get_block_planes(op: Record, x: Record, block: int) -> tuple[int, int]:
    """Return the range of planes of `x` in `block`, aligned to whole panels."""
    panel, planes = op.filter.panel, count_planes(x.channels)
    first, last = split_range((planes + panel - 1) // panel, block, op.blocks)
    return first * panel, min(last * panel, planes)


@inline
def get_chunk_rows(op: Record, chunk: int, height: int) -> tuple[int, int]:
    """Return the range of rows in `chunk`. Rows are numbered across the whole batch."""
    start, stop = split_range(op.batch_size * height // op.grain, chunk, op.chunks)
    return start * op.grain, stop * op.grain


@inline
def get_tile(op: Record, row: int, stop: int, height: int) -> Tile:
    """Return the tile that starts at `row` and ends no later than `stop`."""
    image, top, rows = row // height, row % height, min(op.tile_rows, stop - row)
    if top == 0 and rows >= height:
        return Tile(image, rows // height, 0, height)
    return Tile(image, 1, top, min(rows, height - top))


@inline
def make_patch(start: Pointer, tile: Tile, x: Record) -> Patch:
    """Return an unpadded, single-plane patch for `tile` of `x`."""
    return Patch(start, tile, 0, x.width, LANES)


@inline
def make_input_patch(start: Pointer, tile: Tile, op: Record, pitch: int) -> Patch:
    """Return the patch that holds the receptive field of the output `tile`."""
    axis_h, axis_w = op.axis_h, op.axis_w
    top = tile.top * axis_h.stride - axis_h.pad
    rows = (tile.rows - 1) * axis_h.stride + axis_h.size
    width = max((op.y.width - 1) * axis_w.stride + axis_w.size, axis_w.pad + op.x.width)
    return Patch(start, Tile(tile.image, tile.images, top, rows), axis_w.pad, width, pitch)


@inline
def locate_pixel(patch: Patch, image: int, row: int, column: int) -> int:
    """Return a pixel's offset in `patch`, in floats. `image` is relative to the tile."""
    line = image * patch.tile.rows + row - patch.tile.top
    return (line * patch.width + patch.left + column) * patch.pitch


@inline
def locate_row(x: Record, plane: int, image: int, row: int) -> int:
    """Return the offset of a row in the feature map `x`, in floats."""
    return plane * x.plane_stride + (image * x.height + row) * x.width * x.pixel_stride


@inline
def get_partials(x: Record, chunk: int, plane: int) -> Pointer:
    """Return a pointer to the partial sums of `chunk` for `plane`."""
    return (
        as_floats(x.partials)
        + (chunk * count_planes(x.channels) + plane) * instructions.PARTIAL_SIZE
    )


@inline
def _load_affine(x: Record, plane: int) -> tuple[Vector, Vector, Vector]:
    """Return the mean, scale and shift of `plane`, or the identity if `x` has none."""
    if not x.affine:
        return splat(0), splat(1), splat(0)
    pointer = as_floats(x.affine) + plane * instructions.AFFINE_SIZE
    return load(pointer + MEAN), load(pointer + SCALE), load(pointer + SHIFT)


@inline
def _load_gate(x: Record, plane: int, image: int) -> Vector:
    if not x.gate:
        return splat(1)
    pointer = as_floats(x.gate) + (plane * x.gate_plane_stride + image * x.gate_image_stride)
    return load_lanes(pointer, 0, x.channels - plane * LANES)


@inline
def _get_runs(x: Record, patch: Patch) -> tuple[int, int, int]:
    """Return the first row, count and length of the contiguous pixel runs inside the image."""
    top = max(patch.tile.top, 0)
    rows = max(min(patch.tile.top + patch.tile.rows, x.height) - top, 0)
    return (top, 1, rows * x.width) if patch.width == x.width else (top, rows, x.width)


@kernel
def fill_padding(x: Record, patch: Patch, value: float) -> None:
    """Fill the part of `patch` that is outside the image with `value`."""
    tile, fill, width = patch.tile, splat(value), x.width
    if patch.width == width and tile.top >= 0 and tile.top + tile.rows <= x.height:
        return
    for image in range(tile.images):
        for row in range(tile.top, tile.top + tile.rows):
            line = patch.start + locate_pixel(patch, image, row, -patch.left)
            left, right = (patch.left, patch.left + width) if 0 <= row < x.height else (0, 0)
            for offset in range(0, left * patch.pitch, LANES):
                store(line + offset, fill)
            for offset in range(right * patch.pitch, patch.width * patch.pitch, LANES):
                store(line + offset, fill)


@inline
def _fill_strip(
    activation: int, values: Pointer, stride: int, lanes: int, count: int,
    affine: tuple[Vector, ...], strip: Pointer,
) -> None:  # fmt: skip
    """Write the sigmoids of `count` normalized pixels to `strip`, if `activation` needs them."""
    if activations.needs_sigmoid(activation):
        mean, scale, shift = affine
        for i in range(count):
            value = load_lanes(values + i * stride, 0, lanes)
            store(strip + i * LANES, (value - mean) * scale + shift)
        activations.apply_sigmoid(strip, count, values + count * stride)


@kernel
def load_tile(x: Record, first: int, last: int, patch: Patch, cache: int) -> None:
    """Copy planes `[first, last)` to `patch`, applying normalization, activation and gate.

    If the address `cache` is not 0, the sigmoids are saved there for `store_gradient`, in the
    feature map's order.
    """
    activation, stride, pitch = x.activation, x.pixel_stride, patch.pitch
    strip = activations.allocate_strip()
    strip = as_floats(cache) if cache else strip
    top, run_count, length = _get_runs(x, patch)
    for plane in range(first, last):
        mean, scale, shift = affine = _load_affine(x, plane)
        lanes = count_lanes(x, plane)
        for image in range(patch.tile.images):
            gate = _load_gate(x, plane, patch.tile.image + image)
            for row in range(top, top + run_count):
                values = as_floats(x.values) + locate_row(x, plane, patch.tile.image + image, row)
                pixel = locate_pixel(patch, image, row, 0)
                target = patch.start + (pixel + (plane - first) * LANES)
                for start in range(0, length, STRIP_SIZE):
                    count = min(STRIP_SIZE, length - start)
                    _fill_strip(activation, values, stride, lanes, count, affine, strip)
                    for i in range(count):
                        prefetch(values + _PREFETCH_DISTANCE)
                        normalized = (load_lanes(values, 0, lanes) - mean) * scale + shift
                        store(target, activate(activation, normalized, strip + i * LANES)[0] * gate)
                        values, target = values + stride, target + pitch
                    strip += count * LANES if cache else 0


@kernel
def load_gradient(y: Record, first: int, last: int, patch: Patch) -> None:
    """Copy to `patch` the gradient with respect to `y` before its batch normalization."""
    stride, pitch, corrected = y.pixel_stride, patch.pitch, y.corrections != 0
    top, run_count, length = _get_runs(y, patch)
    for plane in range(first, last):
        mean, scale, _ = _load_affine(y, plane)
        intercept, slope = splat(0), splat(0)
        if corrected:
            pointer = as_floats(y.corrections) + plane * 2 * LANES
            intercept, slope = load(pointer), load(pointer + LANES)
        lanes = count_lanes(y, plane)
        for image in range(patch.tile.images):
            for row in range(top, top + run_count):
                offset = locate_row(y, plane, patch.tile.image + image, row)
                source, values = as_floats(y.gradient) + offset, as_floats(y.values) + offset
                pixel = locate_pixel(patch, image, row, 0)
                target = patch.start + (pixel + (plane - first) * LANES)
                for i in range(length):
                    prefetch(source + (i * stride + _PREFETCH_DISTANCE))
                    gradient = load_lanes(source + i * stride, 0, lanes)
                    if corrected:
                        prefetch(values + (i * stride + _PREFETCH_DISTANCE))
                        gradient = gradient - intercept - (load(values + i * stride) - mean) * slope
                    store(target + i * pitch, gradient * scale)


@kernel
def store_gradient(
    x: Record, plane: int, patch: Patch, chunk: int, is_first: bool, cache: int, cache_stride: int
) -> None:
    """Backpropagate `patch` through the gate and the activation, into `x.gradient`.

    The last consumer of `x` also accumulates the sums for the batch normalization's gradient.
    `is_first` marks a chunk's first tile. `cache` is 0 or the sigmoids that `load_tile` saved, with
    `cache_stride` floats per image.
    """
    activation, stride, pitch = x.activation, x.pixel_stride, patch.pitch
    accumulate = x.accumulate != 0
    top, run_count, length = _get_runs(x, patch)
    mean, scale, shift = affine = _load_affine(x, plane)
    lanes, total, moment = count_lanes(x, plane), splat(0), splat(0)
    needs_values, strip = activation or x.partials or x.gate_gradient, activations.allocate_strip()
    for image in range(patch.tile.images):
        batch_index = patch.tile.image + image
        gate, gate_sum = _load_gate(x, plane, batch_index), splat(0)
        strip = as_floats(cache) + image * cache_stride if cache else strip
        for row in range(top, top + run_count):
            offset = locate_row(x, plane, batch_index, row)
            source = patch.start + locate_pixel(patch, image, row, 0)
            values, target = as_floats(x.values) + offset, as_floats(x.gradient) + offset
            for start in range(0, length, STRIP_SIZE):
                count = min(STRIP_SIZE, length - start)
                if not cache:
                    _fill_strip(activation, values, stride, lanes, count, affine, strip)
                for i in range(count):
                    prefetch(target + _PREFETCH_DISTANCE)
                    centered = load_lanes(values, 0, lanes) - mean if needs_values else mean
                    normalized = centered * scale + shift
                    y, derivative = activate(activation, normalized, strip + i * LANES)
                    gradient = load(source)
                    gate_sum += gradient * y
                    gradient = gradient * gate * derivative
                    if accumulate:
                        gradient += load_lanes(target, 0, lanes)
                    store_lanes(target, 0, lanes, gradient)
                    total += gradient
                    moment += gradient * centered
                    source, values, target = source + pitch, values + stride, target + stride
                strip += count * LANES if cache else 0
        if x.gate_gradient:
            gate_offset = plane * x.gate_plane_stride + batch_index * x.gate_image_stride
            pointer = as_floats(x.gate_gradient) + gate_offset
            store(pointer, gate_sum if patch.tile.top <= 0 else gate_sum + load(pointer))
    if x.partials:
        sums = get_partials(x, chunk, plane)
        store(sums, total if is_first else total + load(sums))
        store(sums + LANES, moment if is_first else moment + load(sums + LANES))


@inline
def count_lanes(x: Record, plane: int) -> int:
    """Return the number of lanes stored for `plane`. NHWC tensors have no channel padding."""
    return x.channels - plane * LANES if x.is_nhwc else LANES
