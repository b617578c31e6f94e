"""DPO's reference cache and GRPO's rollouts, both in format version 1, still load."""

import json
import shutil
from pathlib import Path

import oracle
import pytest
import torch

from burnish._native import engine

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED = FIXTURES / "methods-v1"
GRPO = {"reward_names": ["sum"], "max_completion_length": 4, "num_generations": 4, "beta": 0.1}
GRPO |= {"num_iterations": 2, "sync_ref_model": True, "ref_model_sync_steps": 1}
BATCH = {"per_device_train_batch_size": 4}


def train(name, folder, stop_at=None, **options):
    """Returns the log, the notices, and the steps at which completions were sampled."""
    model = oracle.load(FIXTURES / "checkpoint-v1/base", lora={"r": 1})
    per_prompt = 2 if name == "dpo" else 0
    tokens = torch.arange(4 * 2 * (1 + per_prompt), dtype=torch.int32) % 7
    offsets = torch.arange(0, len(tokens) + 1, 2)
    data = engine.PromptDataset(tokens, offsets, per_prompt, [], torch.arange(4), "row ")
    log, notices, sampled_at = [], [], []

    def rewards(examples, completions, step, training):
        sampled_at.append(step)
        return [[float(sum(completion)) for completion in completions]]

    own = json.dumps(GRPO | BATCH if name == "grpo" else {})
    method = engine.Method(name, model, data, None, own, on_samples=rewards)
    options |= BATCH | {"output_dir": str(folder), "max_steps": 2, "logging_steps": 1}
    trainer = engine.Trainer(method, json.dumps(options | {"learning_rate": 0.05}))
    trainer.train(lambda step: step["step"] != stop_at, log.append, notices.append)
    return log, notices, sampled_at


def test_a_stored_cache_spares_the_reference_pass(tmp_path):
    fresh, notices, _ = train("dpo", tmp_path / "fresh")
    assert notices
    (tmp_path / "out").mkdir()
    shutil.copy(STORED / "reference.cache", tmp_path / "out")
    log, notices, _ = train("dpo", tmp_path / "out")
    assert notices == []
    assert log[-1]["loss"] == pytest.approx(fresh[-1]["loss"], rel=1e-4)


def test_a_stored_grpo_checkpoint_resumes_with_its_rollouts(tmp_path):
    whole, _, _ = train("grpo", tmp_path / "whole")
    start = str(STORED / "checkpoint-1")
    (line,), _, sampled_at = train("grpo", tmp_path / "out", resume_from_checkpoint=start)
    assert sampled_at == []
    for name in ("kl", "grad_norm"):
        assert line[name] == pytest.approx(whole[-1][name], rel=1e-2)  # Other machines round apart.
