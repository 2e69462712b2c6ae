"""List the image files in a directory tree."""

import os
import re
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path

from keras_scaled.data.decode.opening import HEIC, RAW_SUFFIXES
from keras_scaled.errors import InputError
from keras_scaled.storage import Location

OVERLAY_MARK = ("Software", "keras_scaled explain")
"""The PNG text chunk that marks an overlay written by `explain`."""

_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*|BM.{4}\0{4}|.{4}ftypavi[fs]|"
    + HEIC.pattern,
    re.DOTALL,
)
# Unsupported formats are included, so that they are reported instead of silently skipped.
IMAGE_SUFFIXES = RAW_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
    *(".jxl", ".psd", ".svg", ".tga", ".dcm", ".exr"),
}
_SKIP = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r"}


def find_images(paths: Iterable[str | Path]) -> Iterator[Path]:
    """Return each file in `paths` and the images below each directory, in a stable order.

    All paths are checked for existence before iteration starts.
    """
    roots = list(map(Path, paths))
    if missing := [path for path in roots if not path.exists()]:
        raise InputError(f"There is no file or directory {missing[0]}.")

    def walk_images(directory: Path) -> Iterator[Path]:
        # A dangling symlink is included, so that reading it reports the error.
        files = (file for file in walk_files(directory) if is_image(file) or not file.exists())
        return (file for file in files if not is_generated_output(file))

    return (file for path in roots for file in (walk_images(path) if path.is_dir() else [path]))


def is_image(path: Path) -> bool:
    """Return whether `path` is an image, by its suffix or else by its magic bytes."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    if not path.is_file():
        return False
    header = _read_head(path)
    # An unreadable file may be an image: decoding will report the file and the cause.
    return header is None or bool(_SIGNATURE.match(header))


def is_generated_output(image: Path) -> bool:
    """Return whether `image` is an overlay or a report plot written by this package."""
    if image.suffix == ".svg":
        return image.parent.name == "plots" and (image.parent.parent / "result.json").exists()
    return image.suffix == ".png" and "\0".join(OVERLAY_MARK).encode() in (_read_head(image) or b"")


def scan_directory(directory: Location) -> list[os.DirEntry[str]]:
    """Return the sorted entries of `directory`, without hidden, system and editor files."""
    try:
        with os.scandir(directory) as scan:
            visible = [x for x in scan if not x.name.startswith((".", "~$"))]
    except OSError as error:
        raise InputError(
            f"Cannot list the directory {os.fspath(directory)}: {error.strerror}."
        ) from error
    visible = [x for x in visible if x.name.lower() not in _SKIP]
    return sorted(visible, key=attrgetter("name"))


def list_directory(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in scan_directory(directory)]


def walk_files(directory: Path) -> Iterator[Path]:
    return map(directory.joinpath, walk_names(directory))


def walk_names(
    directory: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()
) -> Iterator[str]:
    """Yield the relative path of each file below `directory`, following symlinks but not cycles."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for entry in scan_directory(directory):
        if Path(entry).is_dir() if entry.is_symlink() else entry.is_dir():
            yield from walk_names(
                directory / entry.name, f"{prefix}{entry.name}/", ancestors | {resolved}
            )
        else:
            yield prefix + entry.name


def _read_head(path: Path) -> bytes | None:
    try:
        with path.open("rb", buffering=0) as file:
            return file.read(80)
    except OSError:
        return None
