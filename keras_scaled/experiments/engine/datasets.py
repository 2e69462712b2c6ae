"""Dataset metadata that an experiment needs before any image is decoded."""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from keras_scaled.data.decode.opening import UnreadableImageError, count_pixels
from keras_scaled.data.sources.dispatch import open_source, split_options
from keras_scaled.data.sources.examples import ArrayExamples, FileExamples
from keras_scaled.data.sources.unlabeled import (
    compute_directory_fingerprint,
    compute_rows_fingerprint,
)
from keras_scaled.errors import InputError
from keras_scaled.recipe.files import resolve_paths
from keras_scaled.recipe.schema import Recipe
from keras_scaled.storage import Location, to_path_string

_MAX_SAMPLED_HEADERS = 100


@dataclass(frozen=True)
class DatasetInfo:
    """A data source's identity, class count and typical image size."""

    name: str
    source: str
    fingerprint: str
    class_count: int
    has_test: bool
    image_size: int | None  # square root of the median image area; None if the source is streamed
    unlabeled_rows: str = ""  # a fingerprint of the images in table rows with no label


def inspect_data(recipe: Recipe, data: Location | None) -> DatasetInfo:
    """Return the metadata of the source `data`, or of `recipe.data` if `data` is None."""
    if data is not None:
        recipe = recipe.model_copy(update={"data": to_path_string(data)})
    if not recipe.data:
        raise InputError("The recipe names no data: pass --data=SOURCE.")
    compute_directory_fingerprint.cache_clear()
    source = resolve_paths(recipe).data
    opened = open_source(source, recipe.data_config)
    areas = []
    if isinstance(opened, ArrayExamples):
        areas.append(math.prod(opened.images.shape[1:3]))
    elif isinstance(opened, FileExamples):
        for file in opened.images[:: len(opened.images) // _MAX_SAMPLED_HEADERS + 1]:
            with suppress(UnreadableImageError):  # reported when the data is loaded
                areas.append(count_pixels(file))
    base_source, subset = split_options(source)
    return DatasetInfo(
        name=Path(base_source).name.removesuffix(".npz").removeprefix("tfds:") + subset,
        source=source,
        fingerprint=opened.fingerprint,
        class_count=len(opened.class_names),
        has_test="test" in opened.parts,
        image_size=round(math.sqrt(statistics.median(areas))) if areas else None,
        unlabeled_rows=compute_rows_fingerprint(opened, recipe.data_config.seed)
        if isinstance(opened, FileExamples)
        else "",
    )


def get_resolution_notes(data: DatasetInfo, min_size: int, max_size: int) -> list[str]:
    """Return a note if `max_size` exceeds the images' size, so that they are only upsampled."""
    if data.image_size is None or max_size <= max(data.image_size, min_size):
        return []
    is_upsampled = data.image_size <= min_size
    subject = "any resolution above the baseline's" if is_upsampled else "a higher resolution"
    sizes = f"about {data.image_size} px and the networks take {min_size} to {max_size} px"
    return [f"The images are {sizes}, so {subject} adds computation but no detail."]
