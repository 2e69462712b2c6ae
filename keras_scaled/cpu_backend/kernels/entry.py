"""The entry point that TensorFlow's C API calls: resolve the tensors, then run the program."""

from keras_scaled.cpu_backend.instructions import OFFSET_BITS, Header, TensorInfo
from keras_scaled.cpu_backend.kernels import memory
from keras_scaled.cpu_backend.kernels.intrinsics import (
    Pointer,
    Record,
    as_words,
    bind_symbol,
    get_address,
    kernel,
    make_record_cast,
)
from keras_scaled.cpu_backend.kernels.thread_pool import INSTRUCTION_WORDS, STATE_WORDS, run_program

_HEADER_WORDS, _INFO_WORDS = len(Header._fields), len(TensorInfo._fields)
_FLOAT, _INVALID_ARGUMENT = 1, 3
_as_header, _as_tensor_info = make_record_cast(Header), make_record_cast(TensorInfo)

_new_status, _ = bind_symbol("TF_NewStatus", 0)
_delete_status, _ = bind_symbol("TF_DeleteStatus", 1)
_set_status, _ = bind_symbol("TF_SetStatus", 3)
_get_code, _ = bind_symbol("TF_GetCode", 1)
_fail, _ = bind_symbol("TF_OpKernelContext_Failure", 2)
_get_input, _ = bind_symbol("TF_GetInput", 4)
_get_variable, _ = bind_symbol("TF_GetInputTensorFromVariable", 8)
_allocate_output, _ = bind_symbol("TF_AllocateOutput", 7)
_new_tensor, _ = bind_symbol("TF_NewTensor", 7)
_set_output, _ = bind_symbol("TF_SetOutput", 4)
_get_data, _ = bind_symbol("TF_TensorData", 1)
_get_byte_size, _ = bind_symbol("TF_TensorByteSize", 1)
_delete_tensor, _ = bind_symbol("TF_DeleteTensor", 1)
_calloc, _ = bind_symbol("calloc", 2)
_free, _ = bind_symbol("free", 1)
_memmove, _ = bind_symbol("memmove", 3)
_, _get_deallocator = bind_symbol("keras_scaled_release_buffer", 3)
_, _get_copier = bind_symbol("keras_scaled_copy_tensor", 3)
_, _get_size_error = bind_symbol("keras_scaled_wrong_size", 0)  # a message, not a function


def copy_tensor(context: int, source: int, target: int) -> int:
    """Copy a variable's buffer. TensorFlow calls this for copy-on-write before an update."""
    _memmove((_get_data((target,)), _get_data((source,)), _get_byte_size((source,))))
    _delete_tensor((source,))
    _delete_tensor((target,))
    return 0


@kernel
def _resolve_tensor(
    context: int, header: Record, index: int, info: Record, out: Pointer, status: int
) -> bool:
    """Write the data address of tensor `index` to `out`, and return whether that succeeded.

    An output is allocated first. `context` keeps the tensor alive.
    """
    first_output = header.input_count + header.variable_count
    if index < header.input_count:
        _get_input((context, 1 + index, get_address(out), status))
    elif index < first_output:
        _get_variable((context, 1 + index, 0, 0, 0, _get_copier(), get_address(out), status))
    else:
        output = index - first_output
        shape, size = get_address(info) + 16, 4 * info.size
        buffer = memory.acquire_buffer(size) if size >= memory.MIN_POOLED_BYTES else 0
        if buffer:
            out[0] = _new_tensor((_FLOAT, shape, info.rank, buffer, size, _get_deallocator(), 0))
            _set_output((context, output, out[0], status))
        else:
            out[0] = _allocate_output((context, output, _FLOAT, shape, info.rank, size, status))
    if _get_code((status,)) & 0xFF:
        return False
    tensor = out[0]
    out[0], size = _get_data((tensor,)), _get_byte_size((tensor,))
    _delete_tensor((tensor,))
    if size != 4 * info.size:
        _set_status((status, _INVALID_ARGUMENT, _get_size_error()))
        return False
    return True


def compute(_: int, context: int) -> int:
    """Relocate the addresses in the instruction table, which is input 0, and run it."""
    status, handle = _new_status(()), _calloc((1, 8))
    _get_input((context, 0, handle, status))
    table = as_words(_get_data((as_words(handle)[0],)))
    _delete_tensor((as_words(handle)[0],))
    _free((handle,))

    header = _as_header(get_address(table))
    tensor_count = header.input_count + header.variable_count + header.output_count
    size = header.op_count * INSTRUCTION_WORDS
    bases = as_words(_calloc((tensor_count + size + STATE_WORDS + header.thread_count, 8)))
    infos, ops, is_valid = table + _HEADER_WORDS, bases + tensor_count, True
    for index in range(tensor_count):
        info = _as_tensor_info(get_address(infos + index * _INFO_WORDS))
        is_valid = is_valid and _resolve_tensor(context, header, index, info, bases + index, status)
    if is_valid:
        for i in range(size):
            word = infos[tensor_count * _INFO_WORDS + i]
            index = word >> OFFSET_BITS
            ops[i] = word - (index << OFFSET_BITS) + bases[index - 1] if index > 0 else word
        run_program(ops + size, ops, header, bases[tensor_count - 1])
    else:
        _fail((context, status))
    _free((get_address(bases),))
    _delete_status((status,))
    return 0
