"""Resuming from a checkpoint: changed base models, changed data, and launcher restarts."""

import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import layouts
import numpy as np
import oracle
import pytest

from burnish import TrainerCallback
from burnish.config import launcher_env
from burnish.errors import InputError, RunError
from burnish.output import resume

FIXTURE = Path(__file__).parents[2] / "fixtures" / "run-folder-v1"
BASE = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
SFT = ["sft", "--model_name_or_path=base", "--dataset_name=rows.jsonl", "--output_dir=out"]
SFT += ["--logging_steps=1", "--per_device_train_batch_size=2", "--bf16=false"]
SFT += ["--learning_rate=1e-3", "--lr_scheduler_type=constant", "--max_steps=4"]
RESUME = "--resume_from_checkpoint=true"
SKIP = {"resume_from_checkpoint": True, "ignore_data_skip": True}


@pytest.fixture(autouse=True)
def workdir(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model("llama", **BASE, tie_word_embeddings=True), "base")
    shutil.copy(FIXTURE / "rows.jsonl", tmp_path)


def losses(folder="out"):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def train(method="SFT", out="out", **options):
    """Returns the logged steps and the final weights."""
    trainer = layouts.make(method, "base", out, **{"lr_scheduler_type": "constant"} | options)
    trainer.train()
    steps = [line["step"] for line in trainer.state.log_history if "loss" in line]
    return steps, trainer.model.state_dict()


class Signals(TrainerCallback):
    def __init__(self, *numbers):
        self.numbers = numbers

    def on_train_begin(self, args, state, control, **_):
        for number in self.numbers:
            signal.raise_signal(number)


def test_a_first_release_run_resumes_with_no_new_option(burnish):
    shutil.copytree(FIXTURE / "out", "out")
    assert "step 2/" not in burnish(*SFT, RESUME, "--save_total_limit=1")[1]
    burnish(*SFT, "--output_dir=whole")
    # The first two steps ran on another machine, so the bits may differ.
    assert losses() == pytest.approx(losses("whole"), rel=1e-4)
    assert not Path("out/checkpoint-2/model.safetensors").exists()


def test_save_total_limit_fully_removes_a_first_release_checkpoint(burnish):
    """It has a chat_template.jinja, which this base's checkpoints now lack."""
    shutil.copytree(FIXTURE / "out", "out")
    template = Path("base/chat_template.jinja")
    oracle.edit_json(Path("base/tokenizer_config.json"), chat_template=template.read_text())
    template.unlink()
    burnish(*SFT, RESUME, "--save_total_limit=1")
    assert [path.name for path in Path("out").glob("*checkpoint-*")] == ["checkpoint-4"]


def test_resuming_on_changed_tokens_is_rejected_with_the_fixes(burnish):
    shutil.copytree(FIXTURE / "out", "out")
    argv = [*SFT, RESUME, "--assistant_only_loss"]
    err = burnish(*argv, status=2)[1]
    for option in ("--ignore_data_skip", "--max_length 1024", "--special_tokens_in_text allow"):
        assert option in err
    assert "warning: Resuming under" in burnish(*argv, "--ignore_data_skip")[1]
    burnish(*argv, "--max_steps=5")
    assert len(losses()) == 5


@pytest.mark.parametrize("method", ["SFT", "DPO", "KTO", "GRPO"])
def test_a_new_max_length_that_changes_no_token_resumes(method):
    limits = [{}, {}] if method == "GRPO" else [{"max_length": n} for n in (1024, None)]
    train(method, max_steps=1, **limits[0])
    assert train(method, max_steps=2, resume_from_checkpoint=True, **limits[1])[0] == [2]


@pytest.mark.parametrize("method", ["SFT", "Pretrain", "DPO", "KTO", "GRPO", "GKD"])
def test_ignore_data_skip_keeps_the_weights_the_optimizer_and_the_step(method):
    """Only unseen rows change, so the result must match a run that had them from the start."""
    options = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 3}
    options |= {
        "Pretrain": {"packing": False},
        "GRPO": {"shuffle_dataset": False},
        "GKD": {"teacher_model_name_or_path": "base", "lmbda": 0.5, "seed": 1},
    }.get(method, {})
    old = layouts.rows_for(method, 12)
    new = old[:3] + layouts.rows_for(method, 30)[12:]
    if method == "KTO":  # It shuffles its rows, and this one comes in the second step.
        new = [dict(row) for row in old]
        new[np.random.default_rng(42).permutation(12)[3]]["completion"] += " sailor"
    train(method, rows=old, max_steps=1, **options)
    with pytest.raises(InputError, match="--ignore_data_skip"):
        train(method, rows=new, resume_from_checkpoint=True, **options)
    steps, weights = train(method, rows=new, **SKIP, **options)
    assert steps == [2, 3]
    oracle.assert_close(weights, train(method, "whole", rows=new, **options)[1])


