"""Write the archive named by the argument, with a finished `pick`. Run it in an empty directory.

pick1.tar.gz is from the package at 2eb6fda, pick2.tar.gz from 8cb955c, and pick3.tar.gz from
1a082e2.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np

import keras_scaled as ks

labels = np.arange(40) % 2
pixels = np.random.default_rng(0).integers(0, 156, (40, 8, 8, 3)) + 99 * labels[:, None, None, None]
np.savez("images.npz", x_train=pixels.astype(np.uint8), y_train=labels)
ks.ResNet(20, scaling=ks.Scaling(0.3, 0.1), classes=2).save_weights("start.weights.h5")
options = {"family": "resnet", "depth": 20, "weights": "start.weights.h5", "epochs": 1}
options |= {"macs": 1e7, "out": "picked"}
result = ks.pick("images.npz", **options)
Path("expected.json").write_text(json.dumps({"options": options, "result": result.result}))
for directory in [*Path("picked").glob("trials/*/"), Path("picked/best/serving")]:
    shutil.rmtree(directory)
with tarfile.open(sys.argv[1], "w:gz") as archive:
    for name in ("images.npz", "start.weights.h5", "expected.json", "picked"):
        archive.add(name)
