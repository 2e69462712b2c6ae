"""Compile the kernels for the processor that the arguments name, and print the object code."""

import sys

from keras_scaled import compilation
from keras_scaled.cpu_backend.kernels import entry, memory, thread_pool

_FUNCTIONS = thread_pool.run_worker, entry.copy_tensor, entry.compute, memory.release_buffer

compilation.get_host_processor()
signatures = {x: f"int64({'int64, ' * x.__code__.co_argcount})" for x in _FUNCTIONS}
processor = compilation.Processor(*sys.argv[1:])
sys.stdout.buffer.write(compilation.compile_functions(signatures, processor, vectorise=False))
