"""Check every code block, link and API name in the README and docs/.

A page's blocks run in order, in a directory of small fixture files, with `ks` and a small `model`
predefined. Slow operations are mocked at their entry points (see `mock_slow_operations`), so the
real code still validates their arguments. Other programs' commands get only a syntax check.
"""

import ast
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partialmethod
from itertools import dropwhile
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_scaled as ks
from keras_scaled.cli.main import main
from keras_scaled.data.config import DataConfig
from keras_scaled.data.sources.arrays import read_npz
from keras_scaled.experiments.engine.directory import write_record
from keras_scaled.recipe.files import EXPERIMENT_TABLES, read_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


class SlowOperationSkipped(BaseException):
    """Raised when a code block reaches a download, an experiment's trials or a server."""


def skip_slow_operation(*_, **__):
    raise SlowOperationSkipped


def write_winner_recipe(experiment):
    """Write the files that later code blocks read, instead of running the trials."""
    write_record(experiment.plan, experiment.directory, experiment._store.migration)
    shutil.copy("my-recipe.toml", experiment.directory / "winner.toml")
    raise SlowOperationSkipped


@pytest.fixture(scope="module")
def model():
    scaling = ks.Scaling(depth=0.1, width=0.1)
    return ks.EfficientNet(scaling=scaling, input_shape=(32, 32, 3), classes=2)


@pytest.fixture(scope="module")
def sample_run(tmp_path_factory, stripes, tiny_recipe, model):
    """Return a small run, in a directory with the other files that the code blocks read."""
    root = tmp_path_factory.mktemp("docs")
    data = np.load(stripes)
    for name in ("photos/0", "photos/1", "photos/2", "runs/flowers"):
        (root / name).mkdir(parents=True)
    for index, image in enumerate(data["x_train"][:6]):
        Image.fromarray(image).save(root / f"photos/{data['y_train'][index]}/{index}.jpg")
    rows = (f"{file.name},{file.parent.name}\n" for file in root.glob("photos/*/*"))
    (root / "labels.csv").write_text("file,label\n" + "".join(rows))
    for name in ("photo.jpg", "new-photo.jpg"):
        shutil.copy(root / "photos/0/0.jpg", root / name)
    shutil.copy(tiny_recipe, root / "my-recipe.toml")
    images = np.random.default_rng(0).integers(0, 256, (400, 8, 8, 3), np.uint8)
    np.savez(root / "tfds.npz", x_train=images, y_train=np.arange(400) % 100)
    for classes in (10, 100):
        labels = np.arange(400) % classes
        np.savez(root / f"cifar{classes}_subset.npz", x_train=images, y_train=labels)
    shutil.copytree(root / "photos", root / "fashion-mnist")
    rows = (f"net{n},{20 + n},{5 + n % 4}\n" for n in range(8))
    (root / "errors.csv").write_text("network,ImageNet,Flowers\n" + "".join(rows))
    model.save(root / "runs/flowers/model.keras")
    return ks.train(tiny_recipe, out=root / "run", epochs=1)


@pytest.fixture
def mock_slow_operations(sample_run, tmp_path, monkeypatch, undisturbed):
    monkeypatch.chdir(shutil.copytree(sample_run.path.parent, tmp_path / "work"))
    single_step_options = {"epochs": 1, "steps_per_epoch": 1, "validation_steps": 1}
    fit = keras.Model.fit
    for target, replacement in {
        # A recipe is parsed and validated, and returns the small run. `fit` runs one eager step.
        "keras_scaled.training.train.run_recipe": lambda *_: sample_run,
        "keras.Model.fit": lambda *arguments, **options: fit(
            *arguments, **options | single_step_options
        ),
        "keras.Model.compile": partialmethod(keras.Model.compile, run_eagerly=True),
        "keras_scaled.data.sources.tfds.read_tfds": lambda *_: read_npz(
            Path("tfds.npz"), DataConfig()
        ),
        "keras_scaled.models.weights.timm.fetch_checkpoint": skip_slow_operation,
        "keras_scaled.experiments.engine.experiment.Experiment.run": write_winner_recipe,
        "keras_scaled.experiments.budget.print_status": skip_slow_operation,  # after one export
        "aiohttp.web.run_app": skip_slow_operation,
        "grpc.insecure_channel": skip_slow_operation,
    }.items():
        monkeypatch.setattr(target, replacement)
    monkeypatch.setattr(
        socket.socket,
        "connect",
        lambda *_: pytest.fail("The code block opened a network connection."),
    )


