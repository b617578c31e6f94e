"""Sends each line of metrics to TensorBoard, Weights & Biases and MLflow."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from burnish._native import engine
from burnish.config.training import TrainingConfig
from burnish.console import warn
from burnish.errors import InputError, RunError
from burnish.redaction import redact_options

Line = Mapping[str, float]


class Tracker(Protocol):
    def log(self, step: int, line: Line) -> None: ...
    def end(self, succeeded: bool) -> None: ...


def _grouped(line: Line) -> dict[str, float]:
    """Under transformers' tags, such as train/loss and eval/loss."""
    return {
        f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}": value
        for name, value in line.items()
    }


def _numbers(line: Line) -> dict[str, float]:
    """A script's own `log` may also give text, or a table for Weights & Biases."""
    numbers: dict[str, float] = {}
    for name, value in line.items():
        with suppress(TypeError, ValueError, RuntimeError):  # torch's error for several values
            numbers |= {} if isinstance(value, str) else {name: float(value)}
    return numbers


def _run_id(args: TrainingConfig, tracker: str, resumed: bool) -> tuple[Path, str | None]:
    """Where the tracker's id for this run is kept, and the id if the run goes on."""
    path = Path(args.folder, f"{tracker}_run_id.txt")
    return path, path.read_text().strip() if resumed and path.exists() else None


class TensorBoard:
    def __init__(self, args: TrainingConfig, step: int) -> None:
        named = args.logging_dir or os.environ.get("TENSORBOARD_LOGGING_DIR")
        folder = Path(named).expanduser() if named else Path(args.folder, "runs")
        self.file = engine.EventFile(str(folder), step + 1 if step else 0)

    def log(self, step: int, line: Line) -> None:
        self.file.write(step, list(_grouped(_numbers(line)).items()))

    def end(self, succeeded: bool) -> None:
        del self.file


class WeightsAndBiases:
    def __init__(self, args: TrainingConfig, step: int) -> None:
        wandb = import_module("wandb")
        self.is_own = wandb.run is None  # A run that the script began is used, and left open.
        if self.is_own:
            path, known = _run_id(args, "wandb", step > 0)
            again = {"id": known, "resume": "allow"} if known else {}
            project = os.environ.get("WANDB_PROJECT", args.project)
            # wandb uploads the command line, with any token on it. It gets the options instead.
            command_line, sys.argv = sys.argv, sys.argv[:1]
            try:
                wandb.init(project=project, name=args.run_name, **again)
            finally:
                sys.argv = command_line
            path.write_text(wandb.run.id)
        self.run = wandb.run
        self.run.config.update(redact_options(args.to_dict()), allow_val_change=True)
        self.run.define_metric("train/global_step")
        self.run.define_metric("*", step_metric="train/global_step")

    def log(self, step: int, line: Line) -> None:
        self.run.log(_grouped(line) | {"train/global_step": step})

    def end(self, succeeded: bool) -> None:
        if self.is_own:
            self.run.finish(exit_code=int(not succeeded))


class MLflow:
    def __init__(self, args: TrainingConfig, step: int) -> None:
        self.mlflow = mlflow = import_module("mlflow")
        self.is_own, known = mlflow.active_run() is None, None
        if self.is_own:
            path, known = _run_id(args, "mlflow", step > 0)
            if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
                mlflow.set_experiment(name)
            path.write_text(mlflow.start_run(known, run_name=args.run_name).info.run_id)
        logged = mlflow.get_run(mlflow.active_run().info.run_id).data.params  # None may change.
        mlflow.log_params(
            {k: str(v)[:500] for k, v in redact_options(args.to_dict()).items() if k not in logged}
        )

    def log(self, step: int, line: Line) -> None:
        self.mlflow.log_metrics(
            {re.sub(r"[^\w./ -]", "_", k): v for k, v in _numbers(line).items()}, step=step
        )

    def end(self, succeeded: bool) -> None:
        if self.is_own:
            self.mlflow.end_run("FINISHED" if succeeded else "FAILED")


TRACKERS: dict[str, Callable[[TrainingConfig, int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


def chosen_trackers(args: TrainingConfig) -> list[str]:
    installed = [name for name in TRACKERS if name == "tensorboard" or find_spec(name)]
    for name in args.trackers:
        if name not in (*TRACKERS, "all"):
            raise InputError(
                f"report_to names an unknown tracker. Use {', '.join(TRACKERS)}, all or none."
            )
        if name not in (*installed, "all"):
            raise InputError(
                f"report_to names {name}, which is not installed. Run `pip install {name}`."
            )
    return installed if "all" in args.trackers else args.trackers


class TrackerGroup:
    """A tracker that cannot start stops the run. One that fails later is only dropped."""

    def __init__(self, args: TrainingConfig, active: bool = True) -> None:
        self.args, self.names = args, chosen_trackers(args) * active
        self.open: dict[str, Tracker] = {}

    def begin(self, step: int) -> None:
        for name in self.names:
            try:
                self.open[name] = TRACKERS[name](self.args, step)
            except Exception as error:  # Each library has errors of its own.
                raise RunError(  # The cause may quote the server's URL, with its password.
                    f"{name} could not start: {error} Set it up, or take it out of report_to."
                ) from None

    def log(self, line: Line) -> None:
        figures = {name: value for name, value in line.items() if name != "step"}
        self._each(lambda tracker: tracker.log(int(line["step"]), figures))

    def end(self, succeeded: bool) -> None:
        self._each(lambda tracker: tracker.end(succeeded))
        self.open = {}

    def _each(self, act: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self.open.items()):
            try:
                act(tracker)
            except Exception as error:
                warn(f"{name} failed, and gets no more metrics: {error} All are in metrics.jsonl.")
                del self.open[name]
