"""SmolVLM learns to read codes from small, tilted, scratched images, which are generated here."""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from burnish import AutoModelForImageTextToText, AutoProcessor, LoraConfig, SFTConfig, SFTTrainer

MODEL, OUTPUT, DATA = "HuggingFaceTB/SmolVLM-256M-Instruct", "out/reading", Path("out/reading-data")
QUESTION = "What is written here?"
# One tile of a quarter of the usual area, so that a laptop gets through them.
TILE = {"longest_edge": 256}
SMALL = {"do_image_splitting": False, "size": TILE, "max_image_size": TILE, "image_seq_len": 16}


def draw_code(code: str, rng: random.Random) -> Image.Image:
    size = rng.randint(170, 260), rng.randint(80, 140)
    paper, ink = (tuple(rng.randint(low, low + 80) for _ in "rgb") for low in (175, 0))
    image = Image.new("RGB", size, paper)
    pen = ImageDraw.Draw(image)
    pen.text((size[0] / 2, size[1] / 2), code, ink, anchor="mm", font_size=rng.randint(28, 40))
    for _ in range(3):
        pen.line([0, rng.randrange(size[1]), size[0], rng.randrange(size[1])], ink)
    return image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR, fillcolor=paper)


def write_rows(name: str, count: int, rng: random.Random) -> list[dict[str, Any]]:
    rows = []
    for number in range(count):
        code = "".join(rng.choices("ACEFHKMNPRTXY234679", k=5))
        draw_code(code, rng).save(DATA / f"{name}-{number}.png")
        rows.append(
            {
                "images": [f"{name}-{number}.png"],
                "prompt": [{"role": "user", "content": QUESTION}],
                "completion": [{"role": "assistant", "content": code}],
            }
        )
    (DATA / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def show_accuracy(name: str, processor: Any, rows: list[dict[str, Any]]) -> None:
    """An answer is right if the code is anywhere in it, whatever its case and spaces."""
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    images = [[Image.open(DATA / row["images"][0])] for row in rows]
    inputs = processor(text=[prompt] * len(rows), images=images, return_tensors="pt")
    ids = AutoModelForImageTextToText.from_pretrained(name).generate(**inputs, max_new_tokens=20)
    answers = processor.batch_decode(
        ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )
    pairs = [
        (row["completion"][0]["content"], said) for row, said in zip(rows, answers, strict=True)
    ]
    right = sum(code in said.upper().replace(" ", "") for code, said in pairs)
    print(f"\n{name} reads {right} of {len(rows)} held-out images:")
    for code, said in pairs[:3]:
        print(f"  {code}: {said.strip()!r}")


def main() -> None:
    DATA.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    held_out = write_rows("test", 50, rng)
    write_rows("train", 240, rng)
    show_accuracy(MODEL, AutoProcessor.from_pretrained(MODEL, **SMALL), held_out)
    SFTTrainer(
        model=MODEL,
        args=SFTConfig(
            output_dir=OUTPUT,
            overwrite_output_dir=True,
            processor_kwargs=SMALL,
            learning_rate=4e-4,
            warmup_steps=3,
            per_device_train_batch_size=4,
            num_train_epochs=1,
            save_strategy="no",
        ),
        train_dataset=DATA / "train.jsonl",
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    ).train()
    show_accuracy(OUTPUT, AutoProcessor.from_pretrained(OUTPUT), held_out)


if __name__ == "__main__":
    main()
