"""Times full SFT of a vision-language model on the CPU, against TRL at its best.

Each row is an image of a GSM8K question, which the model is to copy out. The runs are as in
sft.py. Only non-padding tokens count, including image tokens.
"""

import argparse
import json
import random
import statistics
import tempfile
import textwrap
from pathlib import Path

from harness.common import BATCH, Row, add_inputs, read_rows
from sft import Workload, known_best, run_once, search

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_native(language: str, folder: Path) -> None:
    """Qwen3-VL's design with random weights: `language`'s shape, and a tower of ViT-B's."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(language, extra_special_tokens=TOKENS)
    theirs = transformers.AutoConfig.from_pretrained(language)
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    text = {name: getattr(theirs, name) for name in (*sizes, "num_key_value_heads")}
    rope = {"rope_type": "default", "rope_theta": 1e5, "mrope_section": [12, 10, 10]}
    config = transformers.Qwen3VLConfig(
        text_config=text | {"vocab_size": len(tokenizer), "head_dim": 64, "rope_parameters": rope},
        vision_config={
            "depth": 12,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_heads": 12,
            "out_hidden_size": theirs.hidden_size,
            "num_position_embeddings": 1024,
            "deepstack_visual_indexes": [3, 7],
        },
        tie_word_embeddings=True,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in TOKENS.items()},
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(),
        chat_template=TEMPLATE,
    ).save_pretrained(folder)


def save_tiled(folder: Path) -> None:
    """SmolVLM's real weights. It scales each image to one tile."""
    import transformers

    transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM).save_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    processor.save_pretrained(folder)


def render_images(rows: list[Row], folder: Path) -> list[Row]:
    """Sides run from 96 to 512 pixels, and the completion is the text that fits."""
    from PIL import Image, ImageDraw

    rng, made = random.Random(0), []
    for number, row in enumerate(rows):
        width, height = rng.randint(96, 512), rng.randint(96, 512)
        lines = textwrap.wrap(row["prompt"][0]["content"], width // 10)[: height // 24]
        image = Image.new("RGB", (width, height), "white")
        ImageDraw.Draw(image).text((4, 4), "\n".join(lines), "black", font_size=18)
        image.save(path := folder / f"{number}.jpg")
        made.append(
            {
                "images": [str(path)],
                "prompt": [{"role": "user", "content": "Copy out the text."}],
                "completion": [{"role": "assistant", "content": " ".join(lines)}],
            }
        )
    return made


def workload(model: Path, rows: list[Row]) -> Workload:
    """The rows come longest first, so that TRL's `grouped` pads them least."""
    from transformers import AutoProcessor
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling as Collator

    collate = Collator(AutoProcessor.from_pretrained(model), completion_only_loss=True)
    labels = [collate([dict(row)])["labels"][0] for row in rows]
    lengths = [(len(own), int((own != -100).sum())) for own in labels]
    order = sorted(range(len(rows)), key=lambda i: lengths[i], reverse=True)
    return Workload(str(model), None, [rows[i] for i in order], [lengths[i] for i in order])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--shape", choices=["native", "tiled"], default="native")
    parser.add_argument("--rows", type=int, default=2 * BATCH, help=f"a multiple of {BATCH}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--burnish", nargs="+", default=["defaults"], help="or lean")
    parser.add_argument(
        "--trl", nargs="*", default=[known_best("full") + "+2x4"], help="settings, as in sft.py"
    )
    parser.add_argument("--search", action="store_true", help="find TRL's best setting first")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model = Path(name, "model")
        save_native(args.model, model) if args.shape == "native" else save_tiled(model)
        work = workload(model, render_images(read_rows(args.data)[: args.rows], Path(name)))
        runs: dict[tuple[str, str], list[dict[str, float]]] = {
            **{("burnish", setting): [] for setting in args.burnish},
            **{("trl", setting): [] for setting in ([search(work)] if args.search else args.trl)},
        }
        for _ in range(args.repeats):
            for (tool, setting), own in runs.items():
                own.append(run_once(work, tool, setting))
    medians = {
        " ".join(who): {key: statistics.median(run[key] for run in own) for key in own[0]}
        for who, own in runs.items()
    }
    print(json.dumps({"tokens": work.tokens, **medians}, indent=2))


if __name__ == "__main__":
    main()
