"""KTO with LoRA: thumbs up for answers and down for refusals. The rows are generated here.

Unlike DPO, KTO needs no pairs. Each prompt has one completion and one label.
"""

import random
from typing import Any

from burnish import KTOConfig, KTOTrainer, LoraConfig


def vote(a: int, b: int, good: bool) -> dict[str, Any]:
    answer = f"The sum is {a + b}." if good else "I would rather not do sums today."
    return {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "completion": [{"role": "assistant", "content": answer}],
        "label": good,
    }


def main() -> None:
    sums = [(a, b) for b in range(1, 16) for a in range(1, b + 1)]
    random.Random(0).shuffle(sums)
    rows = [vote(a, b, good=i % 2 == 0) for i, (a, b) in enumerate(sums)]
    trainer = KTOTrainer(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        args=KTOConfig(
            output_dir="out/kto",
            overwrite_output_dir=True,
            learning_rate=5e-4,
            num_train_epochs=1,
            logging_steps=4,
            save_strategy="no",
        ),
        train_dataset=rows[16:],
        eval_dataset=rows[:16],
        peft_config=LoraConfig(r=16, lora_alpha=32),
    )
    trainer.train()
    metrics = trainer.evaluate()
    print("Held-out rewards, which start at 0:")
    for name in ("chosen", "rejected", "margins"):
        print(f"  {name}: {metrics[f'eval_rewards/{name}']:+.2f}")


if __name__ == "__main__":
    main()
