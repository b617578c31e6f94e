"""Callbacks compared with transformers' Trainer, and trackers read back by their libraries."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import burnish
from burnish import SFTConfig, SFTTrainer
from burnish.errors import InputError, RunError
from burnish.trainers.callbacks import EVENTS

ROWS = [{"text": f"{n} and {n}"} for n in range(6)]
OTHER = [{"text": "Zebra? Quiz!"}]  # Its loss rises during training.
OPTIONS = {
    "per_device_train_batch_size": 2, "learning_rate": 1e-2, "bf16": False, "use_cpu": True,
    "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 6, "save_steps": 2,
}  # fmt: skip


@pytest.fixture
def make(tiny_model, tmp_path):
    def trainer(*callbacks, **options):
        args = SFTConfig(**OPTIONS | {"output_dir": tmp_path / "out"} | options)
        return SFTTrainer(
            tiny_model(), args, train_dataset=ROWS, eval_dataset=OTHER, callbacks=list(callbacks)
        )

    return trainer


def lines(folder):
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []
        for event in EVENTS:
            setattr(
                self,
                event,
                lambda args, state, _, event=event, **given: self.note(event, args, state, given),
            )

    def note(self, event, args, state, given):
        if "train_runtime" not in given.get("logs", {}):
            self.seen.append((event, state.global_step))
        if event == "on_save":
            assert Path(
                args.output_dir, f"checkpoint-{state.global_step}", "model.safetensors"
            ).exists()


@pytest.mark.parametrize("each", ["steps", "epoch"])
def test_event_order_matches_transformers(make, tiny_model, tmp_path, each):
    import datasets
    import trl

    ours, theirs = Recorder(), Recorder()
    changes = {"max_steps": 5, "eval_strategy": each, "save_strategy": each}
    make(ours, **changes).train()
    trl.SFTTrainer(
        str(tiny_model()),
        trl.SFTConfig(str(tmp_path / "trl"), **OPTIONS | changes),
        train_dataset=datasets.Dataset.from_list(ROWS),
        eval_dataset=datasets.Dataset.from_list(OTHER),
        callbacks=[theirs],
    ).train()
    assert ours.seen == theirs.seen


def test_a_callback_controls_evaluation_saving_and_stopping(make, tmp_path):
    class Controller(burnish.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_evaluate = state.global_step == 1
            control.should_save = state.global_step == 3

        def on_log(self, args, state, control, logs, **_):
            control.should_training_stop = state.global_step == 4

    trainer = make()
    trainer.add_callback(Controller)
    assert trainer.train().global_step == 4
    assert [line["step"] for line in lines(tmp_path / "out") if "eval_loss" in line] == [1]
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-3"]
    assert (tmp_path / "out" / "model.safetensors").exists()
    assert isinstance(trainer.pop_callback(Controller), Controller)


def test_early_stopping_by_transformers_callback_and_by_option_agree(make, tmp_path):
    options = {"max_steps": 40, "load_best_model_at_end": True, "learning_rate": 3e-2}
    theirs = make(transformers.EarlyStoppingCallback(3), **options)
    stop = theirs.train().global_step
    assert stop == theirs.state.best_global_step + 6 < 40
    options |= {"early_stopping_patience": 3, "output_dir": tmp_path / "own"}
    assert make(**options).train().global_step == stop
    again = make(**options)
    assert again.train(tmp_path / "own" / f"checkpoint-{stop - 2}").global_step == stop
    assert again.evaluate()["eval_loss"] == pytest.approx(theirs.state.best_metric, rel=1e-5)


def callback(**events):
    return type("Mine", (transformers.TrainerCallback,), events)()


def test_an_event_inside_a_step_is_rejected(make):
    def idle(*_, **__): ...

    with pytest.raises(InputError, match=r"Mine has on_pre_optimizer_step.*on_step_begin"):
        make(callback(on_pre_optimizer_step=idle))
    with pytest.raises(InputError, match="Mine has on_substep_end"):
        make(callback(on_substep_end=idle), gradient_accumulation_steps=2)
    # transformers does not call it without accumulation either.
    assert make(callback(on_substep_end=idle, on_log=idle)).train().global_step == 6


def test_on_step_begin_sees_the_old_weights_and_can_request_a_save(make, tmp_path):
    seen = {}

    def begin(self, args, state, control, model, **_):
        seen[state.global_step] = model.state_dict()
        control.should_save = state.global_step == 2

    trainer = make(callback(on_step_begin=begin), save_strategy="no")
    start = trainer.model.state_dict()
    trainer.train()
    torch.testing.assert_close(seen[0], start, rtol=0, atol=0)
    (saved,) = (tmp_path / "out").glob("checkpoint-*")
    torch.testing.assert_close(seen[3], load_file(saved / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("event", "change", "name"),
    [
        ("on_step_end", lambda a, s, k: setattr(a, "learning_rate", 0.5), "args.learning_rate"),
        ("on_train_begin", lambda a, s, k: setattr(s, "max_steps", 2), "state.max_steps"),
        ("on_evaluate", lambda a, s, k: k["metrics"].update(eval_loss=0.0), "eval_loss"),
    ],
)
def test_a_callback_cannot_mutate_args_state_or_the_best_metric(make, event, change, name):
    mine = callback(**{event: lambda self, args, state, control, **k: change(args, state, k)})
    with pytest.raises(InputError, match=f"changed {name}"):
        make(mine, load_best_model_at_end=True).train()


def test_a_callback_that_raises_leaves_a_checkpoint(make, capsys):
    def fail(*_, **__):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        make(callback(on_evaluate=fail)).train()
    assert "saved a checkpoint to resume from" in capsys.readouterr().err


def logged(folder, name):
    return [(line["step"], pytest.approx(line[name])) for line in lines(folder) if name in line]


def test_tensorboard_reads_every_line_and_no_step_twice_after_a_resume(make, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    make(report_to="tensorboard").train()
    make(report_to=["tensorboard"], learning_rate=1e-3).train(tmp_path / "out" / "checkpoint-2")
    events = EventAccumulator(str(tmp_path / "out" / "runs")).Reload()
    for tag, name in {
        "train/loss": "loss",
        "train/grad_norm": "grad_norm",
        "eval/loss": "eval_loss",
    }.items():
        assert [(event.step, event.value) for event in events.Scalars(tag)] == logged(
            tmp_path / "out", name
        )


def test_tensorboard_does_not_import_an_installed_tensorflow(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('tensorflow was imported')")
    script = (
        "from burnish import SFTConfig; from burnish.logging.trackers import TensorBoard;"
        "TensorBoard(SFTConfig('out'), 0).log(1, {'loss': 2.0})"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    (events,) = (tmp_path / "out/runs").iterdir()
    assert b"train/loss" in events.read_bytes()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("is_full", [False, True])
def test_tensorboard_reports_a_full_disk_once_and_closes_its_file(tmp_path, capsys, is_full):
    from burnish.logging.trackers import TrackerGroup

    group = TrackerGroup(SFTConfig(tmp_path, report_to="tensorboard"))
    group.begin(0)
    file = group.open["tensorboard"].file
    if is_full:
        with Path("/dev/full").open("wb") as full:
            os.dup2(full.fileno(), file.fileno())
    for step in (1, 2):
        group.log({"step": step, "loss": 2.0})
    group.end(succeeded=True)
    assert file.closed
    assert capsys.readouterr().err.count(f"{file.name} could not be written: No space") == is_full


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    import mlflow

    return mlflow


@pytest.mark.parametrize("function", ["log_params", "log_metrics"])
def test_a_failed_trackers_run_is_not_reused_by_the_next_trainer(
    make, mlflow, tmp_path, monkeypatch, function
):
    at_start = function == "log_params"
    with monkeypatch.context() as patch, pytest.raises(RunError) if at_start else nullcontext():
        patch.setattr(mlflow, function, lambda *_, **__: 1 / 0)
        make(report_to="mlflow", run_name="first").train()
    make(report_to="mlflow", run_name="second", output_dir=tmp_path / "second").train()
    runs = {run.info.run_name: run.info.status for run in mlflow.MlflowClient().search_runs(["0"])}
    assert runs == {"first": "FAILED" if at_start else "FINISHED", "second": "FINISHED"}


def test_mlflow_gets_one_run_across_a_resume(make, mlflow, tmp_path):
    foreign = {"comet": {"enabled": False, "api_key": "hush"}}
    make(report_to="mlflow", run_name="mine", max_steps=4, deepspeed=foreign).train()
    make(report_to="mlflow").train(True)
    client = mlflow.MlflowClient()
    (run,) = client.search_runs(["0"])
    assert (run.info.status, run.info.run_name, run.data.params["seed"]) == (
        "FINISHED",
        "mine",
        "42",
    )
    assert "api_key" in run.data.params["deepspeed"] and "hush" not in str(run.data.params)
    history = client.get_metric_history(run.info.run_id, "loss")
    assert [(point.step, point.value) for point in history] == logged(tmp_path / "out", "loss")


def test_wandb_starts_a_run_or_reuses_the_scripts(make, tmp_path, monkeypatch):
    for name, value in {
        "MODE": "offline",
        "DIR": tmp_path,
        "ERROR_REPORTING": "false",
        "CONSOLE": "off",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb

    try:
        make(report_to="wandb", run_name="mine", output_dir=tmp_path / "first").train()
        assert wandb.run is None
        assert list(
            tmp_path.glob(
                f"wandb/offline-run-*-{(tmp_path / 'first' / 'wandb_run_id.txt').read_text()}"
            )
        )
        with wandb.init() as run:
            make(report_to="wandb").train()
            assert (6, run.summary["train/loss"]) == logged(tmp_path / "out", "loss")[-1]
            assert run.config["learning_rate"] == 1e-2
    finally:
        wandb.teardown()


def test_a_missing_tracker_is_rejected_and_a_failing_one_is_dropped(
    make, tmp_path, monkeypatch, capsys
):
    from burnish.logging import trackers

    monkeypatch.setitem(sys.modules, "wandb", None)
    for name, message in {"wandb": "pip install wandb", "tensorbord": "Use tensorboard"}.items():
        with pytest.raises(InputError, match=message):
            make(report_to=name)
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="tensorboard could not start"):
        make(report_to="tensorboard", logging_dir=tmp_path / "file" / "log").train()
    monkeypatch.setattr(trackers.TensorBoard, "log", lambda *_: 1 / 0)
    assert make(report_to="tensorboard").train().global_step == 6
    assert capsys.readouterr().err.count("warning: tensorboard failed") == 1
