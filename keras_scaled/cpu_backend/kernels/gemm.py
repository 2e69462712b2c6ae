"""The GEMM (matrix multiplication) behind every convolution and convolution gradient.

It is an indirect GEMM: operands are read through lists of offsets, so windows, strides and
transposes need no im2col copy.
"""

import sys
from typing import Any, NamedTuple

from keras_scaled.cpu_backend.instructions import GEMM_ROWS, get_panel_size
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Pointer,
    inline,
    kernel,
    make_simd,
    safe_range,
)

_MAX_PANEL = get_panel_size(sys.argv[-1])
_K_BLOCK = 192  # This many vectors of `b` stay in the L1 cache while all rows use them.


class Reduction(NamedTuple):
    """The K dimension: runs of `length` terms. `runs` holds each run's offsets in `a` and `b`."""

    runs: Pointer
    run_count: int
    length: int
    a_step: int
    b_step: int


class Matrix(NamedTuple):
    """A GEMM operand of SIMD vectors, whose planes are `stride` floats apart."""

    start: Pointer
    stride: int


def _make_microkernel(planes: int, depthwise: bool, all_rows: bool) -> Any:
    """Return a register-blocked microkernel for `GEMM_ROWS` rows if `all_rows`, else half."""
    splat, load, store = make_simd(planes)

    @inline
    def read(a: Pointer) -> Any:
        return load(a, 0) if depthwise else splat(a[0])

    @inline
    def multiply_rows(
        a: Pointer, rows: Pointer, b: Matrix, k: Reduction, c: Matrix, accumulate: bool
    ) -> None:
        a0, a1, a2 = a + rows[0], a + rows[2], a + rows[4]
        a3, a4, a5 = a + rows[6], a + rows[8], a + rows[10]
        s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
        for run in range(k.run_count):
            i, b_pointer = k.runs[2 * run], b.start + k.runs[2 * run + 1]
            for _ in range(k.length):
                w = load(b_pointer, b.stride)
                s0, s1, s2 = read(a0 + i) * w + s0, read(a1 + i) * w + s1, read(a2 + i) * w + s2
                if all_rows:
                    s3, s4, s5 = read(a3 + i) * w + s3, read(a4 + i) * w + s4, read(a5 + i) * w + s5
                i, b_pointer = i + k.a_step, b_pointer + k.b_step
        c0, c1, c2 = c.start + rows[1], c.start + rows[3], c.start + rows[5]
        c3, c4, c5 = c.start + rows[7], c.start + rows[9], c.start + rows[11]
        stride = c.stride
        if accumulate:
            s0, s1, s2 = s0 + load(c0, stride), s1 + load(c1, stride), s2 + load(c2, stride)
            if all_rows:
                s3, s4, s5 = s3 + load(c3, stride), s4 + load(c4, stride), s5 + load(c5, stride)
        store(c0, stride, s0), store(c1, stride, s1), store(c2, stride, s2)
        if all_rows:
            store(c3, stride, s3), store(c4, stride, s4), store(c5, stride, s5)

    return multiply_rows


def _make_gemm(planes: int, depthwise: bool = False) -> Any:
    """Return a kernel that applies the microkernels to `count` rows."""
    full, half = (_make_microkernel(planes, depthwise, all_rows) for all_rows in (True, False))

    @kernel
    def multiply_rows(
        a: Pointer, rows: Pointer, count: int, b: Matrix, k: Reduction, c: Matrix, accumulate: bool
    ) -> None:
        for row in range(0, count, GEMM_ROWS):
            if count - row > GEMM_ROWS // 2:
                full(a, rows + 2 * row, b, k, c, accumulate)
            else:
                half(a, rows + 2 * row, b, k, c, accumulate)

    return multiply_rows


_gemm_depthwise, _gemm1 = _make_gemm(1, depthwise=True), _make_gemm(1)
_gemm2, _gemm3, _gemm4 = (_make_gemm(n) if n <= _MAX_PANEL else _gemm1 for n in (2, 3, 4))


@inline
def pad_rows(rows: Pointer, count: int) -> int:
    """Pad the `count` offset pairs in `rows` by repeating the last, and return the padded size."""
    for row in range(count, count + GEMM_ROWS if count else 0):
        rows[2 * row], rows[2 * row + 1] = rows[2 * count - 2], rows[2 * count - 1]
    return 2 * (count + GEMM_ROWS)


@kernel
def run_gemm(
    a: Pointer, rows: Pointer, count: int, b: Matrix, k: Reduction, c: Matrix,
    planes: int, accumulate: bool,
) -> None:  # fmt: skip
    """Compute `c = a @ b` over the terms of `k`, or add to `c` if `accumulate`.

    `rows` holds `count` pairs of offsets into `a` and `c`. Elements of `a` are scalars, and those
    of `b` and `c` are vectors of `planes` planes. If `planes` is 0 (depthwise), all three are
    single vectors.
    """
    block_count = (k.length + _K_BLOCK - 1) // _K_BLOCK if k.length > _K_BLOCK else 1
    length = max((k.length + block_count - 1) // block_count, 1)
    runs_per_block = max(_K_BLOCK // length, 1)
    for run in safe_range(0, max(k.run_count, 1), runs_per_block):
        for start in safe_range(0, max(k.length, 1), length):
            runs, run_length = min(runs_per_block, k.run_count - run), min(length, k.length - start)
            k_block = Reduction(k.runs + 2 * run, runs, run_length, k.a_step, k.b_step)
            left, right = a + start * k.a_step, Matrix(b.start + start * k.b_step, b.stride)
            if planes == 0:
                _gemm_depthwise(left, rows, count, right, k_block, c, accumulate)
            elif planes == 1:
                _gemm1(left, rows, count, right, k_block, c, accumulate)
            elif planes == 2:
                _gemm2(left, rows, count, right, k_block, c, accumulate)
            elif planes == 3:
                _gemm3(left, rows, count, right, k_block, c, accumulate)
            else:
                _gemm4(left, rows, count, right, k_block, c, accumulate)
            accumulate = True
