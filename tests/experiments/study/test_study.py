import html
import random
import re

import pytest

import keras_scaled as ks
from keras_scaled.architecture.families.anynet import AnyStage
from keras_scaled.experiments.engine.experiment import Experiment
from keras_scaled.experiments.study.analysis import analyze_errors
from keras_scaled.experiments.study.error_table import ErrorRecord, format_error_csv, read_error_csv
from keras_scaled.experiments.study.plan import plan_study
from keras_scaled.experiments.study.report import create_study_result


def score_by_depth(trial):
    """Return an accuracy that rises with depth on the sample data, and falls on the stripes."""
    depth = sum(stage[0] for stage in trial.recipe.network.stages)
    sign = -1 if trial.data.name == "stripes" else 1
    return 0.6 + sign * depth / 100 + random.Random(trial.key).gauss(0, 0.004)


def test_study_recovers_synthetic_relationship(mock_training, stripes, tmp_path):
    mock_training(score_by_depth)
    output = ks.study("study-small", ["sample", "sample:classes=4", stripes], tmp_path / "out")
    assert "ranking on sample carries over to sample:classes=4" in output.answer
    assert "reverses on stripes" in output.answer
    assert "Depth helps on sample and sample:classes=4; it hurts on stripes." in output.answer
    sample, subset, other = output.result["datasets"]
    assert (sample["classes"], subset["classes"]) == (10, 4)
    assert sum(sample["best"]["depth"]) > sum(other["best"]["depth"])
    assert sample["seeds"]["networks"] == 8
    plots = {path.stem for path in (output.path / "plots").iterdir()}
    assert plots == {"apr", "errors", "ecdf", "depth", "width", "best", "classes"}
    page = (output.path / "report.html").read_text()
    assert page.index(output.answer) < page.index("<h2>")
    assert ks.analyse(output.path / "results.csv", tmp_path / "again").details == output.details


def test_study_adds_networks_and_data_without_rerunning(mock_training, stripes, tmp_path):
    executed = mock_training(score_by_depth)
    ks.study("study-small", ["sample"], tmp_path, networks=3, repeats=0)
    output = ks.study("study-small", ["sample", stripes], tmp_path, networks=5, repeats=1)
    assert len({trial.key for trial in executed}) == len(executed) == 12
    assert output.answer.endswith("width cannot be judged (too few networks: 5 of the 8 needed).")
    assert not {"best.svg", "apr.svg"} & {path.name for path in tmp_path.glob("plots/*")}
    with pytest.raises(ks.InputError, match="macs was"):
        ks.study("study-small", ["sample"], tmp_path, macs=(4e6, 9e6))


def test_errors_average_seeds_common_to_all_networks(mock_training, tmp_path):
    mock_training(lambda trial: (0.5, 0.6, 0.9)[trial.recipe.seed])
    for repeats, error in ((2, 0.5), (3, 1 / 3)):
        output = ks.study("study-small", ["sample"], tmp_path, networks=3, repeats=repeats, seeds=3)
        records = read_error_csv(output.path / "results.csv")
        assert len(records) == 3 + 2 * repeats
        errors = analyze_errors(records, None).data[0].errors
        assert list(errors.values()) == pytest.approx([error] * 3)


def test_constant_errors_and_failed_runs_are_reported(tmp_path):
    records = [
        ErrorRecord(f"n{n}", name, error)
        for n in range(12)
        for name, error in {
            "<i>a": n / 20,
            "flat": 0.9,
            "b": n / 30 if n else None,
            "c": None,
        }.items()
    ]
    (tmp_path / "errors.csv").write_text(format_error_csv(records))
    output = ks.analyse(tmp_path / "errors.csv", tmp_path / "out")
    flat, partial, none = output.result["apr"][:3]
    assert (flat["pearson"], none["pearson"]) == (None, None)
    assert "constant" in output.answer
    assert (partial["networks"], partial["pearson"]) == (11, pytest.approx(1))
    assert "'n0' failed" in output.notes[1]
    assert "<i>" not in (output.path / "report.html").read_text()
    assert ks.analyse(tmp_path / "errors.csv", tmp_path / "out", "B").result["reference"] == "b"


def test_chance_level_networks_do_not_imply_transfer(tmp_path):
    records = [
        ErrorRecord(f"n{n}", name, 0.9 if n < 4 else random.gauss(0.2, 0.01), classes=10)
        for n in range(40)
        for name in "ab"
    ]
    (tmp_path / "errors.csv").write_text(format_error_csv(records))
    output = ks.analyse(tmp_path / "errors.csv", tmp_path / "out")
    assert "carries over to" not in output.answer.replace("partly carries over to", "")
    assert "by rank" in output.answer
    assert "stayed at chance" in output.notes[1]


