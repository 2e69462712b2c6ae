"""`ks.predict` and `ks.embed`: inference with a finished run, without TensorFlow."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from keras_scaled.data.decode.inputs import ImageInput, iterate_inputs
from keras_scaled.data.decode.opening import UnreadableImageError
from keras_scaled.data.decode.preparing import prepare_array
from keras_scaled.errors import InputError
from keras_scaled.formats import LABEL_SEPARATOR
from keras_scaled.runs.dynamic_batcher import DynamicBatcher, Outputs
from keras_scaled.runs.litert_cache import load_litert_model
from keras_scaled.runs.metadata import read_run_metadata
from keras_scaled.runs.run import Run, cache_per_run
from keras_scaled.storage import Location
from keras_scaled.tasks.factory import restore_task
from keras_scaled.validation import check_count


class RankedLabel(TypedDict):
    label: str
    score: float


class Prediction(TypedDict):
    file: str | None
    label: str
    score: float
    sure: bool | None
    top: list[RankedLabel]
    # Multi-label only. `label` then joins `labels`, and `score` is the highest score.
    labels: NotRequired[list[str]]
    scores: NotRequired[dict[str, float]]


def predict(run: Location, images: Any, top: int = 1) -> list[Prediction]:
    """Classify images. The model is cached for the next call.

    Args:
        run: a run, or its directory.
        images: a path, a directory, a file's bytes, a Pillow image, an array of one image or of
            several, or a list of any of these.
        top: how many classes to list under `top`.

    Returns:
        For each image its `file`, `label` and `score`; `sure`, which is false for a low-confidence
        or out-of-distribution image; and `top`, the most probable labels with their scores.
    """
    model, top = load_classifier(run), check_count("top", top)
    return [
        model.make_prediction(file, outputs, top)
        for file, outputs in _iterate_outputs(model, images)
    ]


def embed(run: Location, images: Any) -> np.ndarray:
    """Return the classifier's pooled input features, as float32 `[images, features]`.

    Args:
        run: a run, or its directory.
        images: as in `predict`.
    """
    model = load_classifier(run)
    if rows := [outputs["features"] for _, outputs in _iterate_outputs(model, images)]:
        return np.stack(rows)
    return embed(run, np.zeros(model.data_config.size, np.uint8))[:0]


class Classifier:
    """A run's LiteRT model, with the preprocessing that it was trained with."""

    def __init__(self, run: Run) -> None:
        self.run, self.data_config = run, read_run_metadata(run).data_config
        self.task = restore_task(len(run.class_names), run.thresholds)
        self.batcher = DynamicBatcher(load_litert_model(run), self.data_config.size)

    def preprocess_image(self, pixels: np.ndarray) -> np.ndarray:
        """Crop and resize a decoded image, and convert grayscale to RGB."""
        config = self.data_config
        image = prepare_array(pixels, config.size, config.crop, config.interpolation)
        return image if image.shape[2] == 3 else image.repeat(3, 2)

    def submit(self, load_image: Callable[[], np.ndarray]) -> Future[Outputs]:
        """Queue an image. A worker thread calls `load_image` and preprocesses its result."""
        return self.batcher.submit(lambda: self.preprocess_image(load_image()))

    def submit_all(
        self, images: Iterable[ImageInput]
    ) -> Iterator[tuple[str | None, Future[Outputs]]]:
        """Yield (file, future) in order, prefetching enough images to keep all cores busy."""
        pending = deque[tuple[str | None, Future[Outputs]]]()
        for file, load_image in images:
            pending.append((file, self.submit(load_image)))
            if len(pending) > 4 * self.batcher.worker_count * self.batcher.batch_size:
                yield pending.popleft()
        yield from pending

    def predict_files(self, files: Iterable[Path], top: int) -> Iterator[Prediction | InputError]:
        """Yield each image's prediction, or an InputError if it cannot be read."""
        for file, future in self.submit_all(iterate_inputs(files, self.data_config)):
            error = future.exception()
            yield (
                error
                if isinstance(error, InputError)
                else self.make_prediction(file, future.result(), top)
            )

    def make_prediction(self, file: str | None, outputs: Outputs, top: int = 1) -> Prediction:
        """Convert the `outputs` for one image to a `Prediction` with `top` ranked classes."""
        scores, names = outputs["scores"], self.run.class_names
        labels = [names[index] for index in self.select_classes(scores)]
        order = np.argsort(-scores, kind="stable")[:top].tolist()
        prediction = Prediction(
            file=file,
            label=LABEL_SEPARATOR.join(labels),
            score=float(scores.max()),
            sure=bool(outputs["sure"][0] > 0.5) if "sure" in outputs else None,
            top=[RankedLabel(label=names[index], score=float(scores[index])) for index in order],
        )
        if self.task.multi_label:
            prediction["labels"] = labels
            prediction["scores"] = dict(zip(names, scores.tolist(), strict=True))
        return prediction

    def select_classes(self, scores: np.ndarray) -> list[int]:
        """Return the predicted class indices for one image's `scores`."""
        return self.task.get_class_indices(self.task.predict_labels(scores))


load_classifier = cache_per_run(Classifier)


def _iterate_outputs(model: Classifier, images: Any) -> Iterator[tuple[str | None, Outputs]]:
    """Yield (file, outputs) for each image, and raise InputError at the first unreadable one."""
    for index, (file, future) in enumerate(
        model.submit_all(iterate_inputs(images, model.data_config))
    ):
        if file is None and isinstance(error := future.exception(), UnreadableImageError):
            raise InputError(f"Cannot read image {index}: {error.reason}.")
        yield file, future.result()
