"""Tiled dense, grouped and depthwise convolutions, and their gradients."""

from keras_scaled.cpu_backend.instructions import LANES
from keras_scaled.cpu_backend.kernels import filters, tiles
from keras_scaled.cpu_backend.kernels.batch_norm import update_statistics
from keras_scaled.cpu_backend.kernels.gemm import Matrix, Reduction, pad_rows, run_gemm
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Pointer,
    Record,
    as_floats,
    cast_to_words,
    get_address,
    kernel,
    safe_divmod,
    safe_range,
)
from keras_scaled.cpu_backend.kernels.tiles import Patch, Tile


@kernel
def _list_pixels(
    rows: Pointer, source: Patch, source_strides: tuple[int, int], origin: tuple[int, int],
    target: Patch, target_strides: tuple[int, int], start: tuple[int, int],
) -> int:  # fmt: skip
    """Fill `rows` with the GEMM's pairs of source and target offsets, and return their count.

    The target's pixels begin at `start`, and the source's at `origin`.
    """
    count, tile = 0, target.tile
    for image in range(tile.images):
        source_row = origin[0]
        for row in safe_range(start[0], tile.top + tile.rows, target_strides[0]):
            source_offset = tiles.locate_pixel(source, image, source_row, origin[1])
            target_offset = tiles.locate_pixel(target, image, row, start[1])
            for _ in safe_range(start[1], target.width, target_strides[1]):
                rows[2 * count], rows[2 * count + 1] = source_offset, target_offset
                source_offset += source_strides[1] * source.pitch
                target_offset += target_strides[1] * LANES
                count += 1
            source_row += source_strides[0]
    pad_rows(rows, count)
    return count


@kernel
def _apply_kernel(
    op: Record, scratch: Pointer, source: Patch, low: int, rows: Pointer, count: int,
    target: Matrix, first: int, last: int, phase: tuple[int, int], backward: bool,
) -> None:  # fmt: skip
    """Apply the packed kernel at the pixels in `rows`. `source` starts at plane `low`.

    If `backward`, the window is flipped, and only the taps of one stride `phase` apply.
    """
    conv = op.filter
    runs = cast_to_words(scratch + op.scratch.run_offsets)
    size = op.axis_w.size
    step_h, step_w, sign = (op.axis_h.stride, op.axis_w.stride, -1) if backward else (1, 1, 1)
    span = conv.backward_span if backward and not conv.depthwise else conv.span
    height = (op.axis_h.size - phase[0] + step_h - 1) // step_h
    width = (size - phase[1] + step_w - 1) // step_w
    runs_per_row, run_count = (1 if conv.depthwise else width), 0
    for i in range(height):
        for j in range(runs_per_row):
            runs[2 * run_count] = sign * (i * source.width + j) * source.pitch
            tap = (phase[0] + i * step_h) * size + phase[1] + j * step_w
            runs[2 * run_count + 1] = tap * span * LANES
            run_count += 1
    stride = filters.count_taps(op) * span * LANES
    for plane in safe_range(first, last, conv.panel):
        end = min(plane + conv.panel, last)
        if backward:
            start, stop = filters.get_output_range(op, plane, end)
        else:
            start, stop = filters.get_input_range(op, plane, end)
        k, planes = Reduction(runs, run_count, stop - start, 1, LANES), end - plane
        if conv.depthwise:
            k = Reduction(runs, run_count, width, sign * source.pitch, step_w * LANES)
            planes = 0
        weights = Matrix(scratch + (op.scratch.weights + (plane - first) * stride), stride)
        result = Matrix(target.start + (plane - first) * target.stride, target.stride)
        values = source.start + (start - low * LANES)
        run_gemm(values, rows, count, weights, k, result, planes, False)


