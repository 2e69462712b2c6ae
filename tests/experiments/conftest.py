from contextlib import AbstractContextManager

import pytest

from keras_scaled.experiments.engine.trial_store import TrialResult


@pytest.fixture
def mock_training(monkeypatch):
    """Return a function that replaces training with `get_accuracy(trial)`.

    That function returns the list of executed trials. An accuracy of None simulates divergence, and
    a `TrialResult` is stored unchanged.
    """

    def install_mock(get_accuracy):
        executed = []

        class Runner(AbstractContextManager):
            def __init__(self, store):
                self.store = store

            def __exit__(self, *_):
                pass

            def run(self, trial):
                self.store.run_once(trial, self.train)

            def estimate(self, trial):
                return 0, 0

            def train(self, trial):
                value = get_accuracy(trial)
                executed.append(trial)
                if isinstance(value, TrialResult):
                    if trial.kind == "run":
                        (directory := self.store.get_run_dir(trial)).mkdir(parents=True)
                        (directory / "data.json").write_text(trial.name)
                    return value
                if value is None:
                    return TrialResult(1, "Training diverged.")
                return TrialResult(1, None, value, 1000, value, value if trial.use_test else None)

        monkeypatch.setattr("keras_scaled.experiments.engine.experiment.SubprocessRunner", Runner)
        return executed

    return install_mock
