"""Pre-trains a small Llama from scratch, beside a plain transformers loop from the same weights.

The loss curves come from one fp32 run each, with documents masked from each other on both sides.
For speed, transformers is spared that mask, and each of its settings is tried first.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness.common import add_inputs, peer_dtype, read_rows
from harness.sft_worker import KEPT_HEAP

Job = dict[str, Any]

CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}
LENGTH, BATCH, LEARNING_RATE, WARMUP = 1024, 2, 3e-4, 2


def trainer_for(job: Job, model: Any, **options: Any) -> Any:
    from burnish import PretrainConfig, PretrainTrainer

    args = PretrainConfig(
        Path(job["folder"], "out"),
        overwrite_output_dir=True,
        use_cpu=True,
        max_length=LENGTH,
        per_device_train_batch_size=BATCH,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        **options,
    )
    return PretrainTrainer(model, args, train_dataset=str(Path(job["folder"], "text.jsonl")))


def run_burnish(job: Job) -> list[tuple[float, float, int]]:
    """Each step's loss, the time at its end, and the tokens so far."""
    steps = []

    class Clock:
        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            steps.append((logs["loss"], time.monotonic(), logs["num_tokens"]))

    exact = {"bf16": False} if job["setting"] == "exact" else {}
    trainer = trainer_for(job, Path(job["folder"], "start"), max_steps=job["steps"], **exact)
    trainer.add_callback(Clock())
    trainer.train()
    return steps


def run_transformers(job: Job) -> list[tuple[float, float, int]]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    start, setting = Path(job["folder"], "start"), job["setting"].split("+")
    tokenizer = AutoTokenizer.from_pretrained(start)
    texts = [row["text"] for row in read_rows(Path(job["folder"], "text.jsonl"))]
    documents = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]]
    stream = torch.tensor([(token, at) for ids in documents for at, token in enumerate(ids)])
    dtype = torch.bfloat16 if "bf16" in setting else torch.float32
    model = AutoModelForCausalLM.from_pretrained(start, dtype=dtype).train()
    forward = torch.compile(model) if "compile" in setting else model
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    steps = []
    for step, batch in enumerate(stream.split(BATCH * LENGTH)[: job["steps"]]):
        ids, positions = batch.reshape(BATCH, LENGTH, 2).unbind(-1)
        inputs = {"labels": ids}
        if "exact" in setting:
            inputs = {"labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
        loss = forward(ids, use_cache=False, **inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.append((loss.item(), time.monotonic(), (step + 1) * BATCH * LENGTH))
    return steps


def run(folder: str, tool: str, setting: str, steps: int) -> tuple[list[float], float]:
    """The losses and the tokens per second, from a process of its own."""
    job = json.dumps({"folder": folder, "tool": tool, "setting": setting, "steps": steps})
    child = subprocess.run(
        [sys.executable, __file__, "--job", job],
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | (KEPT_HEAP if tool == "transformers" else {}),
    )
    if child.returncode:
        raise SystemExit(f"{tool} ({setting}) failed:\n{child.stderr[-2000:]}")
    losses, ends, tokens = zip(*json.loads(child.stdout.splitlines()[-1]), strict=True)
    speed = (tokens[-1] - tokens[WARMUP - 1]) / (ends[-1] - ends[WARMUP - 1])
    print(f"{tool}, {setting}: {speed:.0f} tokens/s", file=sys.stderr)
    return list(losses), speed


def compare(folder: str, args: argparse.Namespace) -> None:
    if args.curve_steps:
        ours, theirs = (
            run(folder, tool, "exact", args.curve_steps)[0] for tool in ("burnish", "transformers")
        )
        gap = max(abs(a - b) / b for a, b in zip(ours, theirs, strict=True))
        for step in range(0, len(ours), max((len(ours) - 1) // 4, 1)):
            print(f"step {step + 1}: Burnish {ours[step]:.5f}, transformers {theirs[step]:.5f}")
        print(f"largest gap: {gap:.4%}")
    kinds = ["fp32", "bf16"] if peer_dtype() == "bfloat16" else ["fp32"]
    settings = args.settings or [*kinds, *(f"{kind}+compile" for kind in kinds)]
    best = settings[0]
    if len(settings) > 1:
        best = max(settings, key=lambda setting: run(folder, "transformers", setting, 6)[1])
    sides = (("burnish", "defaults"), ("transformers", best))
    turns = [[run(folder, *side, 8)[1] for side in sides] for _ in range(args.repeats)]
    medians = []
    for (tool, setting), each in zip(sides, zip(*turns, strict=True), strict=True):
        medians.append(statistics.median(each))
        print(f"{tool}, {setting}: {medians[-1]:.0f} tokens/s ({min(each):.0f}-{max(each):.0f})")
    print(f"ratio: {medians[0] / medians[1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--curve-steps", type=int, default=41)
    parser.add_argument("--vocabulary", type=int, help="train a tokenizer of this size on the data")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--settings", nargs="+", help="transformers' own, such as fp32+compile")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        tools = {"burnish": run_burnish, "transformers": run_transformers}
        print(json.dumps(tools[args.job["tool"]](args.job)))
        return
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        turns = (row["prompt"] + row["completion"] for row in read_rows(args.data))
        texts = ["\n".join(turn["content"] for turn in row) for row in turns]
        lines = "\n".join(json.dumps({"text": text}) for text in texts)
        Path(folder, "text.jsonl").write_text(lines, encoding="utf-8")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        if args.vocabulary:
            tokenizer = tokenizer.train_new_from_iterator(texts, args.vocabulary)
        tokenizer.save_pretrained(own := Path(folder, "tokenizer"))
        config = CONFIG | {"vocab_size": len(tokenizer)}
        new = trainer_for({"folder": folder}, config, bf16=False, tokenizer_name_or_path=own)
        new.save_model(Path(folder, "start"))
        compare(folder, args)


if __name__ == "__main__":
    main()
