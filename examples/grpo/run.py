"""GRPO teaches a small model to give right sums, briefly. The prompts are generated here."""

import random
import re
from typing import Any

from burnish import GRPOConfig, GRPOTrainer

Chat = list[dict[str, str]]


def correct(completions: list[Chat], answer: list[int], **_: Any) -> list[float]:
    """1 where a completion's last number is the answer. A row's other columns arrive by name."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(sum_)]) for found, sum_ in zip(numbers, answer, strict=True)]


def brief(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [-len(ids) / 16 for ids in completion_ids]


def main() -> None:
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}
        for b in range(1, 16)
        for a in range(1, b + 1)
    ]
    random.Random(0).shuffle(rows)
    trainer = GRPOTrainer(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        reward_funcs=[correct, brief],
        args=GRPOConfig(
            output_dir="out/grpo",
            overwrite_output_dir=True,
            reward_weights=[1.0, 0.2],
            num_generations=8,
            per_device_train_batch_size=32,  # completions, so four prompts per step
            max_completion_length=16,
            learning_rate=2e-5,
            max_steps=16,
            logging_steps=4,
            save_strategy="no",
        ),
        train_dataset=rows[16:],
        eval_dataset=rows[:16],
    )
    before = trainer.evaluate()["eval_rewards/correct/mean"]
    trainer.train()
    after = trainer.evaluate()["eval_rewards/correct/mean"]
    print(f"Right answers on held-out prompts: {before:.0%} before, {after:.0%} after")


if __name__ == "__main__":
    main()
