"""What rounding to bf16 loses of a short fine-tune: on its task, and by Burnish's two measures."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch

import burnish

THINGS = ("cat", "river", "train", "piano", "apple", "storm", "garden", "clock")
# Model-written.
PAIRS = [
    {
        "prompt": [{"role": "user", "content": f"Describe a {thing}."}],
        "chosen": [{"role": "assistant", "content": f"Ahoy! A {thing} be a fine thing, matey."}],
        "rejected": [{"role": "assistant", "content": f"A {thing} is a common thing."}],
    }
    for thing in THINGS
]
# The method, whether it trains a LoRA, its steps and its learning rate.
TRAININGS = (("DPO", False, 2, 2e-6), ("DPO", True, 4, 2e-5), ("SFT", True, 6, 2e-4))


def margin(name: str | Path, tokenizer: Any) -> float:
    """The log-probability of the chosen completions, less that of the rejected."""
    model, total = burnish.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), 0.0
    for pair in PAIRS:
        prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)
        start = len(prompt["input_ids"])
        for side, sign in (("chosen", 1), ("rejected", -1)):
            ids = torch.tensor(
                tokenizer.apply_chat_template(pair["prompt"] + pair[side])["input_ids"]
            )
            logits = model(ids[None]).logits[0, start - 1 : -1].cpu()
            total += sign * logits.log_softmax(1).gather(1, ids[start:, None]).sum().item()
    return total


def train(model: str, folder: Path, method: str, lora: bool, steps: int, rate: float) -> None:
    options = {"max_steps": steps, "learning_rate": rate, "per_device_train_batch_size": 4}
    completions = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    adapter = burnish.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    getattr(burnish, f"{method}Trainer")(
        model,
        args=getattr(burnish, f"{method}Config")(folder, save_strategy="no", **options),
        train_dataset=PAIRS if method == "DPO" else completions,
        peft_config=adapter if lora else None,
    ).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    tokenizer = burnish.AutoTokenizer.from_pretrained(model)
    before = margin(model, tokenizer)
    print("| Training | Lost on the task | By outputs | By weights |")
    for training in TRAININGS:
        with tempfile.TemporaryDirectory() as name:
            run, out = Path(name, "run"), Path(name, "out")
            train(model, run, *training)
            options: dict[str, Any] = {"dtype": "bfloat16", "overwrite_output_dir": True}
            by_weights = burnish.export(run, out, check_tokens=0, **options)["drift"]["change_lost"]
            by_outputs = burnish.export(run, out, **options)["drift"]["change_lost"]
            kept = (margin(out, tokenizer) - before) / (margin(run, tokenizer) - before)
            print(
                f"| {training} | {1 - kept:.0%} | {by_outputs:.0%} | {by_weights:.0%} |", flush=True
            )


if __name__ == "__main__":
    main()
