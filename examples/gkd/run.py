"""GKD brings distilgpt2 closer to GPT-2 on the openings of stories, which are generated here.

About half of the steps train on the student's own samples, and the others on the teacher's.
"""

import itertools
import random

from burnish import GKDConfig, GKDTrainer

PEOPLE = ("The baker", "A young pilot", "My neighbour", "The old judge", "Her brother", "A nurse")
DEEDS = ("walked to", "dreamed of", "wrote about", "ran from", "painted")
PLACES = ("the harbour", "the market", "the forest", "the station")


def main() -> None:
    rows = [
        {"prompt": f"{person} {deed} {place}", "completion": ", and then went home for the night."}
        for person, deed, place in itertools.product(PEOPLE, DEEDS, PLACES)
    ]
    random.Random(0).shuffle(rows)
    trainer = GKDTrainer(
        model="distilbert/distilgpt2",
        teacher_model="openai-community/gpt2",
        args=GKDConfig(
            output_dir="out/gkd",
            overwrite_output_dir=True,
            lmbda=0.5,
            seq_kd=True,
            max_new_tokens=24,
            learning_rate=5e-5,
            num_train_epochs=2,
            logging_steps=4,
            save_strategy="no",
        ),
        train_dataset=rows[16:],
        eval_dataset=rows[:16],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"Divergence from the teacher on held-out rows: {before:.4f} before, {after:.4f} after")


if __name__ == "__main__":
    main()
