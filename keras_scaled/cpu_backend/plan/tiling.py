"""Partition an instruction into parallel tasks, and each task into cache-sized tiles.

Sizes are in SIMD vectors of `LANES` floats, and costs are estimated CPU cycles.
"""

from itertools import accumulate
from typing import NamedTuple

from keras_scaled.cpu_backend import instructions as t
from keras_scaled.cpu_backend.instructions import CELL_SIZE, LANES, Instruction, Opcode

_TASKS_PER_THREAD = 4  # so that one slow thread does not delay the others
_MIN_TASK_CYCLES = 30_000  # A smaller task is not worth dispatching to another thread.
_GEMM_TILE, _PLANE_TILE = 3000, 1000
_MIN_PIXELS, _MAX_PIXELS = 96, 768  # per GEMM tile
_TILE_CELLS = 28  # Winograd cells per tile
_TRANSFORM_CYCLES = 200  # to transform one plane of a cell or one vector of a kernel

_BACKWARD = (Opcode.CONV_BACKWARD, Opcode.WINOGRAD_BACKWARD)
_WINOGRAD = (Opcode.WINOGRAD, Opcode.WINOGRAD_BACKWARD)


class CpuConfig(NamedTuple):
    threads: int
    panel: int  # planes per GEMM call, limited by the number of SIMD registers


def _ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def count_planes(channels: int) -> int:
    return _ceil_div(channels, LANES)


