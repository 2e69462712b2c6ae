"""Atomic file writes, the user cache and content hashes."""

import gzip
import hashlib
import json
import os
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import xxhash

from keras_scaled.errors import TrainingError

Location = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` after it is written and synced."""
    temporary_path = path.with_name(PARTIAL_PREFIX + path.name)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise TrainingError(
            f"Cannot write {path}: {error.strerror or error}. What was written before is intact: "
            "put that right and run the same command again."
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_utf8(text))


def encode_utf8(text: str) -> bytes:
    """Encode as UTF-8, escaping surrogates so that a non-UTF-8 path cannot abort a run."""
    return text.encode("utf-8", "backslashreplace")


@contextmanager
def create_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents. On exit, remove those that are new and still empty."""
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in created:
                path.rmdir()


def get_cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("KERAS_SCALED_CACHE") or Path(home, "keras_scaled"))


def get_or_create_cached(name: str, create: Callable[[], bytes]) -> bytes:
    """Return the cache entry `name`. On a miss, call `create` and cache its result if possible."""
    path = get_cache_directory() / name

    def read_cached() -> bytes | None:
        # The gzip checksum detects a corrupt or partially written file.
        with suppress(OSError, EOFError, zlib.error):
            return gzip.decompress(path.read_bytes())
        return None

    if content := read_cached():
        return content

    from filelock import FileLock  # slow to import, and needed only the first time

    with ExitStack() as stack:
        with suppress(OSError):  # A second process waits for the first one's work.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=300))
        if content := read_cached():
            return content
        content = create()
        with suppress(OSError):
            path.write_bytes(gzip.compress(content))
        return content


def get_or_compute[T](directory: Path | None, key: object, compute: Callable[[], T]) -> T:
    """Return `compute()`, memoized by the JSON-serializable `key` in any private `directory`."""
    if directory is None:
        return compute()
    if (path := directory / hash_json(key)).exists():
        return pickle.loads(path.read_bytes())
    value = compute()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(pickle.dumps(value))
    return value


def find_unused_path(directory: Path, stem: str, suffix: str) -> Path:
    """Return `directory / (stem + suffix)`, with a number added if that path exists."""
    names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    return next(directory / name for name in names if not os.path.lexists(directory / name))


def to_path_string(location: Location) -> str:
    """Return `location` as a string.

    A path object becomes absolute, so that it is not mistaken for a name such as "sample" or
    "imagenet".
    """
    return location if isinstance(location, str) else str(Path(location).expanduser().absolute())


def hash_json(*values: object) -> str:
    """Return the SHA-256 of JSON-serializable values."""
    return hash_content(json.dumps(values, sort_keys=True).encode())


def hash_file_fast(path: Path) -> str:
    """Return the XXH3 hash of a file, for fast change detection."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def hash_content(content: bytes | memoryview | Path) -> str:
    """Return the SHA-256 of bytes, or of a file's content."""
    if not isinstance(content, Path):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb", buffering=0) as file:
        # `hashlib.file_digest` zeroes a buffer that is larger than a typical image file.
        hasher = hashlib.sha256()
        while block := file.read(1 << 20):
            hasher.update(block)
        return hasher.hexdigest()