@kernel
def convolve(op: Record, chunk: int, block: int, scratch: Pointer) -> None:
    """Compute one chunk of rows for one block of output planes."""
    x, y, rows = op.x, op.y, cast_to_words(scratch + op.scratch.pixel_offsets)
    first, last = tiles.get_block_planes(op, y, block)
    low, high = filters.get_input_range(op, first, last)
    low, high = low // LANES, tiles.count_planes(high)
    filters.pack_kernel(op, first, last, scratch + op.scratch.weights)
    start, stop = tiles.get_chunk_rows(op, chunk, y.height)
    row, list_key, count = start, (0, 0), 0
    while row < stop:
        tile = tiles.get_tile(op, row, stop, y.height)
        patch = tiles.make_input_patch(scratch, tile, op, tiles.get_odd_stride(high - low))
        tiles.fill_padding(x, patch, 0.0)
        tiles.load_tile(x, low, high, patch, 0)
        output = as_floats(y.values) + tiles.locate_row(y, first, tile.image, tile.top)
        result = tiles.make_patch(output, tile, y)
        if list_key != (tile.images, tile.rows):
            list_key, strides = (tile.images, tile.rows), (op.axis_h.stride, op.axis_w.stride)
            origin = patch.tile.top, -patch.left
            count = _list_pixels(rows, patch, strides, origin, result, (1, 1), (tile.top, 0))
        target = Matrix(result.start, y.plane_stride)
        _apply_kernel(op, scratch, patch, low, rows, count, target, first, last, (0, 0), False)
        for plane in range(first, last):
            update_statistics(y, plane, tile, chunk, row == start)
        row += tile.images * tile.rows


@kernel
def _add_kernel_gradient(
    op: Record, scratch: Pointer, tile: Tile, inputs: Patch, x_planes: tuple[int, int],
    gradient: Patch, y_planes: tuple[int, int], chunk: int, accumulate: bool,
) -> None:  # fmt: skip
    """Accumulate a tile's part of the kernel gradient between `x_planes` and `y_planes`."""
    conv = op.filter
    rows = cast_to_words(scratch + op.scratch.tap_offsets)
    runs = cast_to_words(scratch + op.scratch.run_offsets)
    run_count, length = 0, op.y.width
    for image in range(tile.images):
        for row in range(tile.top, tile.top + tile.rows):
            top = row * op.axis_h.stride - op.axis_h.pad
            runs[2 * run_count] = tiles.locate_pixel(inputs, image, top, -inputs.left)
            runs[2 * run_count + 1] = tiles.locate_pixel(gradient, image, row, 0)
            run_count += 1
    is_dense = inputs.width == gradient.width == length and inputs.tile == gradient.tile == tile
    if is_dense and op.axis_w.stride == 1:
        run_count, length = 1, run_count * length
    k = Reduction(runs, run_count, length, op.axis_w.stride * inputs.pitch, gradient.pitch)
    list_key, count = (0, 0, 0), 0
    for plane in safe_range(y_planes[0], y_planes[1], conv.panel):
        end = min(plane + conv.panel, y_planes[1])
        base, stop = filters.get_input_range(op, plane, end)
        start, stop = max(base, x_planes[0] * LANES), min(stop, x_planes[1] * LANES)
        stop = start + 1 if conv.depthwise else stop
        if list_key != (base, start, stop):
            list_key, count = (base, start, stop), 0
            for tap in range(filters.count_taps(op)):
                i, j = safe_divmod(tap, op.axis_w.size)
                origin = (i * inputs.width + j) * inputs.pitch - x_planes[0] * LANES
                for channel in range(start, stop):
                    rows[2 * count] = origin + channel
                    rows[2 * count + 1] = (tap * conv.span + channel - base) * LANES
                    count += 1
            pad_rows(rows, count)
        y_grad = Matrix(gradient.start + (plane - y_planes[0]) * LANES, LANES)
        partials = filters.get_partial_gradient(op, chunk, plane)
        result = Matrix(partials, filters.count_taps(op) * conv.span * LANES)
        planes = 0 if conv.depthwise else end - plane
        run_gemm(inputs.start, rows, count, y_grad, k, result, planes, accumulate)


