"""The self-test of each new build of the kernels, and the cache of its verdict."""

import math

import numpy as np
import pytest

from keras_scaled.cpu_backend import library, self_test, verification
from keras_scaled.cpu_backend.instructions import Activation, Opcode
from keras_scaled.cpu_backend.plan import program
from keras_scaled.cpu_backend.plan.tiling import CpuConfig


@pytest.fixture
def install_program(monkeypatch, tmp_path):
    """Replace the self-test with one statement, and return a function that counts its runs."""
    monkeypatch.setenv("KERAS_SCALED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(verification, "_SELF_TEST", tmp_path / "program.py")
    log = tmp_path / "runs.txt"

    def install(statement):
        lines = [
            "import os, resource, signal",
            "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))",
            f"with open({str(log)!r}, 'a') as log: log.write('x')",
            statement,
        ]
        verification._SELF_TEST.write_text("\n".join(lines))
        return lambda: len(log.read_text())

    return install


def test_passing_verdict_is_cached_per_build(install_program):
    count_runs = install_program("print('other output'); print('verdict: passed')")
    for code in (b"first", b"second", b"first", b"second"):
        verification.verify_build(code)
    assert count_runs() == 2


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGILL", "SIGABRT"])
def test_crash_verdict_is_cached_until_file_is_deleted(install_program, tmp_path, name):
    count_runs = install_program(f"signal.raise_signal(signal.{name})")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"crashed with {name}") as raised:
            verification.verify_build(b"code")
    assert count_runs() == 1
    (tmp_path / str(raised.value).partition("delete ")[2].removesuffix(".")).unlink()
    with pytest.raises(RuntimeError):
        verification.verify_build(b"code")
    assert count_runs() == 2


@pytest.mark.parametrize(
    "statement",
    [
        *(f"signal.raise_signal(signal.{name})" for name in ("SIGINT", "SIGTERM", "SIGKILL")),
        "raise MemoryError",
    ],
)
def test_interrupted_self_test_is_not_cached(install_program, statement):
    count_runs = install_program(statement)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="did not finish"):
            verification.verify_build(b"code")
    assert count_runs() == 2


def test_timeout_is_not_cached(install_program, monkeypatch, tmp_path):
    install_program("signal.pause()")
    monkeypatch.setattr(verification, "_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(RuntimeError, match="timeout"):
        verification.verify_build(b"code")
    assert not list(tmp_path.glob("cache/*.gz"))


def test_wrong_machine_code_is_never_loaded(monkeypatch, tmp_path, caplog):
    """One constant of the sigmoid is 2% too large."""
    constant = np.float32(-math.log2(math.e))
    code = library.get_object_code().replace(constant.tobytes(), (constant * 1.02).tobytes())
    assert code != library.get_object_code()
    monkeypatch.setenv("KERAS_SCALED_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "get_object_code", lambda: code)
    monkeypatch.setattr(library, "register_kernels", lambda _: pytest.fail("It was loaded."))
    assert not library._load_kernels.__wrapped__()
    assert "kernels are disabled" in caplog.text
    assert "relative error" in caplog.text


def test_self_test_covers_every_opcode_and_activation(monkeypatch):
    ops = []
    encode_table = program.encode_table

    def record_ops(new_ops, *arguments):
        ops.extend(new_ops)
        return encode_table(new_ops, *arguments)

    for module in ("program", "forward", "backward"):
        monkeypatch.setattr(f"keras_scaled.cpu_backend.plan.{module}.encode_table", record_ops)
    cpu = CpuConfig(self_test.THREAD_COUNT, library.get_cpu_config().panel)
    monkeypatch.setattr(library, "get_cpu_config", lambda: cpu)
    # A correct build must pass with a wide margin.
    monkeypatch.setattr(self_test, "TOLERANCE", self_test.TOLERANCE / 10)
    assert self_test.compare_with_stock() == verification.PASSED
    assert {op.opcode for op in ops} == set(Opcode)
    assert {op.x.activation for op in ops} == set(Activation)
    assert {bool(op.update.velocity) for op in ops if op.update.size} == {False, True}
