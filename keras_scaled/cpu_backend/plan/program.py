"""Allocate an operation's memory and encode its instruction table."""

import math
from collections.abc import Sequence

import numpy as np

from keras_scaled.cpu_backend.instructions import (
    LANES,
    OFFSET_BITS,
    Header,
    Instruction,
    TensorInfo,
)
from keras_scaled.cpu_backend.plan import tiling

Shape = tuple[int, ...]


def get_address(tensor_index: int | None) -> int:
    """Return the relocatable address of the start of a tensor, or 0 for None."""
    return 0 if tensor_index is None else tensor_index + 1 << OFFSET_BITS


class Arena:
    """A first-fit allocator over one tensor. Sizes are in floats."""

    def __init__(self, tensor_index: int) -> None:
        self._base_address, self.size = get_address(tensor_index), 0
        self._allocations: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        """Return the address of the first free range that holds `size` floats."""
        start, size = 0, max(tiling.count_planes(size), 1) * LANES
        for used_start, used_end in sorted(self._allocations.items()):
            if used_start - start >= size:
                break
            start = used_end
        self._allocations[start] = start + size
        self.size = max(self.size, start + size)
        return self._base_address + 4 * start

    def allocate_permanent(self, size: int) -> int:
        """Return the address of a range that is never freed. Do not mix this with `allocate`."""
        start, self.size = self.size, self.size + tiling.count_planes(size) * LANES
        return self._base_address + 4 * start

    def free(self, *addresses: int) -> None:
        """Release `addresses`, ignoring those that `allocate` did not return."""
        for address in addresses:
            self._allocations.pop((address - self._base_address) // 4, None)


def encode_table(
    ops: Sequence[Instruction],
    inputs: Sequence[Shape],
    variables: Sequence[Shape],
    outputs: Sequence[Shape],
    thread_count: int,
) -> np.ndarray:
    """Serialize `ops`. One more output is appended to `outputs`, for the scratch buffers."""
    thread_count = max(1, min(thread_count, max((x.chunks * x.blocks for x in ops), default=1)))
    scratch = max((op.scratch.end for op in ops), default=0)
    outputs = [*outputs, (thread_count * scratch,)]
    words = [*Header(len(inputs), len(variables), len(outputs), len(ops), thread_count, scratch)]
    for shape in (*inputs, *variables):
        words += TensorInfo(math.prod(shape), 1)
    for shape in outputs:
        words += TensorInfo(math.prod(shape), len(shape), *shape)
    for op in ops:
        for field in op:
            words += field if isinstance(field, tuple) else (field,)
    return np.array(words, np.int64)
