"""A pool that reuses the last few large buffers in the next training step.

The C allocator would unmap each one, and the OS would zero its pages again, which costs a fifth of
a step. Under memory pressure, the OS may still reclaim a pooled buffer's pages (MADV_FREE).
"""

from keras_scaled.cpu_backend.instructions import BUFFER_POOL_SIZE
from keras_scaled.cpu_backend.kernels.intrinsics import as_words, atomic_swap, bind_symbol, kernel

MIN_POOLED_BYTES = 32 << 20
"""The C allocator itself reuses smaller buffers."""

_PAGE_SIZE = 2 << 20  # A header page before each buffer holds its size.
_MADV_FREE, _MADV_HUGEPAGE = 8, 14

_allocate, _ = bind_symbol("aligned_alloc", 2)
_free, _ = bind_symbol("free", 1)
_madvise, _ = bind_symbol("madvise", 3)
_, _get_pool = bind_symbol("keras_scaled_buffer_pool", 0)  # an array, not a function


@kernel
def _get_size(buffer: int) -> int:
    return as_words(buffer - _PAGE_SIZE)[0] if buffer else 0


@kernel
def _free_buffer(buffer: int) -> None:
    if buffer:
        _free((buffer - _PAGE_SIZE,))


def release_buffer(buffer: int, _: int, __: int) -> int:
    """Return `buffer` to the pool. TensorFlow calls this as the tensor's deallocator."""
    _madvise((buffer, _get_size(buffer), _MADV_FREE))
    for index in range(BUFFER_POOL_SIZE):
        buffer = atomic_swap(as_words(_get_pool()) + index, buffer) if buffer else 0
    _free_buffer(buffer)
    return 0


@kernel
def acquire_buffer(size: int) -> int:
    """Return a pooled or new buffer of at least `size` bytes, or 0 if allocation fails."""
    pool = as_words(_get_pool())
    for index in range(BUFFER_POOL_SIZE):
        buffer = atomic_swap(pool + index, 0)
        if _get_size(buffer) >= size and _get_size(buffer) <= 2 * size:
            return buffer
        _free_buffer(atomic_swap(pool + index, buffer))
    for index in range(BUFFER_POOL_SIZE):  # Free the slightly smaller buffers that it replaces.
        buffer = atomic_swap(pool + index, 0)
        is_replaced = _get_size(buffer) < size and 2 * _get_size(buffer) >= size
        _free_buffer(buffer if is_replaced else atomic_swap(pool + index, buffer))
    capacity = size + -size % _PAGE_SIZE
    start = _allocate((_PAGE_SIZE, _PAGE_SIZE + capacity))
    if not start:
        return 0
    as_words(start)[0] = capacity
    _madvise((start + _PAGE_SIZE, capacity, _MADV_HUGEPAGE))
    return start + _PAGE_SIZE
