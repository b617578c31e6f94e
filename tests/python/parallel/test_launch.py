"""Whole jobs, as users start them: with num_processes, torchrun or srun, and on two hosts."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import layouts
import psutil
import pytest

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
STEPS = 8
# It holds up a step while a file says so, which lets a test act at a known point.
SCRIPT = """
import json, os, pathlib, sys, time
import burnish, burnish.config.launcher_env

model, here = sys.argv[1], pathlib.Path(sys.argv[2])
rank = burnish.config.launcher_env.rank_info().rank

class Holds(burnish.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3 and (here / "raise").exists() and rank == 1:
            (here / "raise").unlink()
            raise KeyError("mine")
        while state.global_step == 5 and (here / "hold").exists():
            (here / f"held-{rank}").write_text(str(os.getpid()))
            time.sleep(0.1)

if rank == 1 and (here / "slow").exists():
    rows = (time.sleep(5 / 30) or row for row in map(json.loads, (here / "rows.jsonl").open()))
else:
    rows = map(json.loads, (here / "rows.jsonl").open())
args = burnish.SFTConfig(
    here / "out", bf16=False, learning_rate=1e-3, logging_steps=1, max_steps=8, save_steps=2,
    async_save=False, per_device_train_batch_size=6, zero_stage=3, rank_timeout=4, ddp_timeout=2,
)
burnish.SFTTrainer(model, args, train_dataset=rows, callbacks=[Holds()]).train()
"""


@pytest.fixture
def here(tmp_path):
    rows = "".join(json.dumps(row) + "\n" for row in layouts.rows_for("SFT"))
    (tmp_path / "rows.jsonl").write_text(rows)
    (tmp_path / "job.py").write_text(SCRIPT)
    return tmp_path


@pytest.fixture
def start(here):
    started = []

    def process(*words, **variables):
        log = here / f"log-{len(started)}"
        with log.open("w") as errors:
            child = subprocess.Popen(
                list(map(str, words)),
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | {"OMP_NUM_THREADS": "1", **variables},
            )
        child.stderr_text = log.read_text
        started.append(child)
        return child

    yield process
    for child in started:
        end(child)
        child.stdout.close()


def end(child):
    with suppress(psutil.Error):
        for process in [*psutil.Process(child.pid).children(recursive=True), child]:
            with suppress(psutil.Error):
                process.kill()
    child.wait()


def until(test, *children):
    deadline = time.monotonic() + 180
    while not test():
        alive = all(child.poll() is None for child in children)
        assert alive and time.monotonic() < deadline, [child.stderr_text() for child in children]
        time.sleep(0.05)


def losses(here):
    path = here / "out" / "metrics.jsonl"
    return (
        [json.loads(line)["loss"] for line in path.read_text().splitlines()]
        if path.exists()
        else []
    )


@pytest.fixture
def expected(alone, folder_of):
    wanted = [line["loss"] for line in alone("SFT", folder_of("qwen3"), max_steps=STEPS)["log"]]
    return pytest.approx(wanted, rel=1e-4)


@pytest.fixture
def command(here, folder_of):
    words = [sys.executable, "-m", "burnish", "sft", "--model_name_or_path", folder_of("qwen3")]
    words += [
        "--dataset_name",
        here / "rows.jsonl",
        "--output_dir",
        here / "out",
        "--bf16",
        "false",
    ]
    words += ["--learning_rate", 1e-3, "--logging_steps", 1, "--per_device_train_batch_size", 6]
    return words


def test_accelerates_file_starts_ranks_that_print_once(here, start, command, expected):
    config = "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config: {zero_stage: 2}"
    (here / "a.yaml").write_text(config)
    child = start(*command, "--max_steps", STEPS, "--accelerate_config", here / "a.yaml", "--json")
    assert json.loads(child.communicate(timeout=180)[0] or "{}").get("global_step") == STEPS, (
        child.stderr_text()
    )
    assert child.returncode == 0 and losses(here) == expected
    assert child.stderr_text().count("ranks: 2, as data 2, ZeRO 2 over 2") == 1
    assert child.stderr_text().count("step 1/8") == 1


def test_bad_input_is_reported_once(start, command):
    child = start(*command, "--num_processes", 2, "--tensor_parallel_size", 4)
    assert child.wait(180) == 2
    assert re.fullmatch("error: .*would work with tensor_parallel_size 2.\n", child.stderr_text())


def test_local_ranks_listen_on_loopback_stop_together_and_name_a_dead_one(here, start, command):
    words = [
        *command,
        "--num_processes",
        2,
        "--max_steps",
        10**6,
        "--resume_from_checkpoint",
        "auto",
    ]
    child = start(*words)
    until(lambda: losses(here), child)
    ranks = psutil.Process(child.pid).children()
    listening = {c.laddr.ip for p in ranks for c in p.net_connections() if c.status == "LISTEN"}
    assert len(ranks) == 2 and listening <= {"127.0.0.1", "::1"}
    ranks[1].terminate()  # One rank's signal stops all.
    assert child.wait(60) == 1 and child.stderr_text().count("error: stopped at step") == 1
    done = len(losses(here))
    assert (here / "out" / f"checkpoint-{done}").exists()

    child = start(*words)
    until(lambda: len(losses(here)) > done, child)
    ranks = sorted(psutil.Process(child.pid).children(), key=lambda p: p.environ()["RANK"])
    ranks[1].kill()
    assert child.wait(10) == 1 and "error: Rank 1 (process" in child.stderr_text()
    assert not ranks[0].is_running()


@pytest.mark.skipif(os.sched_getscheduler(0) != os.SCHED_OTHER, reason="a chosen policy is kept")
def test_gloos_threads_use_sched_batch_and_the_training_thread_does_not(here, start, command):
    child = start(*command, "--num_processes", 2, "--max_steps", 10**6)
    until(lambda: losses(here), child)
    first, _ = psutil.Process(child.pid).children()
    first.suspend()  # so that no thread ends meanwhile
    policies = {thread.id: os.sched_getscheduler(thread.id) for thread in first.threads()}
    assert policies[first.pid] == os.SCHED_OTHER and os.SCHED_BATCH in policies.values()


def test_a_hang_up_reaches_the_launchers_ranks_and_they_save(here, start, command):
    child = start(*command, "--num_processes", 2, "--max_steps", 10**6, "--save_strategy", "no")
    until(lambda: losses(here), child)
    child.send_signal(signal.SIGHUP)
    assert child.wait(60) == 1, child.stderr_text()
    assert (here / "out" / f"checkpoint-{len(losses(here))}").exists()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def srun(here, start, folder_of):
    def tasks():
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {
            "SLURM_STEP_NUM_TASKS": "2",
            "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
            "SLURM_LOCALID": "0",
        }
        words = sys.executable, here / "job.py", folder_of("qwen3"), here
        return [start(*words, **shared, SLURM_PROCID=n, SLURM_NODEID=n) for n in "01"]

    return tasks


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_slow_rank_is_waited_for_and_a_dead_or_frozen_one_is_named(here, srun, signal_number):
    (here / "slow").touch()  # for 5 s, which is longer than both timeouts
    (here / "hold").touch()
    first, second = srun()
    until(lambda: len(list(here.glob("held-*"))) == 2, first, second)
    second.send_signal(signal_number)
    (here / "hold").unlink()
    assert first.wait(20) == 1
    assert (
        f"Rank 1 (process {second.pid} on {socket.gethostname()}) has died" in first.stderr_text()
    )


def test_mpiruns_tasks_train_as_one_job(here, start, folder_of, expected):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= dict.fromkeys(("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), "2")
    words = sys.executable, here / "job.py", folder_of("qwen3"), here
    tasks = [
        start(*words, **shared, OMPI_COMM_WORLD_RANK=n, OMPI_COMM_WORLD_LOCAL_RANK=n) for n in "01"
    ]
    assert [task.wait(180) for task in tasks] == [0, 0], tasks[0].stderr_text()
    assert losses(here) == expected


def test_torchrun_restarts_a_job_that_then_resumes_unaided(here, start, folder_of, expected):
    (here / "raise").touch()
    words = ["--nproc-per-node", 2, "--max-restarts", 1, "--master-addr", "127.0.0.1"]
    child = start(
        *TORCHRUN, *words, "--master-port", free_port(), here / "job.py", folder_of("qwen3"), here
    )
    assert child.wait(240) == 0, child.stderr_text()
    assert (
        "KeyError: 'mine'" in child.stderr_text()
        and "checkpoint-2, after step 2" in child.stderr_text()
    )
    assert losses(here) == expected


@contextmanager
def two_hosts():
    """Network namespaces that only this test uses, joined by a cable."""
    names = [f"burnish-{os.getpid()}-{n}" for n in "ab"]

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True, check=False).returncode == 0

    if not shutil.which("ip") or not ip("netns", "add", names[0]):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        assert ip("netns", "add", names[1])
        assert ip(
            "-n",
            names[0],
            "link",
            "add",
            "cable",
            "type",
            "veth",
            "peer",
            "cable",
            "netns",
            names[1],
        )
        for number, name in enumerate(names, 1):
            assert ip("-n", name, "addr", "add", f"10.0.0.{number}/24", "dev", "cable")
            assert all(ip("-n", name, "link", "set", link, "up") for link in ("lo", "cable"))
        yield names, lambda: ip("-n", names[1], "link", "set", "cable", "down")
    finally:
        for name in names:
            ip("netns", "delete", name)


def test_a_job_on_two_hosts_outlives_one_of_them(here, start, folder_of, expected):
    (here / "hold").touch()
    with two_hosts() as (names, unplug):
        agents = []
        for number, name in enumerate(names, 1):
            rendezvous = f"is_host={number == 1},last_call_timeout=10,keep_alive_interval=1"
            words = [
                "--nnodes",
                "1:2",
                "--max-restarts",
                2,
                "--rdzv-backend",
                "c10d",
                "--rdzv-id",
                "a",
            ]
            words += ["--rdzv-endpoint", "10.0.0.1:29400", "--local-addr", f"10.0.0.{number}"]
            words += ["--rdzv-conf", rendezvous, here / "job.py", folder_of("qwen3"), here]
            agents.append(
                start("ip", "netns", "exec", name, *TORCHRUN, *words, GLOO_SOCKET_IFNAME="cable")
            )
        until(lambda: len(list(here.glob("held-*"))) == 2, *agents)
        assert unplug()  # first, so that no connection is closed
        end(agents[1])
        (here / "hold").unlink()
        assert agents[0].wait(240) == 0, agents[0].stderr_text()
    assert "has died or cannot be reached" in agents[0].stderr_text()
    assert "began on 2 data-parallel ranks and now has 1" in agents[0].stderr_text()
    assert losses(here) == expected and Path(here, "out", "model.safetensors").exists()
