"""Write format1.tar.gz. Run it in an empty folder, with the package as it was at af74163.

The photos are of the kinds that later formats read differently: 14 bits in 16, in clip folders.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
from PIL import Image

import keras_scaled as ks
from keras_scaled.training import inference
from keras_scaled.training.loop import Loop

RECIPE = """
image_size = 8
family = "nin"
unit = "linear"
batch_norm = true
scaling = { width = 0.04 }
epochs = 12
batch_size = 16
learning_rate = 0.02
dropout = 0.0
val_fraction = 0.25

[compare]
seeds = 2
maps = 0
variants = { plain = {} }
"""

noise = np.random.default_rng(0)
for name, pattern in zip(("across", "down"), np.mgrid[:8, :8] % 2, strict=True):
    for number in range(32):
        path = Path("photos", name, f"clip{number % 4}", f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint16(3000 * pattern + noise.integers(0, 13000, (8, 8)))).save(path)
Path("tiny.toml").write_text(RECIPE)

run = ks.train("tiny.toml", "photos")
shutil.rmtree(run.path / "tensorboard", ignore_errors=True)
files = sorted(Path("photos").glob("*/clip0/*"))
expected = {
    "evaluate": inference.evaluate(run, inference.run_split(run, None, None)),
    "predict": list(map(asdict, inference.predict(run, files))),
}

found = ks.compare("tiny.toml", "photos")
expected["compare"] = found.result["variants"]
for path in found.path.glob("trials/*.json"):
    if json.loads(path.read_text())["name"].endswith("seed 1"):
        path.unlink()
for name in ("result.json", "report.html", "trials.csv", "plots/variants.svg"):
    (found.path / name).unlink()

# Two sizes, so that the images are stored at a third. The maps keep the pixels that a trial saw.
sizes = "maps = 2\nvariants = { small = { image_size = 4 }, large = { image_size = 5 } }"
table = f"\ncrop_margin = 2\n[compare]\nseeds = 1\n{sizes}\n"
Path("sizes.toml").write_text(RECIPE.partition("[compare]")[0].replace("= 12", "= 1") + table)
found = ks.compare("sizes.toml", "photos", "sizes")
(small,) = (x for x in found.path.glob("trials/*.npz") if np.load(x)["images"].shape[1] == 4)
expected["pixels"] = {"file": str(small), "images": np.load(small)["images"].tolist()}
for path in list(found.path.rglob("*.*")):
    ours = path.name.startswith(small.name.partition("-")[0])
    if ours or (path.parent.name != "trials" and path.name != "experiment.json"):
        path.unlink()

train = Loop._train
Loop.run = lambda loop: train(loop, 5) or 1 / 0
try:
    ks.train("tiny.toml", "photos", "stopped")
except ZeroDivisionError:
    shutil.rmtree("stopped/tensorboard", ignore_errors=True)
Path("expected.json").write_text(
    json.dumps(
        expected,
    )
)
