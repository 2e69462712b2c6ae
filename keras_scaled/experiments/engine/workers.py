"""Dispatch trials through Keras Tuner, in one process or from a chief to workers.

Keras Tuner does not write its state files atomically, and its grid search fails when resumed after
a kill. So its files go to a temporary directory, and the pending trials are derived from the stored
results.
"""

import threading
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import grpc
import keras_tuner
from keras_tuner.engine.base_tuner import BaseTuner
from keras_tuner.engine.trial import Trial as TunerTrial
from keras_tuner.engine.trial import TrialStatus
from keras_tuner.errors import FatalError

from keras_scaled.errors import InputError, TrainingError
from keras_scaled.experiments.engine.plan import TrialQueue
from keras_scaled.experiments.engine.trial_store import Trial, TrialStore

# A trial is reassigned if its worker has not held the trial's lock for this long.
WORKER_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.2
_RESULT_TIMEOUT_SECONDS = 60  # for a network file system to show another machine's result

PLAN_MISMATCH = "The chief has other work: give it and its workers one command and a shared --out."


class _Oracle(keras_tuner.Oracle):
    """Assigns pending trials to workers. The only hyperparameter is the trial's key."""

    def __init__(
        self, queue: TrialQueue, store: TrialStore, on_progress: Callable[[], None]
    ) -> None:
        super().__init__(keras_tuner.Objective("accuracy", "max"))
        self.verbose = 0
        self.error: Exception | None = None
        self.queue, self.store, self.on_progress = queue, store, on_progress
        self._last_seen: dict[str, float] = {}

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        try:
            return self._assign_trial()
        # Keras Tuner would never release its lock.
        except Exception as error:
            self.error = error
            return self._stop()

    def _assign_trial(self) -> dict[str, Any]:
        """Return an unassigned trial, or IDLE if all are assigned, or STOPPED if none is left."""
        pending = self.queue.get_pending()
        self.on_progress()
        self._remove_dead_workers(pending)
        assigned = {trial.hyperparameters.values["key"] for trial in self.ongoing_trials.values()}
        if key := next((key for key in pending if key not in assigned), None):
            self._last_seen[key] = time.monotonic()
            return {"status": TrialStatus.RUNNING, "values": {"key": key}}
        if pending:
            time.sleep(_POLL_SECONDS)  # An idle worker asks again at once.
            return {"status": TrialStatus.IDLE}
        return self._stop()

    def _stop(self) -> dict[str, Any]:
        # The chief waits for every worker that has contacted it, including dead ones.
        timer = threading.Timer(WORKER_TIMEOUT_SECONDS, self._remove_all_workers)
        timer.daemon = True
        timer.start()
        return {"status": TrialStatus.STOPPED}

    def _remove_dead_workers(self, pending: dict[str, Trial]) -> None:
        """Release the trials whose lock has been free for `WORKER_TIMEOUT_SECONDS`."""
        for worker, trial in list(self.ongoing_trials.items()):
            key = trial.hyperparameters.values["key"]
            if key in pending and self.store.is_locked(pending[key]):
                self._last_seen[key] = time.monotonic()
            elif time.monotonic() - self._last_seen[key] > WORKER_TIMEOUT_SECONDS:
                del self.ongoing_trials[worker]

    def _remove_all_workers(self) -> None:
        self.ongoing_trials.clear()
        self.tuner_ids.clear()

    # A worker may report on a trial from before the chief was restarted. Results are in the store,
    # so these methods only mark the worker as idle.

    def get_trial(self, trial_id: str) -> TunerTrial:
        return TunerTrial(self.get_space(), trial_id)

    def update_trial(self, trial_id: str, metrics: object, step: int = 0) -> TunerTrial:
        return self.get_trial(trial_id)

    def end_trial(self, trial: TunerTrial) -> None:
        for worker, tuner_trial in list(self.ongoing_trials.items()):
            if tuner_trial.hyperparameters.values == trial.hyperparameters.values:
                del self.ongoing_trials[worker]

    def save(self) -> None:
        pass


class _Tuner(BaseTuner):
    """Runs the trials that the oracle assigns."""

    def __init__(self, oracle: _Oracle, run: Callable[[Trial], None], temp_dir: str) -> None:
        self._queue, self._store, self._on_progress = oracle.queue, oracle.store, oracle.on_progress
        self._run, self._miss_count = run, 0
        super().__init__(oracle, directory=temp_dir)

    def run_trial(self, tuner_trial: TunerTrial) -> float:
        try:
            # Another worker may have finished it meanwhile.
            if trial := self._queue.get_pending().get(tuner_trial.hyperparameters.values["key"]):
                self._run(trial)
                self._queue.get_pending()
                self._on_progress()
                self._miss_count = 0
                return self._store[trial].val_accuracy
            self._miss_count += 1
            if self._miss_count * _POLL_SECONDS > _RESULT_TIMEOUT_SECONDS:
                raise InputError(PLAN_MISMATCH)
        # Keras Tuner would log any other error, even a full disk, and continue.
        except Exception as error:
            raise FatalError from error
        time.sleep(_POLL_SECONDS)
        return 0.0

    def save(self) -> None:
        pass


def dispatch_trials(
    queue: TrialQueue,
    store: TrialStore,
    run: Callable[[Trial], None],
    on_progress: Callable[[], None],
) -> None:
    """Call `run` on each trial in `queue` until none is left. A chief only assigns trials."""
    oracle = _Oracle(queue, store, on_progress)
    try:
        with TemporaryDirectory() as temp_dir:
            tuner = _Tuner(oracle, run, temp_dir)
            if queue.get_pending():  # A late worker would wait for a chief that has exited.
                tuner.search()
    except FatalError as error:
        raise error.__cause__ or error from None
    except grpc.RpcError:
        raise TrainingError(
            "Lost contact with the chief. Start it and this worker again."
        ) from None
    if oracle.error:
        raise oracle.error
    if queue.get_pending():
        raise InputError(PLAN_MISMATCH)
