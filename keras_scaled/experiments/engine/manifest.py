"""Rewrite an experiment's output files without overwriting the user's edits."""

from collections.abc import Mapping
from pathlib import Path

from keras_scaled.formats import OUTPUT_MANIFEST
from keras_scaled.messages import warn
from keras_scaled.runs.migrations.format1 import infer_ledger
from keras_scaled.storage import encode_utf8, find_unused_path, hash_content, write_text


def write_output_files(directory: Path, files: Mapping[str, str]) -> None:
    """Write `files`, replacing or deleting only unedited files from earlier calls.

    The manifest lists the digests of all content written under each file name.
    """
    manifest = _read_manifest(directory, files)

    def is_unedited(name: str) -> bool:
        path = directory / name
        return not path.exists() or hash_content(path) in manifest.get(name, ())

    targets = {}
    for name, text in files.items():
        new_digest, path = hash_content(encode_utf8(text)), directory / name
        digests = manifest.setdefault(name, [])
        has_changed = digests[-1:] != [new_digest]
        digests += [new_digest] * has_changed
        if is_unedited(name):
            targets[path] = text
        elif has_changed:
            new_path = find_unused_path(path.parent, f"{path.stem}-new", path.suffix)
            warn("%s was edited, so it stays. The new one is %s.", path, new_path.name)
            targets[new_path] = text
    # The manifest is written first, so that after a crash it covers every file written.
    OUTPUT_MANIFEST.write(directory, {"files": manifest})
    for name in filter(is_unedited, manifest.keys() - files.keys()):
        if (directory / name).resolve().is_relative_to(directory.resolve()):
            (directory / name).unlink(missing_ok=True)
    for path, text in targets.items():
        path.parent.mkdir(exist_ok=True)
        write_text(path, text)


def _read_manifest(directory: Path, files: Mapping[str, str]) -> dict[str, list[str]]:
    if (directory / OUTPUT_MANIFEST.file).exists():
        return OUTPUT_MANIFEST.read(directory)["files"]
    return infer_ledger(directory, files)
