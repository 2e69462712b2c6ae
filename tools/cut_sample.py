"""Extract the bundled sample from Fashion-MNIST (`apt-get install dataset-fashion-mnist`).

Usage: python tools/cut_sample.py [IDX_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np

from keras_scaled.data.config import DataConfig
from keras_scaled.data.sources.arrays import read_idx
from keras_scaled.data.sources.dispatch import SAMPLE_FILE

DEBIAN_DIRECTORY = "/usr/share/datasets/fashion-mnist"
PER_CLASS = {"train": 600, "test": 100}
CLASS_NAMES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def main(directory: str = DEBIAN_DIRECTORY) -> None:
    dataset = read_idx(Path(directory), DataConfig())
    arrays = {"class_names": np.array(CLASS_NAMES)}
    for split, count in PER_CLASS.items():
        indices = dataset.parts[split]
        labels = dataset.labels[indices]
        by_class = [indices[labels == label][:count] for label in range(len(CLASS_NAMES))]
        selected = np.sort(np.concatenate(by_class))
        arrays[f"x_{split}"] = dataset.images[selected, :, :, 0]
        arrays[f"y_{split}"] = dataset.labels[selected].astype(np.uint8)
    np.savez_compressed(SAMPLE_FILE, **arrays)
    print(f"{SAMPLE_FILE}: {SAMPLE_FILE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