@kernel
def _backpropagate(
    op: Record, scratch: Pointer, tile: Tile, x_planes: tuple[int, int], y_grad: Patch,
    low: int, chunk: int, is_first: bool, cache: int, x_tile: Tile,
) -> None:  # fmt: skip
    """Compute the input gradient of the output `tile`, one stride phase at a time."""
    x, axis_h, axis_w = op.x, op.axis_h, op.axis_w
    top, bottom = tile.top * axis_h.stride, (tile.top + tile.rows) * axis_h.stride
    bottom = x.height if tile.top + tile.rows == op.y.height else min(bottom, x.height)
    result = tiles.make_patch(scratch, Tile(tile.image, tile.images, top, max(bottom - top, 0)), x)
    target = Matrix(scratch, tile.images * result.tile.rows * x.width * LANES)
    rows = cast_to_words(scratch + op.scratch.pixel_offsets)
    strides = (axis_h.stride, axis_w.stride)
    first, last = x_planes
    for i in range(axis_h.stride):
        for j in range(axis_w.stride):
            row = top + (i - top - axis_h.pad) % axis_h.stride
            column = (j - axis_w.pad) % axis_w.stride
            origin = ((row + axis_h.pad) // axis_h.stride, (column + axis_w.pad) // axis_w.stride)
            count = _list_pixels(rows, y_grad, (1, 1), origin, result, strides, (row, column))
            _apply_kernel(op, scratch, y_grad, low, rows, count, target, first, last, (i, j), True)
    cache_top = max(x_tile.top, 0)
    cache_end = min(x_tile.top + x_tile.rows, x.height)
    cache = cache if cache_top <= top and bottom <= cache_end else 0
    cache_stride = (cache_end - cache_top) * x.width * LANES
    for plane in range(first, last):
        patch = tiles.make_patch(scratch + (plane - first) * target.stride, result.tile, x)
        offset = (plane - first) * tile.images * cache_stride + (top - cache_top) * x.width * LANES
        sigmoids = cache + 4 * offset if cache else 0
        tiles.store_gradient(x, plane, patch, chunk, is_first, sigmoids, cache_stride)


@kernel
def convolve_backward(op: Record, chunk: int, block: int, scratch: Pointer) -> None:
    """Compute the kernel and input gradients for one chunk and one block of input planes."""
    x, y, axis_h, axis_w = op.x, op.y, op.axis_h, op.axis_w
    first, last = tiles.get_block_planes(op, x, block)
    low, high = filters.get_output_range(op, first, last)
    low, high = low // LANES, tiles.count_planes(high)
    if x.gradient and op.filter.depthwise:
        filters.pack_kernel(op, first, last, scratch + op.scratch.weights)
    elif x.gradient:
        filters.pack_transposed_kernel(op, first, last, scratch + op.scratch.weights)
    start, stop = tiles.get_chunk_rows(op, chunk, y.height)
    row = start
    width = axis_w.halo_before + y.width + axis_w.halo_after
    planes = (first, last)
    cache = get_address(scratch + op.scratch.sigmoids) if op.filter.partials else 0
    while row < stop:
        tile = tiles.get_tile(op, row, stop, y.height)
        rows = axis_h.halo_before + tile.rows + axis_h.halo_after
        halo_tile = Tile(tile.image, tile.images, tile.top - axis_h.halo_before, rows)
        buffer, pitch = scratch + op.scratch.second_tile, tiles.get_odd_stride(high - low)
        y_grad = Patch(buffer, halo_tile, axis_w.halo_before, width, pitch)
        tiles.fill_padding(y, y_grad, 0.0)
        tiles.load_gradient(y, low, high, y_grad)
        inputs = tiles.make_input_patch(scratch, tile, op, tiles.get_odd_stride(last - first))
        if op.filter.partials:
            tiles.fill_padding(x, inputs, 0.0)
            tiles.load_tile(x, first, last, inputs, cache)
            _add_kernel_gradient(
                op, scratch, tile, inputs, planes, y_grad, (low, high), chunk, row > start
            )
        if x.gradient:
            _backpropagate(
                op, scratch, tile, planes, y_grad, low, chunk, row == start, cache, inputs.tile
            )
        row += tile.images * tile.rows
