"""Ahead-of-time compilation with Numba. The cached object code is called without Numba.

Importing Numba and opening its own cache takes most of a second in every process.
"""

import platform
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from keras_scaled.storage import get_or_create_cached, hash_content, hash_json

COMPILER_ERRORS = (ImportError, OSError, AttributeError, RuntimeError)
"""The exceptions raised by a missing or incompatible compiler."""

_link_lock = threading.Lock()


class Processor(NamedTuple):
    name: str
    features: str  # as in "+avx2,-avx512f"


@cache
def get_host_processor() -> Processor | None:
    """Return the host CPU's name and features, or None unless the platform is x86-64 Linux."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return None
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def get_or_compile(
    name: str, sources: Iterable[Path], processor: Processor, build: Callable[[], bytes]
) -> bytes:
    """Return object code from `build`, cached by sources, compiler version and processor."""
    from llvmlite import __version__

    key = hash_json(list(map(hash_content, [Path(__file__), *sources])), processor, __version__)
    return get_or_create_cached(f"{name}-{key[:24]}.o.gz", build)


def compile_functions(
    functions: Mapping[Callable[..., Any], str], processor: Processor, vectorise: bool
) -> bytes:
    """Compile `functions`, mapped to their Numba signatures, to object code.

    Each is exported as `keras_scaled_NAME`. It must not allocate or raise, and has no bounds
    checks.
    """
    import numba
    from llvmlite import binding as llvm

    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(*processor, opt=3, reloc="pic", codemodel="small")
    combined = llvm.parse_assembly("")
    combined.triple, combined.data_layout = machine.triple, str(machine.target_data)
    for function, signature in functions.items():
        compiled = numba.cfunc(signature, error_model="numpy")(function)
        module = llvm.parse_assembly(compiled.inspect_llvm())
        # Once LLVM sees that nothing can raise, it drops every use of Python and of Numba.
        for symbol in (*module.functions, *module.global_variables):
            if symbol.name == compiled.native_name:
                symbol.name = f"keras_scaled_{function.__name__}"
            elif not symbol.is_declaration and not symbol.name.startswith("llvm."):
                symbol.linkage = "internal"
        combined.link_in(module)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = vectorise
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(combined, passes)
    if any(symbol.name.startswith(("numba_", "NRT_")) for symbol in combined.functions):
        raise RuntimeError("The code still calls into Numba.")
    return machine.emit_object(combined)


def load_object_code(code: bytes, function: str, imports: Mapping[str, Any]) -> int:
    """Load object code for the lifetime of the process, and return the address of `function`.

    It may call the C library, and the addresses in `imports`.
    """
    from llvmlite import binding as llvm

    builder, name = llvm.JITLibraryBuilder(), f"keras_scaled_{function}"
    builder.add_object_img(code).add_current_process().export_symbol(name)
    for symbol, address in imports.items():
        builder.import_symbol(symbol, address)
    with _link_lock:
        linker = llvm.create_lljit_compiler(use_jit_link=True)
        library = builder.link(linker, "keras_scaled")
    for owner in (library, linker):
        owner.detach()  # TensorFlow's threads may outlive Python's objects.
    return library[name]
