"""Trains real weights with DPO, KTO, GRPO and GKD, and plots a held-out metric along each run.

Each is computed from the saved checkpoints, independently of what the trainers log.
Intervals are 95% bootstrap intervals over held-out conversations or prompts.
"""

import argparse
import json
import random
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, quantiles
from typing import Any

from harness.common import Row, add_inputs, encode, read_rows

import burnish  # isort: skip
import torch

POINTS = 3  # checkpoints in each run, after the start
BETA = 0.1
MAX_LENGTH = 384
NEW_TOKENS = 16
TITLES = {
    "dpo": "DPO: reward margin",
    "kto": "KTO: reward margin",
    "grpo": "GRPO: accuracy",
    "gkd": "GKD: divergence from the teacher",
}


@dataclass
class Score:
    """One held-out row's value under each checkpoint. Rows of a group are not independent."""

    group: str
    values: list[float]
    desirable: bool = True


def train(
    method: str, model: str, rows: list[Row], folder: Path, options: Row, **more: Any
) -> dict[int, Any]:
    """The model at the start and at each checkpoint, by step."""
    output = folder / f"{method}-run"
    config = getattr(burnish, f"{method.upper()}Config")(
        output_dir=str(output),
        overwrite_output_dir=True,
        save_steps=-(-options["max_steps"] // POINTS),
        save_only_model=True,
        warmup_steps=2,
        logging_steps=4,
        **options,
    )
    trainer = getattr(burnish, f"{method.upper()}Trainer")
    trainer(model=model, args=config, train_dataset=rows, **more).train()
    saved = {int(path.name.split("-")[1]): path for path in output.glob("checkpoint-*")}
    names = {0: model, **saved, options["max_steps"]: output}
    load = burnish.AutoModelForCausalLM.from_pretrained
    models = {step: load(names[step], dtype="bfloat16") for step in sorted(names)}
    shutil.rmtree(output)
    return models


def log_distributions(model: Any, ids: list[int], prompt: int) -> torch.Tensor:
    """[tokens after the prompt, vocabulary]"""
    logits: torch.Tensor = model(torch.tensor([ids])).logits
    return logits[0, prompt - 1 : -1].log_softmax(-1)


def preference(method: str, args: argparse.Namespace) -> tuple[list[int], list[Score]]:
    tokenizer = burnish.AutoTokenizer.from_pretrained(args.model)
    signs = {"chosen": 1, "rejected": -1} if method == "dpo" else {"completion": 1}

    def encoded(row: Row, key: str) -> tuple[list[int], int]:
        return encode(tokenizer, {"prompt": row["prompt"], "completion": row[key]})

    def conversation(row: Row) -> str:
        return str(row["prompt"][0]["content"])

    rows = read_rows(args.pairs if method == "dpo" else args.votes)
    rows = [row for row in rows if all(len(encoded(row, key)[0]) <= MAX_LENGTH for key in signs)]
    first = rows[: len(rows) * 2 // 3]
    seen = set(map(conversation, first))
    held_out = [row for row in rows[len(first) :] if conversation(row) not in seen]
    options = {"learning_rate": 2e-5, "beta": BETA, "max_steps": -(-len(first) // 8)}
    if method == "kto":
        good = sum(row["label"] for row in first)
        options["undesirable_weight"] = good / (len(first) - good)
    print(f"{method}: {len(first)} rows to train on, {len(held_out)} held out")
    models = train(method, args.model, first, args.output, options)

    def log_ratio(model: Any, row: Row) -> float:
        total = 0.0
        for key, sign in signs.items():
            ids, prompt = encoded(row, key)
            targets = torch.tensor(ids[prompt:])[:, None]
            total += sign * float(log_distributions(model, ids, prompt).gather(1, targets).sum())
        return total

    scores = []
    for row in held_out:
        ratios = [log_ratio(model, row) for model in models.values()]
        rewards = [BETA * (ratio - ratios[0]) for ratio in ratios]
        scores.append(Score(conversation(row), rewards, row.get("label", True)))
    return list(models), scores


def right_sum(completions: list[list[Row]], answer: list[int], **_: Any) -> list[float]:
    """1 where a completion's last number is the answer."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(sum_)]) for found, sum_ in zip(numbers, answer, strict=True)]


def sums(_: str, args: argparse.Namespace) -> tuple[list[int], list[Score]]:
    # Only a <= b is asked, so no held-out sum is met in training the other way round.
    rows: list[Row] = [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}
        for b in range(1, 25)
        for a in range(1, b + 1)
    ]
    random.Random(0).shuffle(rows)
    options = {
        "learning_rate": 2e-5,
        "max_steps": 24,
        "per_device_train_batch_size": 64,
        "max_completion_length": NEW_TOKENS,
    }
    models = train("grpo", args.model, rows[64:], args.output, options, reward_funcs=right_sum)
    tokenizer = burnish.AutoTokenizer.from_pretrained(args.model)
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": 4}
    held_out = rows[:64]
    chats = [row["prompt"] for row in held_out]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    answers = [row["answer"] for row in held_out for _ in range(4)]
    accuracies = []
    for step, model in models.items():
        torch.manual_seed(0)
        ids = model.generate(**prompts, max_new_tokens=NEW_TOKENS, **sampling)
        new = ids[:, prompts["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(new, skip_special_tokens=True)
        print(f"step {step}: {chats[0][0]['content']} {texts[:4]!r}")
        rewards = right_sum([[{"content": text}] for text in texts], answers)
        accuracies.append(torch.tensor(rewards).view(-1, 4).mean(1).tolist())
    by_row = zip(chats, *accuracies, strict=True)
    return list(models), [Score(chat[0]["content"], values) for chat, *values in by_row]


def distillation(_: str, args: argparse.Namespace) -> tuple[list[int], list[Score]]:
    tokenizer = burnish.AutoTokenizer.from_pretrained(args.student)
    rows = [
        {
            "prompt": f"Question: {row['prompt'][0]['content']}\nAnswer:",
            "completion": f" {row['completion'][0]['content']}",
        }
        for row in read_rows(args.data)
    ]
    options = {"learning_rate": 5e-5, "max_steps": 24, "max_new_tokens": 64}
    models = train(
        "gkd", args.student, rows[:192], args.output, options, teacher_model=args.teacher
    )
    teacher = burnish.AutoModelForCausalLM.from_pretrained(args.teacher, dtype="bfloat16")
    scores = []
    for row in rows[-24:]:
        prompt = len(tokenizer.encode(row["prompt"]))
        ids = tokenizer.encode(row["prompt"] + row["completion"])
        theirs = log_distributions(teacher, ids, prompt).exp()
        values = []
        for model in models.values():
            ours = log_distributions(model, ids, prompt).exp()
            entropy = torch.special.entr
            gap = entropy((ours + theirs) / 2) - (entropy(ours) + entropy(theirs)) / 2
            values.append(float(gap.sum(-1).mean()))  # Jensen-Shannon, in nats per token
        scores.append(Score(row["prompt"], values))
    return list(models), scores


def estimate(scores: Sequence[Score], value: Callable[[Score], float]) -> list[float]:
    """The mean over desirable rows less that over any others, and its interval's two ends."""

    def statistic(sample: Sequence[Score]) -> float:
        good, bad = ([value(s) for s in sample if s.desirable == side] for side in (True, False))
        return fmean(good or [0.0]) - fmean(bad or [0.0])

    groups = defaultdict(list)
    for score in scores:
        groups[score.group].append(score)
    rng = random.Random(0)
    resampled = [
        statistic([s for group in rng.choices(list(groups.values()), k=len(groups)) for s in group])
        for _ in range(2000)
    ]
    low, *_, high = quantiles(resampled, n=40)
    return [statistic(scores), low, high]


def summarize(steps: list[int], scores: list[Score]) -> Row:
    def at(point: int) -> list[float]:
        return estimate(scores, lambda score: score.values[point])

    return {
        "steps": steps,
        "curve": [at(point) for point in range(len(steps))],
        "change": estimate(scores, lambda score: score.values[-1] - score.values[0]),
        "rows": [vars(score) for score in scores],
    }


def draw(results: dict[str, Row], path: Path) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise SystemExit(
            "To draw, install matplotlib and run again with an empty --methods."
        ) from None

    figure = Figure(figsize=(8, 5), layout="constrained")
    for axes, (method, title) in zip(figure.subplots(2, 2).flat, TITLES.items(), strict=True):
        axes.set_title(title, fontsize=11)
        if method in results:
            steps = results[method]["steps"]
            middle, low, high = zip(*results[method]["curve"], strict=True)
            axes.fill_between(steps, low, high, alpha=0.2, linewidth=0)
            axes.plot(steps, middle, marker="o")
            axes.set(xticks=steps, xlabel="steps")
            axes.grid(alpha=0.3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "curves"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    runs = {"dpo": preference, "kto": preference, "grpo": sums, "gkd": distillation}
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--pairs", type=Path, help="JSONL of prompt, chosen, rejected, for DPO")
    parser.add_argument("--votes", type=Path, help="JSONL of prompt, completion, label, for KTO")
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--methods", nargs="*", choices=runs, default=list(runs))
    parser.add_argument("--output", type=Path, default=Path("out/learning"))
    args = parser.parse_args()
    for method, option in (("dpo", "pairs"), ("kto", "votes")):
        if method in args.methods and getattr(args, option) is None:
            parser.error(f"{method} needs --{option} FILE. Give it, or leave it out of --methods")
    args.output.mkdir(parents=True, exist_ok=True)
    files = {method: args.output / f"{method}.json" for method in runs}
    for method in args.methods:
        files[method].write_text(json.dumps(summarize(*runs[method](method, args))))
    results = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    for method, result in results.items():
        curve = ", ".join(f"{middle:.4f}" for middle, _, _ in result["curve"])
        change, low, high = result["change"]
        print(f"{TITLES[method]}: {curve}; change {change:+.4f} ({low:+.4f} to {high:+.4f})")
    draw(results, args.output / "curves.svg")


if __name__ == "__main__":
    main()