def test_study_end_to_end_trains_and_evaluates(stripes, tmp_path):
    options = {"max_depth": 1, "max_width": 16, "macs": (0, 1e9), "steps": 2, "batch_size": 16}
    output = ks.study(
        "study-small", [f"{stripes}:classes=2"], tmp_path, networks=1, repeats=0, **options
    )
    (error,) = output.result["datasets"][0]["errors"].values()
    assert any(error * images == pytest.approx(round(error * images)) for images in (24, 25))


def test_paper_recipe_samples_within_macs_range(mock_training, tmp_path):
    plan = Experiment(plan_study, "study-paper", ["sample"], None, {"networks": 20}).plan
    trials = next(plan.generate_stages(None))
    assert all(360e6 <= trial.recipe.get_spec(1000).cost.macs <= 400e6 for trial in trials)


def test_report_recipe_reproduces_study(mock_training, tmp_path):
    executed = mock_training(score_by_depth)
    output = ks.study("study-small", ["sample"], tmp_path / "out", networks=2, repeats=0)
    assert re.fullmatch(r"Trained 2 networks of .* MACs on sample\.", output.notes[0])
    page = (output.path / "report.html").read_text()
    (tmp_path / "shown.toml").write_text(html.unescape(re.search("(?s)<pre>(.*)</pre>", page)[1]))
    assert ks.study(tmp_path / "shown.toml", ["sample"], output).result == output.result
    assert len(executed) == 2


def test_dry_run_counts_finished_trials_and_writes_nothing(mock_training, tmp_path):
    mock_training(score_by_depth)
    ks.study("study-small", ["sample"], tmp_path, networks=2, repeats=0)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    arguments = plan_study, "study-small", ["sample"], tmp_path
    plan = Experiment(*arguments, {"networks": 3, "repeats": 0}).estimate()
    assert (plan["trials"], plan["done"]) == (3, 2)
    with pytest.raises(ks.InputError, match="steps was"):
        Experiment(*arguments, {"networks": 3, "steps": 7}).estimate()
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_finished_study_does_not_import_tensorflow(mock_training, python, tmp_path):
    mock_training(score_by_depth)
    ks.study("study-small", ["sample"], tmp_path, networks=1)
    code = """
import sys
from keras_scaled.cli.main import main
print(main(sys.argv[1:]), "tensorflow" in sys.modules)
"""
    flags = ["--data=sample", "--set=networks=1", f"--out={tmp_path}"]
    assert python(code, "study", "study-small", *flags).split()[-2:] == ["0", "False"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"network": 3}, "nearest is 'networks'"),
        ({"macs": [2e6]}, "macs must be a band"),
        ({"family": "resnet"}, "samples AnyNetX"),
    ],
)
def test_study_rejects_invalid_overrides(overrides, message):
    with pytest.raises(ks.InputError, match=message):
        Experiment(plan_study, "study-small", ["sample"], None, overrides)


def test_missing_runs_and_failed_repeats_are_reported():
    records = [ErrorRecord(f"n{n}", "a", n / 20) for n in range(3)]
    records += [ErrorRecord("n0", "a", None, seed=1), ErrorRecord("other", "b", 0.5)]
    output = create_study_result(records, None, [])
    assert "On a, a later seed of 'n0' failed or is missing." in output.notes
    assert any(x.startswith("On b, the runs of 'n0', 'n1', 'n2' failed") for x in output.notes)
    assert output.tables[0].rows[0][2] == "too few networks: 0 of the 8 needed"


def test_summary_reports_no_effect_on_any_dataset():
    stages = [(AnyStage(1 + n // 2, 8 + n // 2 * 8, 1, 1),) * 4 for n in range(12)]
    records = [
        ErrorRecord(f"n{n}", name, 0.1 + n % 2 / 10, stages=stages[n])
        for n in range(12)
        for name in "abc"
    ]
    answer = create_study_result(records, None, []).answer
    assert "Width has no clear effect on any data set." in answer


def test_reanalysis_deletes_stale_plots_and_keeps_user_files(tmp_path):
    file, plots = tmp_path / "errors.csv", tmp_path / "out" / "plots"
    file.write_text("network,a,b\nn1,0.1,0.2\n")
    ks.analyse(file, plots.parent)
    assert (plots / "errors.svg").exists()
    (plots / "mine.svg").write_text("<svg/>")
    file.write_text("network,a\nn1,0.1\n")
    ks.analyse(file, plots.parent)
    assert {path.name for path in plots.iterdir()} == {"ecdf.svg", "mine.svg"}