@pytest.mark.parametrize("reuse", [{"num_iterations": 4}, {"steps_per_generation": 4}], ids=str)
def test_grpo_regenerates_rollouts_only_when_the_data_changes(reuse):
    def reward(prompts, completion_ids, **_):
        requested.extend(prompts)
        return [ids[0] % 3 for ids in completion_ids]

    requested, new = [], [{"prompt": f"new {n}"} for n in range(8)]
    options = {"trainer": {"reward_funcs": reward}, "per_device_train_batch_size": 6, **reuse}
    train("GRPO", max_steps=1, **options)
    requested.clear()
    assert train("GRPO", max_steps=2, **SKIP, **options)[0] == [2] and not requested
    assert train("GRPO", max_steps=3, rows=new, **SKIP, **options)[0] == [3]
    assert requested and all(prompt.startswith("new") for prompt in requested)
    stored = json.loads(Path("out/checkpoint-3/rollouts.json").read_text())
    assert stored["first_update"] == 0 and all(own["old"] for own in stored["completions"])
    requested.clear()
    assert train("GRPO", max_steps=4, rows=new, resume_from_checkpoint=True, **options)[0] == [4]
    assert not requested


def test_changed_data_with_no_steps_left_is_rejected():
    train(max_steps=2)
    with pytest.raises(InputError, match=r"nothing would be trained.*max_steps"):
        train(rows=layouts.rows_for("SFT", 5), max_steps=-1, num_train_epochs=1, **SKIP)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_a_resume_checks_the_bases_config_and_weights(lora):
    train(lora=lora, max_steps=1)
    config = Path("base/config.json")
    before = config.read_bytes()
    changes = {
        "rope_parameters, rope_theta was 10000.0, and is now 5": {
            "rope_parameters": {"rope_type": "default", "rope_theta": 5}
        },
        "rms_norm_eps was 1e-06, and is now unset": {"remove": ["rms_norm_eps"]},
    }
    for message, change in changes.items():
        oracle.edit_json(config, **change)
        with pytest.raises(InputError, match=message):
            train(lora=lora, **SKIP)
        config.write_bytes(before)
    rope = {"rope_theta": 10000, "rope_type": "default"}
    oracle.edit_json(config, use_cache=False, transformers_version="9", rope_parameters=rope)
    assert train(lora=lora, max_steps=2, resume_from_checkpoint=True)[0] == [2]
    train(out="other")
    shutil.copy("other/model.safetensors", "base")
    with pytest.raises(InputError, match="base model's fingerprint"):
        train(lora=lora, **SKIP)


def test_skipped_checkpoints_and_changed_options_are_warnings(burnish):
    burnish(*SFT, "--save_steps=2")
    Path("out/checkpoint-4/optimizer.safetensors").write_bytes(b"")
    err = burnish(*SFT, RESUME, "--learning_rate=1e-2")[1]
    for text in ("warning: Passing over", "warning: Resuming with a change", "note: Resuming from"):
        assert text in err


@pytest.fixture
def start(monkeypatch):
    """Trains as a new process of a job would, and returns its first step."""

    def start(pid, variables, parent=1, **options):
        with monkeypatch.context() as patch:
            fake = type("os", (), {"environ": os.environ, "getpid": lambda: pid})
            fake.getppid = lambda: parent
            patch.setattr(resume, "os", fake)
            for name, value in variables.items():
                patch.setenv(name, str(value))
            steps.append(len(steps) + 1)
            return train(max_steps=steps[-1], **{"overwrite_output_dir": True} | options)[0][0]

    steps = []
    return start


