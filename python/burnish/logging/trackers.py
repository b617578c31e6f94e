"""Sends each line of metrics to TensorBoard, Weights & Biases and MLflow."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from burnish.config.training import TrainingConfig
from burnish.console import warn
from burnish.errors import InputError, RunError
from burnish.redaction import redact_options

Line = Mapping[str, float]


class Tracker(Protocol):
    def log(self, step: int, line: Line) -> None: ...
    def end(self, succeeded: bool) -> None: ...


def _with_tags(line: Line) -> dict[str, float]:
    """Renames metrics to transformers' tags, such as train/loss and eval/loss."""
    return {
        f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}": value
        for name, value in line.items()
    }


def _scalars(line: Line) -> dict[str, float]:
    """Drops the text and wandb tables that a script may pass to `trainer.log`."""
    scalars: dict[str, float] = {}
    for name, value in line.items():
        with suppress(TypeError, ValueError, RuntimeError):  # RuntimeError: a tensor
            scalars |= {} if isinstance(value, str) else {name: float(value)}
    return scalars


def _run_id(args: TrainingConfig, tracker: str, resumed: bool) -> tuple[Path, str | None]:
    """The file that holds the tracker's run id, and that id if the run is resumed."""
    path = Path(args.folder, f"{tracker}_run_id.txt")
    return path, path.read_text().strip() if resumed and path.exists() else None


@contextmanager
def _end_on_error(tracker: Tracker) -> Iterator[None]:
    """The next trainer would take a run that is left open for the script's own, and log to it."""
    try:
        yield
    except BaseException:
        with suppress(Exception):
            tracker.end(succeeded=False)
        raise


class TensorBoard:
    """Uses tensorboard's RecordWriter, since its EventFileWriter imports TensorFlow if it can."""

    def __init__(self, args: TrainingConfig, step: int) -> None:
        self.event_pb2 = import_module("tensorboard.compat.proto.event_pb2")
        record_writer = import_module("tensorboard.summary.writer.record_writer")
        log_dir = args.logging_dir or os.environ.get("TENSORBOARD_LOGGING_DIR")
        folder = Path(log_dir).expanduser() if log_dir else Path(args.folder, "runs")
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads the files in name order, so the name has sub-second precision.
        self.path = folder / f"events.out.tfevents.{time.time():.6f}.burnish"
        self.file = self.path.open("wb")
        self.writer = record_writer.RecordWriter(self.file)
        self._write(file_version="brain.Event:2")
        # START makes readers discard what earlier files logged at this step or later.
        self._write(step=step + 1 if step else 0, session_log={"status": "START"})

    def _write(self, **fields: Any) -> None:
        event = self.event_pb2.Event(wall_time=time.time(), **fields)
        try:
            self.writer.write(event.SerializeToString())
            self.writer.flush()
        except OSError as error:
            with suppress(OSError):  # If the constructor fails, `end` is never called.
                self.file.close()
            raise RunError(f"{self.path} could not be written: {error.strerror}") from error

    def log(self, step: int, line: Line) -> None:
        values = [{"tag": k, "simple_value": v} for k, v in _with_tags(_scalars(line)).items()]
        self._write(step=step, summary={"value": values})

    def end(self, succeeded: bool) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, args: TrainingConfig, step: int) -> None:
        wandb = import_module("wandb")
        self.owns_run = wandb.run is None  # A run that the script started is reused and left open.
        if self.owns_run:
            path, run_id = _run_id(args, "wandb", step > 0)
            resume = {"id": run_id, "resume": "allow"} if run_id else {}
            project = os.environ.get("WANDB_PROJECT", args.project)
            # wandb would upload the command line, which may hold a token.
            command_line, sys.argv = sys.argv, sys.argv[:1]
            try:
                wandb.init(project=project, name=args.run_name, **resume)
            finally:
                sys.argv = command_line
        self.run = wandb.run
        with _end_on_error(self):
            if self.owns_run:
                path.write_text(self.run.id)
            self.run.config.update(redact_options(args.to_dict()), allow_val_change=True)
            self.run.define_metric("train/global_step")
            self.run.define_metric("*", step_metric="train/global_step")

    def log(self, step: int, line: Line) -> None:
        self.run.log(_with_tags(line) | {"train/global_step": step})

    def end(self, succeeded: bool) -> None:
        if self.owns_run:
            self.run.finish(exit_code=int(not succeeded))


class MLflow:
    def __init__(self, args: TrainingConfig, step: int) -> None:
        self.mlflow = mlflow = import_module("mlflow")
        self.owns_run, run_id = mlflow.active_run() is None, None
        with _end_on_error(self):
            if self.owns_run:
                path, run_id = _run_id(args, "mlflow", step > 0)
                if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
                    mlflow.set_experiment(name)
                path.write_text(mlflow.start_run(run_id, run_name=args.run_name).info.run_id)
            # MLflow does not allow a logged parameter to change.
            logged = mlflow.get_run(mlflow.active_run().info.run_id).data.params
            options = redact_options(args.to_dict()).items()
            mlflow.log_params({k: str(v)[:500] for k, v in options if k not in logged})

    def log(self, step: int, line: Line) -> None:
        self.mlflow.log_metrics(
            {re.sub(r"[^\w./ -]", "_", k): v for k, v in _scalars(line).items()}, step=step
        )

    def end(self, succeeded: bool) -> None:
        if self.owns_run:
            self.mlflow.end_run("FINISHED" if succeeded else "FAILED")


_TRACKERS: dict[str, Callable[[TrainingConfig, int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


def select_trackers(args: TrainingConfig) -> list[str]:
    installed = [name for name in _TRACKERS if find_spec(name)]
    for name in args.trackers:
        if name not in (*_TRACKERS, "all"):
            raise InputError(
                f"report_to names an unknown tracker. Use {', '.join(_TRACKERS)}, all or none."
            )
        if name not in (*installed, "all"):
            raise InputError(
                f"report_to names {name}, which is not installed. Run `pip install {name}`."
            )
    return installed if "all" in args.trackers else args.trackers


class TrackerGroup:
    """A tracker that cannot start stops the run. One that fails later is only dropped."""

    def __init__(self, args: TrainingConfig, active: bool = True) -> None:
        self.args, self.names = args, select_trackers(args) * active
        self.open: dict[str, Tracker] = {}
        self._dropped: list[Tracker] = []

    def begin(self, step: int) -> None:
        for name in self.names:
            try:
                self.open[name] = _TRACKERS[name](self.args, step)
            except Exception as error:  # Each library has its own exception types.
                raise RunError(  # The cause may quote the server's URL, with its password.
                    f"{name} could not start ({error}). Configure it, or remove it from report_to."
                ) from None

    def log(self, line: Line) -> None:
        metrics = {name: value for name, value in line.items() if name != "step"}
        self._each(lambda tracker: tracker.log(int(line["step"]), metrics))

    def end(self, succeeded: bool) -> None:
        for tracker in self._dropped:
            with suppress(Exception):  # Its failure has been reported.
                tracker.end(succeeded)
        self._each(lambda tracker: tracker.end(succeeded))
        self.open, self._dropped = {}, []

    def _each(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self.open.items()):
            try:
                action(tracker)
            except Exception as error:
                warn(f"{name} failed and is disabled ({error}). metrics.jsonl has all metrics.")
                self._dropped.append(self.open.pop(name))
