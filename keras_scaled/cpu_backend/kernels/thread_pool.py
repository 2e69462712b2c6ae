"""Run a program's instructions on a thread pool.

Each thread claims the next task, waits until all tasks of earlier instructions have finished, and
runs it. Tasks write to disjoint memory, so the result does not depend on the scheduling.
"""

from keras_scaled.cpu_backend.instructions import Instruction, Opcode
from keras_scaled.cpu_backend.kernels import (
    batch_norm,
    convolution,
    filters,
    optimizers,
    pooling,
    winograd,
)
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Pointer,
    Record,
    as_floats,
    as_words,
    atomic_increment,
    atomic_load,
    bind_symbol,
    get_address,
    kernel,
    make_dtype,
    make_record_cast,
    safe_divmod,
)

INSTRUCTION_WORDS = make_dtype(Instruction).itemsize // 8
STATE_WORDS = 64
"""The size of the threads' shared state. One handle per thread follows it."""

# Indices into the shared state. The task counters have separate cache lines, against false sharing.
_OPS, _OP_COUNT, _SCRATCH, _SCRATCH_SIZE, _NEXT_THREAD = range(5)
_NEXT_TASK, _FINISHED_TASKS = 24, 48
_SPIN_LIMIT = 2000  # polls of a counter before the thread yields the CPU

_as_instruction = make_record_cast(Instruction)
_yield, _ = bind_symbol("sched_yield", 0)


@kernel
def _run_task(op: Record, task: int, scratch: Pointer) -> None:
    """Dispatch one task of `op` to its kernel."""
    opcode, (block, chunk) = op.opcode, safe_divmod(task, op.chunks)
    if opcode == Opcode.CONV:
        convolution.convolve(op, chunk, block, scratch)
    elif opcode == Opcode.CONV_BACKWARD:
        convolution.convolve_backward(op, chunk, block, scratch)
    elif opcode == Opcode.WINOGRAD:
        winograd.convolve(op, chunk, block, scratch)
    elif opcode == Opcode.WINOGRAD_BACKWARD:
        winograd.convolve_backward(op, chunk, block, scratch)
    elif opcode == Opcode.KERNEL_GRADIENT:
        filters.reduce_kernel_gradient(op, block)
    elif opcode == Opcode.ADD:
        pooling.add_maps(op, chunk, block, scratch)
    elif opcode == Opcode.ADD_BACKWARD:
        pooling.add_maps_backward(op, chunk, block, scratch)
    elif opcode == Opcode.AVG_POOL:
        pooling.average_pool(op, chunk, block, scratch)
    elif opcode == Opcode.AVG_POOL_BACKWARD:
        pooling.average_pool_backward(op, chunk, block, scratch)
    elif opcode == Opcode.MAX_POOL:
        pooling.max_pool(op, chunk, block, scratch)
    elif opcode == Opcode.MAX_POOL_BACKWARD:
        pooling.max_pool_backward(op, chunk, block, scratch)
    elif opcode == Opcode.BATCH_NORM:
        batch_norm.compute_affine(op, block)
    elif opcode == Opcode.BATCH_NORM_BACKWARD:
        batch_norm.reduce_gradients(op, block)
    else:
        optimizers.update_weight(op, block)


def run_worker(state_address: int) -> int:
    """Claim and run tasks until none is left."""
    state = as_words(state_address)
    scratch = as_floats(state[_SCRATCH])
    scratch += atomic_increment(state + _NEXT_THREAD) * state[_SCRATCH_SIZE]
    task, first_task = atomic_increment(state + _NEXT_TASK), 0
    for index in range(state[_OP_COUNT]):
        op = _as_instruction(state[_OPS] + 8 * INSTRUCTION_WORDS * index)
        end = first_task + op.chunks * op.blocks
        while task < end:
            spin_count = 0
            while atomic_load(state + _FINISHED_TASKS) < first_task:
                spin_count += 1
                if spin_count > _SPIN_LIMIT:
                    _yield(())
            _run_task(op, task - first_task, scratch)
            atomic_increment(state + _FINISHED_TASKS)
            task = atomic_increment(state + _NEXT_TASK)
        first_task = end
    return 0


_call_worker, _get_worker = bind_symbol("keras_scaled_run_worker", 1)
_start_thread, _ = bind_symbol("pthread_create", 4)
_join_thread, _ = bind_symbol("pthread_join", 2)


@kernel
def run_program(state: Pointer, ops: Pointer, header: Record, scratch: int) -> None:
    """Run `ops` to completion. `state` must be zeroed.

    The threads are joined before this returns, so the process can safely fork.
    """
    state[_OPS], state[_OP_COUNT] = get_address(ops), header.op_count
    state[_SCRATCH], state[_SCRATCH_SIZE] = scratch, header.scratch_size
    threads, started = state + STATE_WORDS, 0
    for _ in range(header.thread_count - 1):
        handle = get_address(threads + started)
        error = _start_thread((handle, 0, _get_worker(), get_address(state)))
        started += (error & 0xFFFF) == 0
    _call_worker((get_address(state),))
    for thread in range(started):
        _join_thread((threads[thread], 0))