def test_slurm_resumes_only_the_run_that_it_requeued(start):
    def job(number, requeues=0):
        return {"SLURM_JOB_ID": number, "SLURM_RESTART_COUNT": requeues}

    assert [start(pid, job(7)) for pid in (10, 11)] == [1, 1]
    with pytest.raises(InputError, match="overwrite_output_dir"):
        start(12, job(7), overwrite_output_dir=False)
    layouts.make("SFT", "base", "out", learning_rate=1.0)  # A trainer that never trains is ignored.
    assert start(11, job(7, 1), run_name="later", overwrite_output_dir=False) == 3
    assert start(13, job(7, 1)) == 1
    with pytest.raises(InputError, match=r"another learning_rate.*resume_from_checkpoint"):
        start(14, job(7, 2), learning_rate=0.1)
    assert start(15, job(8, 3)) == 1


def test_torchrun_resumes_only_the_run_that_it_restarted(start):
    def job(restarts=0, name="a"):
        given = {"RUN_ID": name, "MAX_RESTARTS": 3, "RESTART_COUNT": restarts}
        return {f"TORCHELASTIC_{key}": value for key, value in given.items()}

    assert start(10, job()) == 1
    assert start(11, job()) == 2  # A node has joined or left.
    assert start(12, job(1)) == 3
    assert start(12, job(1)) == 1  # The script's second trainer.
    assert start(13, job(), parent=2) == 1
    assert start(14, job(1, "b"), parent=3) == 1


def test_a_restart_ignores_checkpoints_from_before_the_job(start, monkeypatch):
    train(max_steps=9)
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr("burnish.logging.run_record.write", lambda *_: {}["dies"])
        start(10, {"SLURM_JOB_ID": 7})
    assert start(11, {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}) == 1


def numbered(names, prefix=""):
    return {prefix + name: str(n) for name, n in zip(names.split(), (5, 8, 1, 4), strict=True)}


SRUN = numbered("PROCID STEP_NUM_TASKS LOCALID STEP_TASKS_PER_NODE", "SLURM_")
OPEN_MPI = numbered("RANK SIZE LOCAL_RANK LOCAL_SIZE", "OMPI_COMM_WORLD_")
TASKS = {
    "srun": SRUN,
    "srun with PMI": SRUN | {"PMI_RANK": "5", "PMI_SIZE": "8"},
    "Open MPI": OPEN_MPI,
    "Open MPI in an allocation": OPEN_MPI | dict.fromkeys(SRUN, "2"),
    "MPICH": numbered("PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS"),
    "MVAPICH": numbered("RANK SIZE LOCAL_RANK LOCAL_SIZE", "MV2_COMM_WORLD_"),
    "Cray": numbered("RANK SIZE LOCAL_RANK LOCAL_SIZE", "PMI_"),
}


@pytest.mark.parametrize("launcher", TASKS)
def test_launcher_tasks_need_a_rendezvous_address(burnish, monkeypatch, launcher):
    for name, value in TASKS[launcher].items():
        monkeypatch.setenv(name, value)
    for argv in ([], ["--num_processes=2"]):
        assert "started 8 tasks, but MASTER_ADDR" in burnish(*SFT, *argv, status=2)[1]
    with pytest.raises(InputError, match="WORLD_SIZE=1"):
        train()
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert launcher_env.rank_info() == (5, 8, 1, 4)


@pytest.mark.parametrize("name", ["WORLD_SIZE", "SLURM_PTY_PORT"])
def test_an_explicitly_single_process_task_trains(monkeypatch, name):
    for key, value in (SRUN | {name: "1"}).items():
        monkeypatch.setenv(key, value)
    assert train(max_steps=1)[0] == [1]


@contextmanager
def sighup_handler(handler):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        yield
        assert signal.getsignal(signal.SIGHUP) == handler
    finally:
        signal.signal(signal.SIGHUP, before)


def test_the_signals_of_a_closing_terminal_save_a_checkpoint():
    signals = Signals(signal.SIGHUP, signal.SIGTERM, signal.SIGHUP)
    dies = sighup_handler(lambda *_: pytest.fail("the process would have died"))
    with dies, pytest.raises(RunError, match="stopped at step 1"):
        train(trainer={"callbacks": [signals]}, save_strategy="no")
    assert train(resume_from_checkpoint=True)[0] == [2, 3]


def test_sighup_is_ignored_under_nohup():
    with sighup_handler(signal.SIG_IGN):
        assert train(trainer={"callbacks": [Signals(signal.SIGHUP)]})[0] == [1, 2, 3]
