"""A run or a trial identifies its unlabeled images by their content, and keeps them on resume."""

import pytest

import keras_scaled as ks
from keras_scaled.cli.main import main
from keras_scaled.data.sources.dispatch import open_source
from keras_scaled.experiments.engine.datasets import inspect_data
from keras_scaled.experiments.engine.trial_run import TrialRunner
from keras_scaled.experiments.engine.trial_store import Trial, TrialStore
from keras_scaled.formats import CHECKPOINT
from keras_scaled.runs.migrations.source import restore_source
from keras_scaled.runs.splits import load_splits
from keras_scaled.runs.start import locate_run, record_start
from keras_scaled.tasks.factory import create_task
from keras_scaled.training.results import create_metadata
from keras_scaled.training.train import resolve_recipe


@pytest.fixture
def table(tmp_path, scene, monkeypatch):
    """A table of 8 labeled images in the working directory, beside a directory "pool" of 2 more."""
    monkeypatch.chdir(tmp_path)
    for seed in range(10):
        (directory := tmp_path / ("source" if seed < 8 else "pool")).mkdir(exist_ok=True)
        scene(seed).save(directory / f"{seed}.png")
    path = tmp_path / "source/labels.csv"
    path.write_text("file,label\n" + "".join(f"{x}.png,{'ab'[x % 2]}\n" for x in range(8)))
    return path


@pytest.fixture
def create_recipe(tiny_recipe, table):
    return lambda **keys: resolve_recipe(tiny_recipe, table, {"teacher": "imagenet"} | keys)


@pytest.fixture
def add_row(table, scene):
    def add(seed):
        scene(seed).save(table.parent / f"{seed}.png")
        table.write_text(f"{table.read_text()}{seed}.png,\n")

    return add


def start_run(recipe, out=None):
    """Start or resume a run without training, and return its directory and data."""
    directory, source, fingerprint, _ = locate_run(recipe, "tiny", out)
    data = load_splits(recipe, source)
    directory.mkdir(parents=True, exist_ok=True)
    metadata = create_metadata(recipe, data, create_task(data))
    record_start(directory, recipe, fingerprint, metadata, data.manifest)
    (directory / CHECKPOINT.file).touch()
    return directory, data


def test_moved_directory_resumes_and_changed_one_does_not(create_recipe, tmp_path, scene):
    directory, data = start_run(create_recipe(unlabeled="pool"))
    (tmp_path / "pool").rename("moved")
    recipe = create_recipe(unlabeled="moved")
    resumed_directory, resumed_data = start_run(recipe)
    assert (resumed_directory, resumed_data.unlabeled.names) == (directory, data.unlabeled.names)
    assert [path.name for path in directory.glob("*.toml")] == ["recipe.toml"]
    scene(20).save("moved/8.png")
    assert locate_run(recipe, "tiny", None).directory != directory
    with pytest.raises(ks.InputError, match="different run: unlabeled was sha256"):
        locate_run(recipe, "tiny", directory)


def test_rows_with_no_label_identify_only_a_run_with_a_teacher(create_recipe, table, add_row):
    fingerprint = open_source(table).fingerprint
    add_row(20)
    plain_recipe = create_recipe(teacher=None, unlabeled="pool")
    assert locate_run(plain_recipe, "tiny", None).fingerprint == fingerprint
    assert load_splits(plain_recipe).unlabeled is None
    directory, data = start_run(create_recipe())
    assert start_run(create_recipe(), directory)[1].unlabeled.names == data.unlabeled.names
    add_row(21)
    with pytest.raises(ks.InputError, match="images or labels differ"):
        locate_run(create_recipe(), "tiny", directory)


def test_run_that_started_without_rows_resumes_without_them(create_recipe, table, add_row, caplog):
    recipe = create_recipe()
    directory, data = start_run(recipe)
    add_row(20)
    for out in (None, directory):
        resumed_directory, resumed_data = start_run(recipe, out)
        assert (resumed_directory, resumed_data.unlabeled) == (directory, None)
    assert caplog.text.count("pass another --out") == 2
    earlier_source = restore_source(table, recipe.data_config, 5, data.fingerprint)
    assert load_splits(recipe, earlier_source).unlabeled is None


def test_trials_share_a_split_but_not_unlabeled_images(create_recipe, add_row, tmp_path, scene):
    add_row(20)
    info = inspect_data(create_recipe(), None)
    trials = [
        Trial("no teacher", create_recipe(teacher=None, unlabeled="pool"), info),
        Trial("probe", create_recipe(unlabeled="pool"), info, kind="probe"),
        Trial("rows", create_recipe(), info),
        Trial("rows and directory", create_recipe(unlabeled="pool"), info),
    ]
    (store_directory := tmp_path / "trials").mkdir()
    for cache_name in ("first process", "second process"):
        (cache_directory := tmp_path / cache_name).mkdir()
        runner = TrialRunner(TrialStore(store_directory), cache_directory)
        results = list(map(runner._get_data, trials))
        assert [len(data.unlabeled or ()) for data in results] == [0, 0, 1, 3]
        assert len({tuple(data.splits["val"].names) for data in results}) == 1
    scene(21).save("pool/8.png")
    with pytest.raises(ks.InputError, match="pool has changed since"):
        runner._get_data(trials[-1])


@pytest.mark.usefixtures("undisturbed")
@pytest.mark.parametrize("command", [["train", "finetune"], ["pick"]])
def test_flag_reports_a_missing_directory(table, command, capsys):
    assert main([*command, f"--data={table}", "--unlabeled=absent"]) == 1
    assert "unlabeled='absent' is not a directory" in capsys.readouterr().err
