"""The instruction format: a table of int64 values that the planner writes and the kernels read.

The table holds a `Header`, a `TensorInfo` for each tensor of the TensorFlow operation, and the
`Instruction`s (`op` in the code). An instruction is split into tasks that may run in parallel. It
starts when the previous instruction has finished.

Between instructions, feature maps have a channel-blocked layout, like oneDNN's nChw16c. A *plane*
is a block of `LANES` channels, stored as `[image][row][column][lane]`. A feature map holds the raw
output of its convolution. Each consumer applies the batch normalization, the activation and the
*gate*, which is a multiplier per image and channel (squeeze-and-excitation or drop path).
"""

from enum import IntEnum
from typing import NamedTuple

LANES = 16
GEMM_ROWS = 6  # output rows that the GEMM microkernel accumulates in registers
STRIP_SIZE = 64  # pixels whose sigmoids are computed together
BUFFER_POOL_SIZE = 6
CELL_SIZE = 6  # the side of a cell, which is the input tile of a Winograd transform
OFFSET_BITS = 44
"""An address holds a byte offset in these low bits, and its tensor's 1-based index above them."""

# The per-plane coefficients of a batch normalization, as offsets in floats.
MEAN, SCALE, SHIFT, INV_STD, AFFINE_SIZE = range(0, 5 * LANES, LANES)
PARTIAL_SIZE = 3 * LANES  # floats in one task's partial sums for one plane


class Opcode(IntEnum):
    CONV = 0
    CONV_BACKWARD = 1
    KERNEL_GRADIENT = 2
    ADD = 3
    ADD_BACKWARD = 4
    AVG_POOL = 5
    AVG_POOL_BACKWARD = 6
    MAX_POOL = 7
    MAX_POOL_BACKWARD = 8
    BATCH_NORM = 9
    BATCH_NORM_BACKWARD = 10
    UPDATE = 11
    WINOGRAD = 12
    WINOGRAD_BACKWARD = 13


class Activation(IntEnum):
    LINEAR = 0
    RELU = 1
    RELU6 = 2
    HARD_SWISH = 3
    HARD_SIGMOID = 4
    SWISH = 5
    SIGMOID = 6


class Header(NamedTuple):
    input_count: int
    variable_count: int
    output_count: int
    op_count: int
    thread_count: int
    scratch_size: int  # floats per thread, at the start of the last output


class TensorInfo(NamedTuple):
    """A tensor's element count and, for an output, the shape to allocate."""

    size: int
    rank: int
    dim0: int = 1
    dim1: int = 1
    dim2: int = 1
    dim3: int = 1


class FeatureMap(NamedTuple):
    """A batch of feature maps, as one instruction accesses it. An address of 0 is null."""

    values: int = 0
    channels: int = 0
    height: int = 0
    width: int = 0
    plane_stride: int = 0  # floats from one plane to the next
    pixel_stride: int = 0  # floats from one pixel to the next
    is_nhwc: int = 0  # whether it has TensorFlow's layout instead of planes
    affine: int = 0  # the coefficients of its batch normalization
    activation: int = 0
    gate: int = 0  # one value for each image and channel
    gate_plane_stride: int = 0
    gate_image_stride: int = 0
    gate_gradient: int = 0
    gradient: int = 0  # with respect to the normalized values, in the same layout
    accumulate: int = 0  # whether another consumer has already written to `gradient`
    partials: int = 0  # each chunk's partial sums for the batch normalization
    corrections: int = 0  # the gradient terms that come from the batch statistics


class WindowAxis(NamedTuple):
    """The geometry of a convolution or pooling window along one spatial axis."""

    size: int = 1
    stride: int = 1
    pad: int = 0
    halo_before: int = 0  # outputs beyond a tile that the gradient of its inputs depends on
    halo_after: int = 0


class BatchNorm(NamedTuple):
    gamma: int = 0
    beta: int = 0
    mean: int = 0  # `mean` and `variance` are outputs if `is_training`, else inputs
    variance: int = 0
    epsilon: int = 0  # the bits of a float32
    is_training: int = 0
    gamma_gradient: int = 0
    beta_gradient: int = 0


class Filter(NamedTuple):
    kernel: int = 0
    in_channels: int = 1  # per group
    out_channels: int = 1
    depthwise: int = 0
    panel: int = 1  # planes per GEMM call
    span: int = 1  # the maximum number of input channels that an output plane reads
    backward_span: int = 1  # the maximum number of output channels that read an input plane
    partials: int = 0  # each chunk's partial sum of the gradient
    gradient: int = 0


class ScratchLayout(NamedTuple):
    """Offsets, in floats, of the regions of a thread's scratch buffer. The input tile is at 0."""

    second_tile: int = 0
    weights: int = 0
    sigmoids: int = 0
    cells: int = 0  # `cells`, `products` and `sums` are for Winograd convolution only
    products: int = 0
    sums: int = 0
    pixel_offsets: int = 0
    tap_offsets: int = 0
    run_offsets: int = 0
    end: int = 0


class WeightUpdate(NamedTuple):
    weight: int = 0
    gradient: int = 0
    momentum: int = 0
    velocity: int = 0
    hyperparameters: int = 0
    size: int = 0


class Instruction(NamedTuple):
    """One operation. Each of its tasks covers one chunk of rows and one block of planes."""

    opcode: int
    chunks: int
    blocks: int
    batch_size: int = 0
    grain: int = 1  # chunks start at multiples of this many rows
    tile_rows: int = 1
    partial_count: int = 0  # chunks of an earlier instruction, whose partial sums this one reduces
    x: FeatureMap = FeatureMap()
    x2: FeatureMap = FeatureMap()
    y: FeatureMap = FeatureMap()
    axis_h: WindowAxis = WindowAxis()
    axis_w: WindowAxis = WindowAxis()
    ignores_padding: int = 0
    is_copy: int = 0  # marks a MAX_POOL that only adds zero padding, and so propagates NaN
    norm: BatchNorm = BatchNorm()
    filter: Filter = Filter()
    scratch: ScratchLayout = ScratchLayout()
    update: WeightUpdate = WeightUpdate()


def get_panel_size(features: str) -> int:
    """Return the number of planes whose GEMM accumulators fit in the registers of this CPU."""
    return 4 if "+avx512f" in features else 1
