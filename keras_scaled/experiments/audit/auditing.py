"""`ks.audit`: detect problems in a data source without modifying it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.sources.dispatch import open_source, split_options
from keras_scaled.data.sources.examples import ArrayExamples, Examples
from keras_scaled.data.sources.groups import normalize_group
from keras_scaled.errors import InputError
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.formats import AUDIT
from keras_scaled.runs.directory import lock_directory, read_marker
from keras_scaled.storage import Location, to_path_string
from keras_scaled.tasks.factory import create_task

if TYPE_CHECKING:
    from keras_scaled.experiments.audit.report import AuditData

IMAGE_SIZE, SMALL_IMAGE_SIZE = 224, 128
"""The network's input size. Arrays of at most half `SMALL_IMAGE_SIZE` use the smaller one."""


def audit(source: Location, out: Location | None = None) -> ExperimentResult:
    """List likely wrong labels, duplicates, leaks between splits, outliers and unreadable files.

    Args:
        source: as in `load_data`. It is not modified.
        out: a new or empty directory outside the source, or that of an earlier audit. By default
            `runs/NAME-audit-HASH`.

    Returns:
        The result, with its `.answer`, `.result` and `.path`. That directory has `audit.csv` and
        `report.html`.
    """
    config = DataConfig(IMAGE_SIZE, skip_unreadable=True)
    examples = open_source(source, config)
    root = Path(split_options(source)[0]).expanduser()
    if not isinstance(examples, Examples):
        raise InputError(f"{source} is so large that it is streamed, and cannot be audited.")
    name = root.resolve().stem.replace(":", "-")
    directory = Path(out or f"runs/{name}-audit-{examples.fingerprint[:8]}").expanduser()
    if root.is_dir() and directory.resolve().is_relative_to(root.resolve()):
        raise InputError(
            f"{directory} lies in the source, which is never changed: pass another --out."
        )
    read_marker(directory, AUDIT)
    if (
        isinstance(examples, ArrayExamples)
        and 2 * max(examples.images.shape[1:3]) <= SMALL_IMAGE_SIZE
    ):
        config = replace(config, image_size=SMALL_IMAGE_SIZE)

    from keras_scaled.experiments.audit.report import create_audit_result

    with lock_directory(directory):
        result = replace(create_audit_result(_run_detectors(examples, config)), path=directory)
        AUDIT.write(directory, {"source": to_path_string(source)})
        result.write()
    return result


def _run_detectors(examples: Examples, config: DataConfig) -> "AuditData":
    """Decode `examples`, extract their features, and run every detector."""
    from keras_scaled.data.decoded_images import DecodedImages
    from keras_scaled.data.records import NO_KEYS
    from keras_scaled.data.splits.grouping import merge_keys
    from keras_scaled.experiments.audit import detectors
    from keras_scaled.experiments.audit.features import build_feature_extractor, extract_features
    from keras_scaled.experiments.audit.report import SPLITS, AuditData

    network = build_feature_extractor(config.size[0])  # first, since its download may fail
    decoded = DecodedImages(examples, examples.parts, config, NO_KEYS, sign_images=True)
    parts = decoded.filter_readable(examples.parts)
    indices = np.concatenate(list(parts.values()))
    if len(indices) < 2:
        raise InputError("An audit needs at least two images that can be read.")
    splits = np.concatenate([np.full(len(x), SPLITS.index(name)) for name, x in parts.items()])
    images = decoded.create_split(indices, examples.labels, training=False)
    keys = decoded.keys[indices]
    pairs, similarity = decoded.find_near_duplicates()
    rows = np.zeros(len(examples.labels), np.intp)
    rows[indices] = range(len(indices))
    pairs, features = rows[pairs], extract_features(network, images)

    task = create_task(examples)
    problems = [
        *detectors.find_label_errors(task, features, images.labels),
        *detectors.find_duplicates(keys, pairs, similarity, splits),
        *detectors.find_outliers(features, merge_keys(keys, *keys[pairs.T])),
    ]
    for names in examples.groups.values():
        problems += detectors.find_group_leaks([normalize_group(names[i]) for i in indices], splits)
    unreadable = {examples.names[i]: reason for i, reason in sorted(decoded.unreadable.items())}
    unreadable |= {name: f"not there ({location})" for name, location in examples.missing.items()}
    class_names = examples.class_names
    return AuditData(images, splits, task, class_names, problems, unreadable, examples.notices)
