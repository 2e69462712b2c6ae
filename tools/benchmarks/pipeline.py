"""The streamed training pipeline: images per CPU-second, and peak memory."""

import argparse
import io
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import keras_scaled as ks

SIDE, SIZE, IMAGE_COUNT = 224, (500, 375), 256


def write_records(photos: Path, file: Path) -> None:
    """Write a TFRecord of JPEGs of ImageNet's typical size, about 110 kB each."""
    import tensorflow as tf

    from keras_scaled.data.decode.listing import find_images

    files = list(find_images([photos]))[:IMAGE_COUNT]
    random = np.random.default_rng(0)
    with tf.io.TFRecordWriter(str(file)) as writer:
        for index in range(IMAGE_COUNT):
            pixels = np.asarray(Image.open(files[index % len(files)]).convert("RGB").resize(SIZE))
            noisy = (pixels + random.normal(0, 4, pixels.shape)).clip(0, 255).astype("uint8")
            Image.fromarray(noisy).save(content := io.BytesIO(), "JPEG", quality=95)
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(content.getvalue())
            example.features.feature["label"].int64_list.value.append(index % 10)
            writer.write(example.SerializeToString())


def build_pipeline(file: str, batch: int, randaugment: int = 0) -> Any:
    """Return this package's training pipeline on the records in `file`."""
    import tensorflow as tf

    from keras_scaled.data.batches import training_batches
    from keras_scaled.data.config import Augmentation, DataConfig
    from keras_scaled.data.sources.streams import RecordRanges, StreamedSource, StreamedSplit
    from keras_scaled.data.sources.tfds import _create_parser

    pieces = RecordRanges([file] * 64, [0] * 64, [IMAGE_COUNT] * 64)
    source = StreamedSource(
        list("0123456789"), {}, _create_parser("image", "label"), "", DataConfig(SIDE)
    )
    augmentation = Augmentation(crop="resized", flip=True, randaugment=randaugment)
    order = {"seed": 0, "start": 0, "stop": 10**4, "dtype": tf.uint8}
    split = StreamedSplit("train", pieces, source)
    return training_batches(split, size=SIDE, batch_size=batch, augmentation=augmentation, **order)


def build_baseline(file: str, batch: int) -> Any:
    """Return the standard TensorFlow ImageNet pipeline: an Inception crop and a flip."""
    import tensorflow as tf

    def parse_record(record: tf.Tensor) -> Any:
        dtypes = {"image": tf.string, "label": tf.int64}
        features = {key: tf.io.FixedLenFeature([], dtype) for key, dtype in dtypes.items()}
        example = tf.io.parse_single_example(record, features)
        corner, sides, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(example["image"]),
            tf.zeros((0, 0, 4)),
            min_object_covered=0,
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([corner[:2], sides[:2]], 0)
        image = tf.image.decode_and_crop_jpeg(example["image"], window, 3)
        image = tf.image.random_flip_left_right(tf.image.resize(image, (SIDE, SIDE)))
        return image, example["label"]

    records = tf.data.TFRecordDataset(file).repeat().shuffle(2048)
    return records.map(parse_record, tf.data.AUTOTUNE).batch(batch).prefetch(2)


def measure_peak_memory(file: str, batch: int) -> float:
    """Return the peak memory in GB with 16 threads, once every prefetch buffer is full."""
    from keras_scaled.data import batches

    batches.get_cpu_count = lambda: 16
    dataset = build_pipeline(file, batch, randaugment=2)
    options = __import__("tensorflow").data.Options()
    options.threading.private_threadpool_size = 16
    reader = iter(dataset.with_options(options))
    retained = [next(reader) for _ in range(2)]
    while True:
        before = time.process_time()
        time.sleep(2)
        if time.process_time() - before < 0.1 and retained:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="a directory of photos")


def run_suite(options: argparse.Namespace) -> None:
    ks.tune_process()  # as the command line does, for both pipelines
    with tempfile.TemporaryDirectory() as directory:
        write_records(options.data, Path(file := f"{directory}/records"))
        builders = {"keras_scaled": build_pipeline, "baseline": build_baseline}
        readers = {name: iter(build(file, 128)) for name, build in builders.items()}
        rates: dict[str, list[float]] = {name: [] for name in readers}
        for _ in range(options.rounds + 1):
            for name, reader in readers.items():
                start = time.process_time()
                for _ in range(10):
                    next(reader)
                time.sleep(1.5)  # to count the CPU time of prefetching
                rates[name].append(1280 / (time.process_time() - start))
        for name, (_, *values) in rates.items():
            limits = f"{min(values):.0f} to {max(values):.0f}"
            print(f"{name}: {statistics.median(values):.0f} images per CPU-second ({limits})")
        for batch in (512, 2048):
            output = subprocess.check_output([sys.executable, __file__, file, str(batch)])
            print(f"Peak memory at batch {batch}: {json.loads(output):.2f} GB")


if __name__ == "__main__":
    ks.tune_process()
    print(measure_peak_memory(sys.argv[1], int(sys.argv[2])))
