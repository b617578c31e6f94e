"""A run from scratch resumes if, and only if, it would start from the same weights."""

import json

import method_oracle as methods
import oracle
import pytest
import tiny

from burnish._native import engine
from burnish.errors import InputError

CONFIG = {**tiny.LLAMA, "transformers_version": "5.0.0"}
RESUME = {"resume_from_checkpoint": "true"}


def train(folder, changes=None, init_seed=0, **options):
    model = engine.Model.random(json.dumps(CONFIG | (changes or {})), init_seed, exact=True)
    oracle.train(model, oracle.dataset(oracle.random_rows()), folder, max_steps=2, **options)
    return model.state_dict()


def test_a_transformers_upgrade_does_not_block_a_resume(tmp_path):
    train(tmp_path / "resumed", stop_at=1)
    upgraded = {"transformers_version": "5.1.0", "a_new_field": None}
    resumed = train(tmp_path / "resumed", upgraded, **RESUME)
    oracle.assert_same_bits(resumed, train(tmp_path / "uninterrupted"))


@pytest.mark.parametrize(
    ("changes", "init_seed", "named"),
    [
        ({}, 1, "seed 0.* is now seed 1"),
        ({"pad_token_id": 3}, 0, "padding_idx 3"),
        ({"initializer_range": 0.1}, 0, "initializer_range"),
    ],
)
def test_other_initial_weights_are_rejected(tmp_path, changes, init_seed, named):
    train(tmp_path, stop_at=1)
    with pytest.raises(InputError, match=named):
        train(tmp_path, changes, init_seed, **RESUME)


def test_a_checkpoint_from_a_pretrained_model_is_rejected(tiny_model, tmp_path):
    config = json.loads((tiny_model() / "config.json").read_text())
    data = oracle.dataset(oracle.random_rows())
    oracle.train(oracle.load(tiny_model()), data, tmp_path, max_steps=2, stop_at=1)
    with pytest.raises(InputError, match="base model's fingerprint"):
        train(tmp_path, config, **RESUME)


def train_dpo(folder, changes=None, after_sft=False, stop_at=None, **options):
    """With `after_sft`, the reference model is no longer the random initialization."""
    model = engine.Model.random(json.dumps(CONFIG | (changes or {})), 0, exact=True)
    if after_sft:
        oracle.train(model, oracle.dataset(oracle.random_rows()), folder / "sft", max_steps=1)
    data = methods.prompts(methods.PAIRS)
    method = engine.Method("dpo", model, data, None, "{}")
    options |= {"output_dir": str(folder / "dpo"), "max_steps": 2}
    engine.Trainer(method, json.dumps(options)).train(lambda step: step["step"] != stop_at)
    return model.state_dict()


def test_an_upgrade_does_not_block_dpo_but_another_reference_model_does(tmp_path):
    train_dpo(tmp_path / "resumed", stop_at=1)
    upgraded = {"transformers_version": "5.1.0"}
    with pytest.raises(InputError, match="hash of the reference model's weights"):
        train_dpo(tmp_path / "resumed", upgraded, after_sft=True, **RESUME)
    resumed = train_dpo(tmp_path / "resumed", upgraded, **RESUME)
    oracle.assert_same_bits(resumed, train_dpo(tmp_path / "uninterrupted"))
