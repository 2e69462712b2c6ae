"""Write format3.tar.gz. Run it in an empty directory, with the package as it was at 2eabd6f.

Each class holds out its own clips, which later formats hold out together with their namesakes.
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

random = np.random.default_rng(0)
for index in range(30):
    path = Path("photos", "ab"[index % 2], f"clip{index // 6 + index % 2}", f"{index}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(path)
Path("tiny.toml").write_text(
    'image_size = 8\nfamily = "nin"\nunit = "linear"\nscaling = { width = 0.04 }\n'
    "epochs = 2\nbatch_size = 4\nval_fraction = 0.3\n"
    "[compare]\nseeds = 2\nmaps = 4\nvariants = { plain = {} }\n"
)

run = ks.train("tiny.toml", "photos", "finished-directories")
val = run_split(run, "photos", None)
expected = {"directories": {"source": "photos", "val": val.names, "evaluate": evaluate(run, val)}}
shutil.rmtree(run.path / "serving")
(run.path / "report.html").unlink()

# The maps keep validation images, which show the split of the trial that is deleted.
comparison = ks.compare("tiny.toml", "photos", "comparison")
maps = sorted(comparison.path.glob("trials/*.npz"))[0]
expected["maps"] = {"file": str(maps), "images": np.load(maps)["images"].tolist()}
for path in list(comparison.path.rglob("*.*")):
    is_deleted_trial = path.name.startswith(maps.name.partition("-")[0])
    if is_deleted_trial or (path.parent.name != "trials" and path.name != "experiment.json"):
        path.unlink()
Path("expected.json").write_text(json.dumps(expected))

results.write_results = lambda *_: 1 / 0
with suppress(ZeroDivisionError):
    ks.train("tiny.toml", "photos", "stopped-directories")

for directory in list(Path().rglob("tensorboard")):
    shutil.rmtree(directory)
paths = sorted(Path().iterdir())
with tarfile.open("format3.tar.gz", "w:gz") as archive:
    for path in paths:
        archive.add(path)
