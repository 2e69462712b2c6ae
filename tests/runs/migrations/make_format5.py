"""Write format5.tar.gz. Run it in an empty directory, with the package as it was at f571791.

Later formats split both sources differently: they find the table's groups and test rows, keep a
patient's directories together across classes, link mirrored copies, and leave out `no_label`.
"""

import json
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import keras_scaled as ks
from keras_scaled.runs.evaluate import evaluate, run_split
from keras_scaled.training import results

SOURCES = {"directories": "photos", "table": "study/labels.csv"}

random = np.random.default_rng(0)
rows = ["file,label,set,patient_nr"]
for index in range(24):
    picture = Image.fromarray(random.integers(0, 256, (12, 12, 3), np.uint8)).resize((32, 32))
    class_name = ("first", "second", "no_label")[index % 3]
    directory = Path("photos", class_name, f"patient{index // 6 + index % 3}")
    for path in (directory, Path("study")):
        path.mkdir(parents=True, exist_ok=True)
        picture.save(path / f"{index}.jpg")
    ImageOps.mirror(picture).save(f"study/{index + 24}.jpg")
    for number in (index, index + 24):
        rows.append(f"{number}.jpg,{'ab'[index % 2]},{'test' * (index > 19)},{index // 4}")
Path("study/labels.csv").write_text("\n".join(rows))
Path("tiny.toml").write_text(
    'image_size = 8\nfamily = "nin"\nunit = "linear"\nscaling = { width = 0.04 }\n'
    "epochs = 2\nbatch_size = 4\nval_fraction = 0.3\n"
    "[compare]\nseeds = 2\nmaps = 4\nvariants = { plain = {} }\n"
)

expected = {}
for name, source in SOURCES.items():
    run = ks.train("tiny.toml", source, f"finished-{name}")
    val = run_split(run, source, None)
    expected[name] = {"source": source, "val": val.names, "evaluate": evaluate(run, source)}
    shutil.rmtree(run.path / "serving")
    (run.path / "report.html").unlink()

# The maps keep validation images, which show the split of the trial that is deleted.
comparison = ks.compare("tiny.toml", SOURCES["table"], "comparison")
maps = sorted(comparison.path.glob("trials/*.npz"))[0]
expected["maps"] = {"file": str(maps), "images": np.load(maps)["images"].tolist()}
for path in list(comparison.path.rglob("*.*")):
    is_deleted_trial = path.name.startswith(maps.name.partition("-")[0])
    if is_deleted_trial or (path.parent.name != "trials" and path.name != "experiment.json"):
        path.unlink()
Path("expected.json").write_text(json.dumps(expected))

results.write_results = lambda *_: 1 / 0
for name, source in SOURCES.items():
    with suppress(ZeroDivisionError):
        ks.train("tiny.toml", source, f"stopped-{name}")

for directory in list(Path().rglob("tensorboard")):
    shutil.rmtree(directory)
paths = sorted(Path().iterdir())
with tarfile.open("format5.tar.gz", "w:gz") as archive:
    for path in paths:
        archive.add(path)
