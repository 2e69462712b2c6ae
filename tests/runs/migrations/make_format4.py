"""Write format4.tar.gz. Run it in an empty folder, with the package as it was at 4f9ccc7.

Each photo has a resized copy, which later formats keep on the same side of a split.
"""

import json
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

import keras_scaled as ks
from keras_scaled.runs.evaluate import evaluate, run_split
from keras_scaled.training import results

noise = np.random.default_rng(0)
for name in ("first", "second"):
    Path("photos", name).mkdir(parents=True)
    for number in range(4):
        picture = Image.fromarray(noise.integers(0, 256, (14, 14, 3), np.uint8))
        for side in (48, 64):
            picture.resize((side, side)).save(f"photos/{name}/{number}-{side}.jpg")
Path("tiny.toml").write_text(
    'image_size = 8\nfamily = "nin"\nunit = "linear"\nscaling = { width = 0.04 }\n'
    "epochs = 2\nbatch_size = 4\nval_fraction = 0.4\n"
)

run = ks.train("tiny.toml", "photos")
val = run_split(run, "photos", None)
expected = {"run": str(run.path), "val": val.names, "evaluate": evaluate(run, val)}
Path("expected.json").write_text(json.dumps(expected))
results.write_results = lambda *_: 1 / 0
with suppress(ZeroDivisionError):
    ks.train("tiny.toml", "photos", "stopped")

for unneeded in (run.path / "serving", *Path().rglob("tensorboard")):
    shutil.rmtree(unneeded)
(run.path / "report.html").unlink()
kept = sorted(Path().iterdir())
with tarfile.open("format4.tar.gz", "w:gz") as archive:
    for path in kept:
        archive.add(path)
