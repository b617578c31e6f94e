"""Times DPO, KTO, GRPO and GKD on the CPU, in full training, beside TRL at its best.

The models have random weights, so they almost never sample a stop token: both sides generate the
same number of tokens, and TRL has no finished sequences to pad. The sides alternate, one step each.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from harness.common import BATCH, Row, add_inputs, peer_dtype, read_rows
from harness.method_worker import TRL_CHANGES
from harness.rounds import Round, describe_machine, show, take_turns

# GKD's default tosses a coin for each step, so its two kinds of step are timed apart.
WORKLOADS = ("dpo", "kto", "grpo", "gkd-on-policy", "gkd-off-policy")
GENERATING = ("grpo", "gkd-on-policy")
# The fastest settings measured on a CPU with bf16 instructions. --trl tries others.
KNOWN_BEST = dict.fromkeys(WORKLOADS, "base") | dict.fromkeys(GENERATING, "static-cache")
# Turns SmolLM2-135M's shape into SmolLM2-360M's.
TEACHER = {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
}


def save_random(name: str, folder: Path, seed: int, **changes: int) -> str:
    from transformers import AutoConfig, AutoTokenizer

    from burnish._native import engine

    config = json.loads(AutoConfig.from_pretrained(name).to_json_string()) | changes
    engine.Model.random(json.dumps(config), seed, "bfloat16").save(str(folder), "bfloat16")
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def choose_rows(tokenizer: Any, rows: list[Row], count: int, length: int | None) -> list[Row]:
    """The rows nearest `length` tokens (by default their median), longest first.

    TRL then pads as little as on a whole dataset that is grouped by length, and its heap grows
    to its full size in the warm-up.
    """
    if len(rows) < count:
        raise SystemExit(f"The data has {len(rows)} rows, and {count} are needed. Lower --repeats.")

    def longest(row: Row) -> int:
        completions = [row[key] for key in ("chosen", "rejected", "completion") if key in row] or [
            []
        ]
        chats = [row["prompt"] + completion for completion in completions]
        return max(map(len, tokenizer.apply_chat_template(chats)["input_ids"]))

    pool = [(longest(row), row) for row in rows[: max(count, 500)]]
    aim = length or sorted(size for size, _ in pool)[len(pool) // 2]
    chosen = sorted(pool, key=lambda entry: abs(entry[0] - aim))[:count]
    return [row for _, row in sorted(chosen, key=lambda entry: -entry[0])]


def describe_work(workload: str, tokenizer: Any, args: argparse.Namespace) -> dict[str, Any]:
    method, num_steps = workload.partition("-")[0], 1 + args.repeats
    if method in ("dpo", "kto"):
        rows = read_rows(args.pairs if method == "dpo" else args.votes)
        rows = choose_rows(tokenizer, rows, num_steps * BATCH, args.length)
        options: dict[str, Any] = {"max_length": 1024}  # TRL's default
    elif workload == "gkd-off-policy":
        rows = choose_rows(tokenizer, read_rows(args.data), num_steps * BATCH, None)
        rows = [{"messages": row["prompt"] + row["completion"]} for row in rows]
        options = {"lmbda": 0.0, "max_length": 1024}
    else:
        rows = [{"prompt": row["prompt"]} for row in read_rows(args.data)]
        rows = choose_rows(tokenizer, rows, num_steps * (1 if method == "grpo" else BATCH), None)
        options = {"num_generations": BATCH, "max_completion_length": args.new_tokens}
        if method == "gkd":
            unused = {"role": "assistant", "content": "The student's own completion replaces this."}
            rows = [{"messages": [*row["prompt"], unused]} for row in rows]
            options = {"lmbda": 1.0, "max_new_tokens": args.new_tokens}
    return {"method": method, "rows": rows, "options": options}


def whole_steps(rounds: list[Round]) -> list[Round]:
    """Gives each step its own tokens, and its share of precomputing the reference log-probs."""
    totals = [0.0, *(turn["tokens"] for turn in rounds)]
    steps = []
    for turn, before in zip(rounds, totals, strict=False):
        tokens = turn["tokens"] - before
        reference = turn["reference_seconds"] * tokens / totals[-1]
        steps.append(turn | {"tokens": tokens, "seconds": turn["seconds"] + reference})
    return steps


def compare(workload: str, work: dict[str, Any], folder: Path, args: argparse.Namespace) -> None:
    jobs = {} if args.only == "trl" else {"Burnish": {"tool": "burnish"}}
    for setting in [] if args.only == "burnish" else args.trl or [KNOWN_BEST[workload]]:
        jobs[f"TRL, {setting}"] = {
            "tool": "trl",
            "changes": setting.split("+"),
            "dtype": peer_dtype(),
        }
    for number, job in enumerate(jobs.values()):
        job |= work | {"output_dir": str(folder / f"{workload}-{number}")}
    rounds = take_turns(["-m", "harness.method_worker"], jobs, args.repeats)
    steps = {name: whole_steps(each) for name, each in rounds.items()}
    tokens = [sum(turn["tokens"] for turn in each[1:]) for each in steps.values()]
    counts = " and ".join(f"{count / args.repeats:.0f}" for count in tokens)
    show(f"{workload}: {counts} tokens per step", steps)
    if max(tokens) > 1.02 * min(tokens):
        raise SystemExit("The sides took different numbers of tokens, so the ratio is not sound.")
    if not all(turn["grad_norm"] > 0 for each in rounds.values() for turn in each):
        raise SystemExit("A step had no gradient, so it may have skipped work.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--pairs", type=Path, help="JSONL of prompt, chosen, rejected, for DPO")
    parser.add_argument("--votes", type=Path, help="JSONL of prompt, completion, label, for KTO")
    parser.add_argument("--teacher", help="for GKD (default: random, of SmolLM2-360M's shape)")
    parser.add_argument("--methods", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--length", type=int, default=256, help="tokens of DPO's and KTO's rows")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trl", nargs="+", help=f"settings: {', '.join(TRL_CHANGES)}, joined by +")
    parser.add_argument("--only", choices=["burnish", "trl"], help="run one side alone")
    args = parser.parse_args()
    if min(args.length, args.new_tokens, args.repeats) < 1:
        parser.error("--length, --new-tokens and --repeats must be positive")
    if any(not set(setting.split("+")) <= TRL_CHANGES.keys() for setting in args.trl or []):
        parser.error(f"--trl takes {', '.join(TRL_CHANGES)}, joined by +")
    for method, option in (("dpo", "pairs"), ("kto", "votes")):
        if method in args.methods and getattr(args, option) is None:
            parser.error(f"{method} needs --{option} FILE. Give it, or leave it out of --methods")
    return args


def main() -> None:
    args = parse_options()
    print(describe_machine(), flush=True)
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    works = {workload: describe_work(workload, tokenizer, args) for workload in args.methods}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = {"model": save_random(args.model, folder / "model", 0)}
        if any(work["method"] == "gkd" for work in works.values()):
            teacher = args.teacher or save_random(args.model, folder / "teacher", 1, **TEACHER)
            models["teacher"] = teacher
        for workload, work in works.items():
            compare(workload, work | models, folder, args)


if __name__ == "__main__":
    main()
