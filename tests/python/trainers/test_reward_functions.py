"""GRPO's reward functions: their arguments, reward models, and the built-in ones."""

import asyncio
import json
import random
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import transformers

from burnish import GRPOConfig, GRPOTrainer, rewards
from burnish.cli.main import main
from burnish.errors import RunError

OPTIONS = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 2, "bf16": False}
OPTIONS |= {"max_completion_length": 5, "logging_steps": 1}


def as_chat(text, role="assistant"):
    return [{"role": role, "content": text}]


def samples(folder):
    return [json.loads(line) for line in (folder / "completions.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("chat", [False, True])
def test_reward_functions_get_the_same_arguments_as_in_trl(tiny_model, tmp_path, chat):
    from datasets import Dataset
    from trl import GRPOConfig as TheirConfig
    from trl import GRPOTrainer as TheirTrainer

    rows = [{"prompt": as_chat(n, "user") if chat else n, "n": {"is": n}} for n in "abcd"]
    calls, tokenizer = [], tiny.tokenizer()

    def record(**given):
        state = given["trainer_state"]
        calls.append(given | {"trainer_state": (state.global_step, state.max_steps)})
        return [0.0, 1.0] * 2

    options = OPTIONS | {"shuffle_dataset": False, "use_cpu": True, "save_strategy": "no"}
    GRPOTrainer(tiny_model(), record, GRPOConfig(tmp_path / "a", **options), rows).train()
    args = TheirConfig(tmp_path / "b", **options)
    TheirTrainer(str(tiny_model()), record, args, Dataset.from_list(rows)).train()
    for ours, theirs in zip(calls[:2], calls[2:], strict=True):
        assert ours.keys() == theirs.keys()
        for name in ("prompts", "n", "trainer_state"):
            assert ours[name] == theirs[name]
        for call in (ours, theirs):
            texts = tokenizer.batch_decode(call["completion_ids"], skip_special_tokens=True)
            assert call["completions"] == [as_chat(text) if chat else text for text in texts]


def test_every_kind_of_function_is_scored_and_logged(tiny_model, tmp_path):
    barrier = asyncio.Barrier(2)

    async def waits(prompts, value, **_):
        await asyncio.wait_for(barrier.wait(), 30)
        return np.full(len(prompts), value)

    def logs(prompts, rare, log_extra, log_metric, **_):
        log_extra("upper", [prompt.upper() for prompt in prompts])
        log_metric("mine", 7)
        return rare

    functions = [partial(waits, value=1), partial(waits, value=2), logs, "think_format_reward"]
    functions.append(lambda prompts, **_: [torch.tensor(0.5)] * len(prompts))
    rows = [{"prompt": "a"}, {"prompt": "b", "rare": 3}]

    def alternating(prompts, **_):  # A run with no gradient would fail.
        return [1, -1] * (len(prompts) // 2)

    functions.append(alternating)
    trainer = GRPOTrainer(tiny_model(), functions, GRPOConfig(tmp_path, **OPTIONS), rows)
    trainer.train()
    for sample in samples(tmp_path):
        expected = {"waits": 1, "waits_2": 2, "think_format_reward": 0, "<lambda>": 0.5}
        assert abs(sample["rewards"].pop("alternating")) == 1
        assert sample["rewards"] == expected | {"logs": 3 if sample["prompt"] == "b" else None}
        assert sample["extra"] == {"upper": sample["prompt"].upper()}
        assert sample["metrics"] == {"mine": 7}
    line = trainer.state.log_history[0]
    assert (line["reward"], line["rewards/logs/mean"], line["mine"]) == (5, 3, 7)
    metrics = trainer.evaluate([{"prompt": "c", "rare": 9}])
    assert (metrics["eval_rewards/logs/mean"], metrics["eval_mine"]) == (9, 7)


@pytest.mark.parametrize("flag", ["--reward_model_name_or_path", "--reward_funcs"])
def test_a_reward_model_scores_as_in_transformers(tiny_model, tmp_path, flag):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    config = transformers.AutoConfig.for_model(
        **tiny.QWEN2, num_labels=1, pad_token_id=tiny.PAD, initializer_range=0.2
    )
    torch.manual_seed(0)
    reward_model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for part in (reward_model, tokenizer):
        part.save_pretrained(tmp_path / "judge")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "judge")
    chat = flag == "--reward_funcs"
    rows = [{"prompt": as_chat(text, "user") if chat else text} for text in ("a", "b and c")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    options = OPTIONS | {"dataset_name": tmp_path / "rows.json", "output_dir": tmp_path / "out"}
    argv = [f"--{name}={value}" for name, value in options.items()]
    model = f"--model_name_or_path={tiny_model()}"
    assert main(["grpo", model, f"{flag}={tmp_path / 'judge'}", *argv]) == 0
    found = samples(tmp_path / "out")
    assert len(found) == 8
    for sample in found:
        text = sample["prompt"] + (as_chat(sample["completion"]) if chat else sample["completion"])
        text = tokenizer.apply_chat_template(text, tokenize=False) if chat else text
        expected = reward_model(
            **tokenizer(text, return_tensors="pt", add_special_tokens=False)
        ).logits
        assert sample["rewards"]["judge"] == pytest.approx(expected.item(), abs=1e-4)


def test_a_row_too_long_for_a_reward_model_is_reported(tiny_model, tmp_path):
    sizes = {"vocab_size": 267, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, num_labels=1, pad_token_id=tiny.PAD)
    for part in (transformers.GPT2ForSequenceClassification(config), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "judge")
    args = GRPOConfig(tmp_path / "out", **OPTIONS, shuffle_dataset=False)
    rows = [{"prompt": "a"}, {"prompt": "a" * 40}]
    with pytest.raises(
        RunError, match=r"^train_dataset, row 1: the reward model judge accepts 32 "
    ):
        GRPOTrainer(tiny_model(), tmp_path / "judge", args, rows).train()


def test_format_and_length_rewards_match_trl():
    import trl.rewards

    rng, parts = random.Random(0), ["<think>", "</think>", "a", "\n", " "]
    texts = [as_chat("".join(rng.choices(parts, k=rng.randint(0, 5)))) for _ in range(500)]
    expected = trl.rewards.think_format_reward(texts)
    assert rewards.think_format_reward(texts) == expected
    assert 0 < sum(expected) < len(texts)
    ids = [[0] * length for length in range(14)]
    ours, theirs = (m.get_soft_overlong_punishment(10, 4) for m in (rewards, trl.rewards))
    assert ours(ids) == theirs(ids)
    assert ours.__name__ == theirs.__name__
