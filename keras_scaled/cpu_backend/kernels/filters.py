"""Pack a convolution's kernel for the GEMM, and unpack its gradient.

Keras stores a kernel as `[tap][input of the group][output]`, where a tap is a position in the
window. The packed layout is `[plane][tap][channel][lane]`, over the channels that a plane's groups
are connected to, with zeros in the lanes of other groups.
"""

from keras_scaled.cpu_backend.instructions import LANES
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Pointer,
    Record,
    as_floats,
    inline,
    kernel,
    load,
    load_lanes,
    safe_divmod,
    splat,
    store,
    store_lanes,
)
from keras_scaled.cpu_backend.kernels.tiles import count_planes, split_range


@inline
def _get_range(first: int, last: int, channels: int, width: int, fan: int) -> tuple[int, int]:
    """Return the range of channels that planes `[first, last)` are connected to.

    Each group connects `width` of `channels` to `fan` channels on the opposite side.
    """
    return first * LANES // width * fan, ((min(last * LANES, channels) - 1) // width + 1) * fan


@inline
def get_input_range(op: Record, first: int, last: int) -> tuple[int, int]:
    """Return the range of input channels that output planes `[first, last)` read."""
    return _get_range(first, last, op.y.channels, op.filter.out_channels, op.filter.in_channels)


@inline
def get_output_range(op: Record, first: int, last: int) -> tuple[int, int]:
    """Return the range of output channels that read input planes `[first, last)`."""
    return _get_range(first, last, op.x.channels, op.filter.in_channels, op.filter.out_channels)


@inline
def count_taps(op: Record) -> int:
    return op.axis_h.size * op.axis_w.size


@inline
def _get_groups(op: Record, plane: int) -> tuple[int, int, int]:
    """Return the range of groups in an output plane, and their width. Depthwise is one group."""
    width = op.y.channels if op.filter.depthwise else op.filter.out_channels
    start, stop = _get_range(plane, plane + 1, op.y.channels, width, 1)
    return start, stop, width


@kernel
def pack_kernel(op: Record, first: int, last: int, target: Pointer) -> None:
    """Write the packed kernel for output planes `[first, last)` to `target`."""
    taps, span = count_taps(op), op.filter.span
    inputs, outputs = op.filter.in_channels, op.y.channels
    for row in range(0, inputs, LANES):  # Blocking the rows keeps the reads sequential.
        for plane in range(first, last):
            start, stop, width = _get_groups(op, plane)
            for group in range(start, stop):
                low = group * width - plane * LANES
                for tap in range(taps):
                    source = as_floats(op.filter.kernel) + (tap * inputs * outputs + plane * LANES)
                    line = ((plane - first) * taps + tap) * span + (group - start) * inputs
                    for i in range(row, min(row + LANES, inputs)):
                        lanes = load_lanes(source + i * outputs, low, low + width)
                        store(target + (line + i) * LANES, lanes)


@kernel
def pack_transposed_kernel(op: Record, first: int, last: int, target: Pointer) -> None:
    """Write the packed transpose for input planes `[first, last)`, for the input gradient."""
    taps, span, channels = count_taps(op), op.filter.backward_span, op.y.channels
    inputs, outputs = op.filter.in_channels, op.filter.out_channels
    for plane in range(first, last):
        start = _get_range(plane, plane + 1, op.x.channels, inputs, outputs)[0]
        lanes = min(LANES, op.x.channels - plane * LANES)
        for tap in range(taps):
            lines = target + ((plane - first) * taps + tap) * span * LANES
            for line in range(span):
                store(lines + line * LANES, splat(0))
            for block_start in range(0, outputs, 256):
                for lane in range(lanes):
                    group, row = safe_divmod(plane * LANES + lane, inputs)
                    source = as_floats(op.filter.kernel) + (tap * inputs + row) * channels
                    column = lines + (lane - start * LANES)
                    base = group * outputs
                    for i in range(base + block_start, base + min(block_start + 256, outputs)):
                        column[i * LANES] = source[i]


@inline
def get_partial_gradient(op: Record, chunk: int, plane: int) -> Pointer:
    """Return a pointer to a chunk's partial kernel gradient, in the packed layout."""
    size = count_taps(op) * op.filter.span * LANES
    return as_floats(op.filter.partials) + (chunk * count_planes(op.y.channels) + plane) * size


@kernel
def reduce_kernel_gradient(op: Record, block: int) -> None:
    """Sum the chunks' partial kernel gradients and unpack them to Keras's layout."""
    taps, span = count_taps(op), op.filter.span
    inputs, outputs = op.filter.in_channels, op.y.channels
    first, last = split_range(count_planes(outputs), block, op.blocks)
    chunk_stride = count_planes(outputs) * taps * span * LANES
    for row in range(0, inputs, LANES):
        for plane in range(first, last):
            start, stop, width = _get_groups(op, plane)
            for group in range(start, stop):
                low = group * width - plane * LANES
                for tap in range(taps):
                    offset = tap * inputs * outputs + plane * LANES
                    target = as_floats(op.filter.gradient) + offset
                    line = tap * span + (group - start) * inputs
                    source = get_partial_gradient(op, 0, plane) + line * LANES
                    for i in range(row, min(row + LANES, inputs)):
                        total = splat(0)
                        for chunk in range(op.partial_count):
                            total += load(source + (chunk * chunk_stride + i * LANES))
                        store_lanes(target + i * outputs, low, low + width, total)