def run_python(code, page, namespace):
    """Run `code` statement by statement, skipping slow ones and those that depend on them."""
    undefined_names = set()
    for statement in ast.parse(code).body:
        try:
            exec(compile(ast.Module([statement], []), page, "exec"), namespace)
        except (SlowOperationSkipped, NameError) as error:
            if isinstance(error, NameError) and error.name not in undefined_names:
                raise
            name_nodes = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            undefined_names |= {node.id for node in name_nodes if isinstance(node.ctx, ast.Store)}


def run_shell(code):
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)
    for line in code.replace("\\\n", " ").splitlines():
        tokens = shlex.split(line, comments=True)
        match list(dropwhile(re.compile(r"\w+=|python$").match, tokens)):
            case ["keras-scaled", *arguments]:
                with suppress(SlowOperationSkipped):
                    assert main(arguments) == 0, line
            case [tool, *arguments] if tool.startswith("tools/"):
                command = [sys.executable, ROOT / tool, *arguments, "--help"]
                assert find_flags(line) <= find_flags(subprocess.check_output(command, text=True))
            case ["make", *targets]:
                subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True)


def run_toml(code):
    Path("block.toml").write_text(code)
    for command in (
        "train",
        *(name for name in EXPERIMENT_TABLES if read_table("block.toml", name)),
    ):
        run_shell(f"keras-scaled {command} block.toml --data=photos/")


def find_flags(text):
    return set(re.findall(r"--[a-z][\w-]*", text))


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return CODE_BLOCK.sub("", page.read_text())


def run_code_blocks(page, namespace):
    """Run the code blocks of `page` in order. Python blocks share `namespace`."""
    text = page.read_text()
    assert text.count("```") == 2 * len(CODE_BLOCK.findall(text)), (
        "A block is indented or unclosed."
    )
    for block in CODE_BLOCK.finditer(text):
        # Pad with blank lines, so that a traceback has the page's line numbers.
        code = "\n" * text.count("\n", 0, block.start(2)) + block[2]
        match block[1]:
            case "python":
                run_python(code, page, namespace)
            case "sh":
                run_shell(code)
            case "toml":
                run_toml(code)
            case language:
                assert language in ("text", "json"), f"Unknown code block language: {block[2]}"


@pytest.mark.parametrize("page", sorted({*PAGES} - {TUTORIAL}), ids=lambda page: page.stem)
def test_code_blocks_run(page, model, mock_slow_operations):
    run_code_blocks(page, {"ks": ks, "model": model})


@pytest.mark.usefixtures("synthetic_checkpoints")
def test_tutorial_runs_end_to_end(tmp_path, monkeypatch, capsys, undisturbed):
    monkeypatch.chdir(tmp_path)
    run_code_blocks(TUTORIAL, namespace := {})
    label = namespace["answer"]["label"][0].numpy().decode()
    assert f"{label}  new-shoe.png" in capsys.readouterr().out
    # The checkpoint holds random weights. Chance is 1 in 3, on 30 validation images.
    assert ks.train("shoe-run/recipe.toml", out="shoe-run").val_accuracy > 0.55
    assert all(map(Path.exists, map(Path, ("explained/new-shoe.png", "shoes.tflite"))))


@parametrize_pages
def test_documented_names_flags_and_extras_exist(page, capsys):
    text = page.read_text()
    assert set(re.findall(r"\bks\.(\w+)", text)) <= set(ks.__all__)
    for extra in re.findall(r'pip install "\.\[(\w+)\]"', text):
        assert f"\n{extra} =\n" in (ROOT / "setup.cfg").read_text()
    for command, arguments in re.findall(r"`keras-scaled ([a-z]+)([^`]*)`", text):
        assert main([command, "--help"]) == 0
        assert find_flags(arguments) <= find_flags(capsys.readouterr().out)


@parametrize_pages
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(target).lower(), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            }
