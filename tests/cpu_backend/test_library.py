"""The object code cache, with a fake compiler that records its calls."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from keras_scaled import compilation
from keras_scaled.cpu_backend import library


@pytest.fixture
def compile_calls(monkeypatch, tmp_path):
    calls = []

    def compile_slowly():
        calls.append(library._get_processor())
        time.sleep(0.2)
        return calls[-1].features.encode()

    monkeypatch.setattr(library, "_compile_kernels", compile_slowly)
    monkeypatch.setenv("KERAS_SCALED_CACHE", str(tmp_path / "cache"))
    return calls


def test_concurrent_callers_compile_once(compile_calls):
    with ThreadPoolExecutor(3) as pool:
        codes = list(pool.map(lambda _: library.get_object_code(), range(3)))
    assert codes == [library.get_object_code()] * 3
    assert len(compile_calls) == 1


def test_cache_is_keyed_by_processor(compile_calls, monkeypatch):
    for feature in ("+avx2", "+avx512f", "+avx2"):
        monkeypatch.setattr(
            compilation, "get_host_processor", lambda feature=feature: ("", feature)
        )
        assert library.get_object_code() == feature.encode()
    assert len(compile_calls) == 2


def test_isa_limit_disables_avx512(monkeypatch):
    monkeypatch.setattr(
        compilation, "get_host_processor", lambda: ("", "+avx2,+avx512f,+avx512vl,+fma")
    )
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")
    assert library.get_cpu_config().panel == 4
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert library._get_processor().features == "+avx2,-avx512f,-avx512vl,+fma"
    assert library.get_cpu_config().panel == 1


def test_failed_build_disables_kernels_and_logs_reason(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("KERAS_SCALED_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "__package__", "nowhere")
    assert not library._load_kernels.__wrapped__()
    assert "No module named 'nowhere'" in caplog.text
