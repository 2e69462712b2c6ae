"""Identify a source file that is not an `.npz`, so that its error names the right remedy."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

from keras_scaled.errors import InputError

_ARCHIVE_SIGNATURES = {
    "ZIP": rb"PK(\x03\x04|\x05\x06)",
    "tar": rb".{257}ustar",
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
}


def check_npz_file(path: Path) -> None:
    """Raise `InputError` unless `path` is a complete ZIP file of NumPy arrays."""
    try:
        with path.open("rb") as file:
            header = file.read(512)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    archive_type = next(
        (name for name, pattern in _ARCHIVE_SIGNATURES.items() if re.match(pattern, header, re.S)),
        None,
    )
    member_names = []
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        member_names = archive.namelist()
    if archive_type == "ZIP" and any(re.fullmatch(r"[^/]+\.npy", name) for name in member_names):
        return
    if header.startswith(b"\x93NUMPY"):
        raise InputError(
            f"{path} is a single NumPy array, without labels. Save the images and their labels "
            "with np.savez('data.npz', x_train=images, y_train=labels)."
        )
    if path.suffix.lower() == ".npz" and archive_type in (None, "ZIP") and not member_names:
        raise InputError(f"{path} is not a complete .npz file. Download or save it again.")
    if archive_type:
        raise InputError(
            f"{path} is an archive ({archive_type}). Extract it, and pass the "
            "extracted directory or file."
        )
    raise InputError(
        f"{path} is not a data source. Pass a directory of class directories, a table of labels, "
        "an .npz file, a directory of idx files or tfds:NAME."
    )