def compute_span(channels: int, width: int, fan: int) -> int:
    """Return the maximum number of channels that one plane of `channels` is connected to.

    Each group connects `width` of these channels to `fan` channels on the opposite side.
    """
    ends = ((start, min(start + LANES, channels) - 1) for start in range(0, channels, LANES))
    return fan * max(last // width - first // width + 1 for first, last in ends)


def count_tasks(cycles: float, cpu: CpuConfig) -> int:
    """Return the number of tasks to split `cycles` of work into."""
    max_tasks = _TASKS_PER_THREAD * cpu.threads if cpu.threads > 1 else 1
    return max(1, min(max_tasks, int(cycles / _MIN_TASK_CYCLES)))


def _get_output_side(op: Instruction) -> int:
    """Return the side of a Winograd cell's output, or 1 for any other instruction."""
    return CELL_SIZE + 1 - op.axis_h.size if op.opcode in _WINOGRAD else 1


def _estimate_costs(op: Instruction) -> tuple[int, int, int]:
    """Return the cycles for the GEMM, for loading one source plane, and for packing the kernel."""
    x, y, side = op.x, op.y, _get_output_side(op)
    source, taps = y if op.opcode in _BACKWARD else x, op.axis_h.size * op.axis_w.size
    cells = op.batch_size * _ceil_div(y.height, side) * _ceil_div(y.width, side)
    vectors = op.filter.span * count_planes(y.channels)
    load_cost = 6 * op.batch_size * source.height * source.width
    pack_cost = taps * (16 if op.opcode in _BACKWARD else 4)
    if side > 1:
        gemm_cost = cells * (CELL_SIZE**2 * vectors + _TRANSFORM_CYCLES * count_planes(y.channels))
        load_cost += cells * _TRANSFORM_CYCLES
        return gemm_cost, load_cost, vectors * (pack_cost + 2 * _TRANSFORM_CYCLES)
    return cells * (taps * vectors + 8 * count_planes(y.channels)), load_cost, vectors * pack_cost


def _estimate_cycles(op: Instruction, chunks: int = 1, blocks: int = 1) -> int:
    """Return the total cycles. Each chunk repacks the kernel; each block reloads the source."""
    (gemm_cost, load_cost, pack_cost), backward = _estimate_costs(op), op.opcode in _BACKWARD
    grouped = op.filter.in_channels < op.x.channels
    load_cost *= count_planes((op.y if backward else op.x).channels) * (1 if grouped else blocks)
    return gemm_cost * (1 + backward) + load_cost + pack_cost * chunks


def plan_tiling(op: Instruction, cpu: CpuConfig) -> Instruction:
    """Return `op` with its partition, tile size and scratch layout, by the cheapest algorithm."""
    if op.opcode not in (Opcode.CONV, Opcode.CONV_BACKWARD) or op.filter.depthwise:
        blocks, tasks = count_planes(op.y.channels), count_tasks(_estimate_cycles(op), cpu)
        op = op._replace(chunks=min(_ceil_div(tasks, blocks), _count_units(op)), blocks=blocks)
        return _set_tile_size(op, 1, 1)
    algorithms = [op]
    if _supports_winograd(op):
        algorithms.append(op._replace(opcode=_WINOGRAD[op.opcode in _BACKWARD]))
    splits = [split for algorithm in algorithms for split in _list_partitions(algorithm, cpu)]
    empty = op._replace(chunks=0, blocks=1)
    _, op = min(splits, key=lambda split: split[0], default=(0, empty))
    return _set_tile_size(op, *_count_block_planes(op))


def _supports_winograd(op: Instruction) -> bool:
    axis_h, axis_w, x, y = op.axis_h, op.axis_w, op.x, op.y
    is_centered = axis_h[:3] == axis_w[:3] and axis_h[:3] in ((3, 1, 1), (5, 1, 2))
    is_same_size = (x.height, x.width) == (y.height, y.width)
    return is_centered and is_same_size and op.filter.in_channels == x.channels >= LANES


def _get_height(op: Instruction) -> int:
    return op.x.height if op.opcode in (Opcode.AVG_POOL, Opcode.AVG_POOL_BACKWARD) else op.y.height


def _needs_whole_images(op: Instruction) -> bool:
    """Return whether a task must cover whole images, as a reduction over an image must."""
    opcodes = (Opcode.AVG_POOL, Opcode.AVG_POOL_BACKWARD, Opcode.MAX_POOL_BACKWARD, *_WINOGRAD)
    return bool(op.opcode in opcodes or op.x.gate_gradient or op.x2.gate_gradient)


def _count_units(op: Instruction) -> int:
    """Return the number of indivisible work units, which are rows or whole images."""
    return op.batch_size * (1 if _needs_whole_images(op) else _get_height(op))


def _count_panels(op: Instruction) -> int:
    target = op.x if op.opcode in _BACKWARD else op.y
    return _ceil_div(count_planes(target.channels), op.filter.panel)


def _list_partitions(op: Instruction, cpu: CpuConfig) -> list[tuple[float, Instruction]]:
    """Return the candidate partitions of a dense convolution, each with its estimated time."""
    tasks = count_tasks(_estimate_cycles(op), cpu)
    units, panels = _count_units(op), _count_panels(op)
    counts = sorted({1, 2, 3, cpu.threads, *(_ceil_div(tasks, n) for n in (1, 2, 4, 8, 16))})
    partitions = []
    for chunks in (count for count in counts if count <= units):
        for blocks in (count for count in counts if count <= min(panels, tasks // chunks)):
            imbalance = _ceil_div(panels, blocks) * blocks / panels
            imbalance = imbalance * _ceil_div(units, chunks) * chunks / units
            rounds = _ceil_div(chunks * blocks, cpu.threads) + 1.2 * imbalance - 1
            time = _estimate_cycles(op, chunks, blocks) / (chunks * blocks) * rounds
            partitions.append((time, op._replace(chunks=chunks, blocks=blocks)))
    return partitions


def _count_block_planes(op: Instruction) -> tuple[int, int]:
    """Return the maximum input and output planes that a block of a dense convolution accesses."""
    backward = op.opcode in _BACKWARD
    inputs, outputs = op.filter.in_channels, op.filter.out_channels
    target, source = (op.x, op.y) if backward else (op.y, op.x)
    width, fan = (inputs, outputs) if backward else (outputs, inputs)
    panels = _ceil_div(_count_panels(op), op.blocks)
    owned = min(panels * op.filter.panel, count_planes(target.channels))
    connected_channels = (owned * LANES // width + 2) * fan
    connected = min(count_planes(connected_channels) + 1, count_planes(source.channels))
    return (owned, connected) if backward else (connected, owned)


def _set_tile_size(op: Instruction, inputs: int, outputs: int) -> Instruction:
    """Set the tile size and scratch layout for tasks of `inputs` and `outputs` planes."""
    height, side, axis_h = _get_height(op), _get_output_side(op), op.axis_h
    row_size = (inputs | 1) * op.x.width * axis_h.stride
    row_size += (outputs | 1) * op.y.width * (op.opcode in _BACKWARD)
    if side > 1:
        rows = _ceil_div(_TILE_CELLS, _ceil_div(op.y.width, side)) * side
    elif op.filter.kernel and not op.filter.depthwise:
        rows = min(_GEMM_TILE // row_size, _MAX_PIXELS // op.y.width)
        rows = max(rows, _ceil_div(_MIN_PIXELS, op.y.width))
    else:  # Halo rows are loaded again for the next tile.
        rows = max(_PLANE_TILE // row_size, 4 * (axis_h.size - 1) // axis_h.stride)
    rows = max(min(rows, _ceil_div(op.batch_size * height, op.chunks or 1)), 1)
    rows = height if op.opcode == Opcode.MAX_POOL_BACKWARD else rows
    even_rows = _ceil_div(height, _ceil_div(height, rows))
    rows = rows // height * height or min(_ceil_div(even_rows, side) * side, height)
    whole_images = _needs_whole_images(op) or op.batch_size % (op.chunks or 1) == 0
    op = op._replace(tile_rows=rows, grain=height if whole_images else 1)
    sizes = (_get_winograd_sizes if side > 1 else _get_scratch_sizes)(op, inputs, outputs)
    return op._replace(scratch=t.ScratchLayout(*accumulate(LANES * size for size in sizes)))


def _get_list_size(pair_count: int) -> int:
    """Return the vectors needed for a padded list of `pair_count` pairs of int64 offsets."""
    return count_planes(4 * (pair_count + t.GEMM_ROWS))


def _get_scratch_sizes(op: Instruction, inputs: int, outputs: int) -> list[int]:
    """Return the size of each region of `ScratchLayout`, except for Winograd convolution."""
    x, y, axis_h, axis_w = op.x, op.y, op.axis_h, op.axis_w
    height = _get_height(op)
    images, rows = max(op.tile_rows // height, 1), min(op.tile_rows, height)
    # The last tile also takes the rows of inputs that no window covers.
    last_rows = axis_h.pad + x.height - (height - rows) * axis_h.stride
    x_rows = max((rows - 1) * axis_h.stride + axis_h.size, rows * axis_h.stride, last_rows)
    x_width = max((y.width - 1) * axis_w.stride + axis_w.size, axis_w.pad + x.width)
    y_width = axis_w.halo_before + y.width + axis_w.halo_after
    x_pixels = images * x_rows * x_width
    y_pixels = images * (axis_h.halo_before + rows + axis_h.halo_after) * y_width
    taps = axis_h.size * axis_w.size
    tile, second_tile, weights = x_pixels * (inputs | 1), y_pixels * (outputs | 1), 0
    if op.opcode == Opcode.CONV:
        second_tile, weights = 0, outputs * taps * op.filter.span
    elif op.opcode == Opcode.CONV_BACKWARD:
        weights = inputs * taps * op.filter.backward_span
    elif op.opcode == Opcode.MAX_POOL_BACKWARD:
        second_tile, weights = tile, second_tile
    list_lengths = max(x_pixels, y_pixels), taps * op.filter.span, taps + images * rows
    sigmoids = x_pixels * inputs + t.STRIP_SIZE if op.opcode == Opcode.CONV_BACKWARD else 0
    return [tile, second_tile, weights, sigmoids, 0, 0, 0, *map(_get_list_size, list_lengths)]


def _get_winograd_sizes(op: Instruction, inputs: int, outputs: int) -> list[int]:
    """Return the size of each region of `ScratchLayout` for a Winograd convolution."""
    x, y = op.x, op.y
    side, size = _get_output_side(op), op.axis_h.size
    backward = op.opcode in _BACKWARD
    images = max(op.tile_rows // y.height, 1)
    cell_rows = _ceil_div(min(op.tile_rows, y.height), side)
    cell_columns, positions = _ceil_div(y.width, side), CELL_SIZE**2
    cells = images * cell_rows * cell_columns
    pixels = images * (cell_rows * side + size - 1) * (cell_columns * side + size - 1)
    target_planes, source_channels = (inputs, y.channels) if backward else (outputs, x.channels)
    max_planes = max(inputs, outputs) if backward else inputs
    return [
        pixels * (inputs | 1),
        pixels * (outputs | 1) * backward,
        target_planes * positions * (source_channels | 1),
        0,
        positions * (cells * (max_planes | 1) | 1),
        max(op.filter.panel * positions * (cells | 1), size * size * source_channels),
        outputs * positions * (inputs * LANES | 1) * backward,
        _get_list_size(max(cells, inputs * LANES)),
        side * side,
        _get_list_size(1),
    ]
