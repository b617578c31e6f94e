"""Teaches a small hub model to answer like a pirate, and shows its answers before and after.

The chats in train.jsonl and test.jsonl are model-written.
"""

import json
from pathlib import Path
from typing import Any

from burnish import AutoModelForCausalLM, AutoTokenizer, SFTConfig, SFTTrainer
from burnish.console import printable
from burnish.errors import InputError

HERE = Path(__file__).parent
OUTPUT = "out/demo"
MODEL, FALLBACK = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def load(name: str) -> tuple[AutoModelForCausalLM, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    return AutoModelForCausalLM.from_pretrained(name, dtype="float32"), tokenizer


def show_answers(title: str, model: AutoModelForCausalLM, tokenizer: Any) -> None:
    print(f"\n{title}\n")
    for line in (HERE / "test.jsonl").read_text(encoding="utf-8").splitlines()[:3]:
        question = json.loads(line)["messages"][:1]
        prompt = tokenizer.apply_chat_template(
            question, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=48)[0, prompt["input_ids"].shape[1] :]
        answer = " ".join(tokenizer.decode(ids, skip_special_tokens=True).split())
        print(f"  Q: {question[0]['content']}\n  A: {printable(answer)}\n", flush=True)


def main() -> None:
    try:
        model, tokenizer = load(MODEL)
    except InputError as error:
        print(f"{error}\nUsing {FALLBACK} instead.")
        model, tokenizer = load(FALLBACK)
    show_answers("Before fine-tuning, on held-out questions:", model, tokenizer)
    SFTTrainer(
        model=model,
        args=SFTConfig(
            output_dir=OUTPUT,
            overwrite_output_dir=True,
            assistant_only_loss=True,
            learning_rate=1e-4,
            warmup_steps=2,
            eval_strategy="epoch",
            eval_on_start=True,
            logging_steps=4,
            save_strategy="no",
        ),
        train_dataset=HERE / "train.jsonl",
        eval_dataset=HERE / "test.jsonl",
        processing_class=tokenizer,
    ).train()
    show_answers(f"After fine-tuning, loaded again from {OUTPUT}:", *load(OUTPUT))
    print(f"Talk to it: .venv/bin/burnish chat --model_name_or_path {OUTPUT}")


if __name__ == "__main__":
    main()
