import gzip
import hashlib

import pytest

from keras_scaled.storage import get_or_create_cached, hash_content


@pytest.mark.parametrize("length", [0, 5, (1 << 20) + 1])
def test_file_hash_is_sha256(tmp_path, length):
    (tmp_path / "file").write_bytes(b"x" * length)
    assert hash_content(tmp_path / "file") == hashlib.sha256(b"x" * length).hexdigest()


def test_cache_entry_is_recreated_only_if_corrupt(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_SCALED_CACHE", str(tmp_path / "new"))
    assert (
        get_or_create_cached("code", lambda: b"first")
        == get_or_create_cached("code", lambda: b"second")
        == b"first"
    )
    for corrupt in (b"", b"junk", gzip.compress(b"first")[:-1]):
        (tmp_path / "new/code").write_bytes(corrupt)
        assert get_or_create_cached("code", lambda: b"again") == b"again"


def test_unwritable_cache_is_bypassed(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERAS_SCALED_CACHE", str(tmp_path / "file/below"))
    assert get_or_create_cached("code", lambda: b"made") == b"made"
