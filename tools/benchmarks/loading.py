"""The table's rows for reading a directory of photos, without a model."""

import itertools
import random
import time
from pathlib import Path

from benchmarks.turns import Job

_FIRST_EPOCH, _LATER_EPOCH = "first epoch, with loading", "a later epoch"
_SIZE, _BATCH = 224, 32


def list_jobs(arguments):
    photos = sorted(path for path in arguments.photos.glob("*/*") if path.suffix == ".jpg")
    sources = {
        f"{len(photos):,} photos": lambda: arguments.photos,
        f"{10 * len(photos):,} photos": lambda: _write_copies(photos, 10, None, arguments.scratch),
        "64 photos of 12 megapixels": lambda: _write_copies(
            random.Random(0).sample(photos, 64), 1, (4032, 3024), arguments.scratch
        ),
    }
    for name, prepare in sources.items():
        rows = {_FIRST_EPOCH: None, _LATER_EPOCH: None}
        peers = (time_keras, time_keras, time_torch, arguments.peer_python)
        job = Job.from_peers(f"`load_data`, {name}", rows, {}, *peers)
        yield job.with_setup(lambda prepare=prepare: {"directory": str(prepare())})


def _write_copies(photos, count, size, scratch):
    """Write `count` copies of each photo, with distinct bytes to avoid duplicate detection."""
    from PIL import Image

    directory = Path(scratch, f"photos-{count}")
    for photo, number in itertools.product(photos, range(count)):
        path = directory / photo.parent.name / f"{number}-{photo.name}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if size:
            Image.open(photo).resize(size).save(path, quality=95)
        else:
            path.write_bytes(photo.read_bytes() + bytes(number))
    return directory


def _time_epochs(load):
    """Return the seconds of the first epoch, including `load`, and of the second."""
    times = [time.perf_counter()]
    datasets = load()
    for _ in range(2):
        for _ in itertools.chain(*datasets):
            pass
        times.append(time.perf_counter())
    return {_FIRST_EPOCH: times[1] - times[0], _LATER_EPOCH: times[2] - times[1]}


def time_keras(use_package, directory):
    from keras.utils import image_dataset_from_directory

    from keras_scaled import load_data

    def load_with_package():
        data = load_data(directory, _SIZE, _BATCH)
        return data.train, data.val

    def load_with_keras():
        split = {"validation_split": 0.1, "subset": "both", "seed": 0}
        return image_dataset_from_directory(directory, image_size=(_SIZE, _SIZE), **split)

    return _time_epochs(load_with_package if use_package else load_with_keras)


def time_torch(directory):
    import timm.data
    import torch

    def load_with_timm():
        transform = timm.data.create_transform(_SIZE, crop_pct=1, crop_mode="squash")
        photos = timm.data.ImageDataset(directory, transform=transform)
        options = {"num_workers": torch.get_num_threads(), "persistent_workers": True}
        return [torch.utils.data.DataLoader(photos, _BATCH, shuffle=True, **options)]

    return _time_epochs(load_with_timm)
