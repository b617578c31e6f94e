"""Learning rates equal those of transformers' schedulers."""

import json
import math

import pytest
import torch
from transformers import SchedulerType, get_scheduler

from burnish._native import engine
from burnish.errors import InputError

RATE = 3e-4
UNSUPPORTED = ["reduce_lr_on_plateau", "greedy"]
SHAPES = ("linear", "cosine", "1-sqrt")
SCHEDULES = [
    ("linear", {}),
    ("cosine", {}),
    ("cosine", {"num_cycles": 1.25}),
    ("cosine_with_restarts", {}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("polynomial", {}),
    ("polynomial", {"lr_end": 1e-5, "power": 2.5}),
    ("constant", {}),
    ("constant_with_warmup", {}),
    ("inverse_sqrt", {}),
    ("inverse_sqrt", {"timescale": 7}),
    ("cosine_with_min_lr", {"min_lr": 2e-5}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.2, "num_cycles": 1.0}),
    ("cosine_warmup_with_min_lr", {"min_lr": 2e-5}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2, "warmup_lr_rate": 0.1}),
    ("warmup_stable_decay", {"num_decay_steps": 9}),
    ("warmup_stable_decay", {"num_decay_steps": 5, "num_stable_steps": 4, "min_lr_ratio": 0.1}),
    ("warmup_stable_decay", {"num_decay_steps": 9, "num_cycles": 1.5}),
    *(
        ("warmup_stable_decay", {"num_decay_steps": 9, "warmup_type": shape, "decay_type": shape})
        for shape in SHAPES
    ),
]


def rates(name, arguments, warmup=0, steps=23):
    options = {"lr_scheduler_type": name, "lr_scheduler_kwargs": arguments, "warmup_steps": warmup}
    return engine.learning_rates(json.dumps({"learning_rate": RATE, **options}), steps)


def test_the_table_covers_every_schedule():
    assert {name for name, _ in SCHEDULES} | set(UNSUPPORTED) == {
        kind.value for kind in SchedulerType
    }


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize(("name", "arguments"), SCHEDULES, ids=str)
def test_rates_match_transformers(name, arguments):
    for warmup, steps in ((0, 23), (4, 23), (0.25, 23), (30, 23), (0, 1)):
        optimizer = torch.optim.SGD([torch.zeros(1)], RATE)
        whole_steps = warmup if warmup >= 1 else math.ceil(warmup * steps)
        scheduler = get_scheduler(name, optimizer, whole_steps, steps, arguments)
        wanted = []
        for _ in range(steps):
            wanted += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
        assert rates(name, arguments, warmup, steps) == pytest.approx(wanted, rel=1e-9, abs=1e-18)


@pytest.mark.parametrize(
    ("name", "arguments", "named"),
    [
        *((name, {}, name) for name in UNSUPPORTED),
        ("cosin", {}, "cosine"),
        ("cosine", {"cycles": 2}, "cycles"),
        ("linear", {"min_lr": 1e-6}, "min_lr"),
        ("cosine_with_min_lr", {}, "min_lr"),
        ("cosine_with_min_lr", {"min_lr": 1e-6, "min_lr_rate": 0.1}, "min_lr"),
        ("polynomial", {"lr_end": 1.0}, "lr_end"),
        ("warmup_stable_decay", {}, "num_decay_steps"),
        ("warmup_stable_decay", {"num_decay_steps": 3, "decay_type": "step"}, "decay_type"),
    ],
    ids=str,
)
def test_a_schedule_that_cannot_be_followed_is_rejected(name, arguments, named):
    with pytest.raises(InputError, match=named):
        rates(name, arguments)
