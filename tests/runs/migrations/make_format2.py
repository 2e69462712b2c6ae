"""Write format2.tar.gz. Run it in an empty folder, with the package as it was at 41918d7.

The photos are large enough for later formats to know them by other keys.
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

RECIPE = """
image_size = 8
family = "nin"
unit = "linear"
scaling = { width = 0.04 }
epochs = 2
batch_size = 4
dropout = 0.0
val_fraction = 0.4
"""

noise = np.random.default_rng(0)
for name in ("first", "second"):
    Path("photos", name).mkdir(parents=True)
    for number in range(5):
        bands = Image.fromarray(noise.integers(0, 256, (4, 1, 3), np.uint8))
        bands.resize((1200, 900), Image.NEAREST).save(f"photos/{name}/{number}.png")
Path("tiny.toml").write_text(RECIPE)

run = ks.train("tiny.toml", "photos")
val = run_split(run, "photos", None)
expected = {"run": str(run.path), "val": val.names, "evaluate": evaluate(run, val)}
Path("expected.json").write_text(json.dumps(expected))

results.write_results = lambda *_: 1 / 0
with suppress(ZeroDivisionError):
    ks.train("tiny.toml", "photos", "stopped")

for folder in (run.path / "serving", *Path().rglob("tensorboard")):
    shutil.rmtree(folder)
(run.path / "report.html").unlink()
kept = sorted(Path().iterdir())
with tarfile.open("format2.tar.gz", "w:gz") as archive:
    for path in kept:
        archive.add(path)
