"""Run an experiment plan, resumably, in an output directory."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_scaled.errors import InputError, TrainingError
from keras_scaled.experiments.engine.directory import (
    find_migration,
    get_default_directory,
    validate_record,
    write_record,
)
from keras_scaled.experiments.engine.plan import Plan, TrialQueue
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.engine.trial_process import SubprocessRunner
from keras_scaled.experiments.engine.trial_store import Trial, TrialStore
from keras_scaled.messages import format_duration, print_status
from keras_scaled.runs.directory import lock_directory
from keras_scaled.storage import Location
from keras_scaled.tasks.summary import describe_interval

Planner = Callable[[Location, Any, dict[str, Any]], Plan]
"""Creates a plan from a recipe's name or file, the data sources and the overrides."""

_TUNER_ENV = ("KERASTUNER_ORACLE_IP", "KERASTUNER_ORACLE_PORT", "KERASTUNER_TUNER_ID")
_ESTIMATE_FAILED = "The next trial could not be timed: it ran out of memory, or its process died."


class Experiment:
    """A plan bound to its output directory. `origin` is a recipe's name or file."""

    def __init__(
        self, planner: Planner, origin: Location, data: Any, out: Location | None, overrides: dict
    ) -> None:
        self.plan = planner(origin, data, overrides)
        name = Path(origin).stem
        directory = (
            get_default_directory(self.plan, name) if out is None else Path(out).expanduser()
        )
        self.directory = directory
        migration = find_migration(self.plan, directory)
        validate_record(self.plan, directory, migration)
        self._store = TrialStore(directory / "trials", migration)
        self._queue = TrialQueue(self.plan, self._store)

    def run(self) -> ExperimentResult:
        """Run the pending trials, then write the result unless this is a Keras Tuner worker."""
        role = _get_role()
        with nullcontext() if role == "worker" else lock_directory(self.directory):
            write_record(self.plan, self.directory, self._store.migration)
            if self._queue.get_pending():
                with SubprocessRunner(self._store) as runner:
                    self._run_trials(runner, role)
            result = replace(self.plan.summarize(self._store), path=self.directory)
            if role != "worker":
                self.plan.publish(self._store, self.directory)
                result.write()
                self._store.delete_checkpoints()
        return result

    def estimate(self) -> dict[str, Any]:
        """Return the plan's outline and estimated remaining time, without writing any file."""
        with SubprocessRunner(self._store) as runner:
            seconds = self._estimate_seconds(runner) if self._queue.get_pending() else 0.0
        if seconds is None:
            raise TrainingError(_ESTIMATE_FAILED)
        counts = {"trials": self.plan.trial_count, "done": len(self._queue.finished)}
        return {"plan": self.plan.outline, **counts, "estimated_seconds": seconds}

    def _run_trials(self, runner: SubprocessRunner, role: str) -> None:
        """Log the plan and a time estimate, then run all pending trials."""
        from keras_scaled.experiments.engine.workers import dispatch_trials

        queue, store, total = self._queue, self._store, self.plan.trial_count
        print_status("\n".join(self.plan.outline))
        if reported := len(queue.finished):
            print_status(f"Resuming: {reported}{f' of {total}' * bool(total)} trials are done.")
        if role != "chief" and total:
            if (seconds := self._estimate_seconds(runner)) is None:
                print_status(_ESTIMATE_FAILED)
            else:
                suffix = " alone" * (role == "worker")
                print_status(
                    f"That will take about {format_duration(seconds)} on this machine{suffix}."
                )

        if role != "alone":
            address = ":".join(os.environ[name] for name in _TUNER_ENV[:2])
            print_status(
                f"Waiting for {'workers' if role == 'chief' else 'the chief'} at {address}."
            )

        def log_progress() -> None:
            nonlocal reported
            for trial in queue.finished[reported:]:
                reported += 1
                print_status(
                    f"[{reported}{f'/{total}' * bool(total)}] {_format_result(trial, store)}"
                )
                if role != "worker":
                    self.plan.publish(store, self.directory)

        dispatch_trials(queue, store, runner.run, log_progress)

    def _estimate_seconds(self, runner: SubprocessRunner) -> float | None:
        """Extrapolate the remaining time from the next trial's. Return None if timing it fails."""
        plan, queue = self.plan, self._queue
        next_trial = next(iter(queue.get_pending().values()))
        if (timing := runner.estimate(next_trial)) is None:
            return None
        startup_seconds, run_seconds = timing
        done_cost = sum(plan.get_cost(x) * (x.fraction - x.start_fraction) for x in queue.finished)
        run_count = (plan.total_cost - done_cost) / plan.get_cost(next_trial)
        pending_count = (plan.trial_count or 0) - len(queue.finished)
        return startup_seconds * pending_count + run_seconds * run_count


def _get_role() -> str:
    """Return this process's role in Keras Tuner's distributed mode: chief, worker or alone."""
    if not any(name in os.environ for name in _TUNER_ENV[:2]):
        return "alone"
    if not all(os.environ.get(name) for name in _TUNER_ENV):
        raise InputError(f"Keras Tuner's chief and workers need all of {', '.join(_TUNER_ENV)}.")
    return "chief" if "chief" in os.environ[_TUNER_ENV[2]] else "worker"


def _format_result(trial: Trial, store: TrialStore) -> str:
    """Return the progress line for a finished trial."""
    result = store[trial]
    progress = f", {trial.fraction:.0%} of the steps" if trial.fraction < 1 else ""
    metric = "accuracy before training" if trial.kind == "probe" else "validation accuracy"
    latency = result.latency_ms and f"{result.latency_ms:.3g} ms as {trial.format}"
    score = result.failure or latency or f"{metric} {result.val_accuracy:.1%}"
    details = f"{result.seconds:.0f} s"
    if result.val_images:
        details = f"{describe_interval(result.val_accuracy, result.val_images)}; {details}"
    return f"{trial.name}{progress}: {score} ({details})"
