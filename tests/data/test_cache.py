import subprocess
import sys

EXIT_DURING_PREFETCH = """
from keras_scaled.data import cache
from keras_scaled.data.loading import load_data

cache.MEMORY_LIMIT = 0
data = load_data("sample", 16, 2000)
iterators = [iter(data.train) for _ in range(4)]
for iterator in iterators:
    next(iterator)
"""


def test_exit_during_prefetch_succeeds_and_deletes_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", EXIT_DURING_PREFETCH], check=True, timeout=600)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 100_000
