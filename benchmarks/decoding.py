"""Times batched `generate` on the CPU, in bf16, beside transformers' at its best.

Both sides sample the same number of tokens for the same prompts, which are of like length so that
transformers pads little. A round is one whole call, including prefill.
"""

import argparse
import sys
from importlib import import_module
from typing import Any

from harness.common import add_inputs, peer_dtype, read_rows
from harness.rounds import Turns, describe_machine, show, take_turns
from methods import choose_rows

SETTINGS: dict[str, dict[str, Any]] = {
    "base": {},
    "eager": {"loading": {"attn_implementation": "eager"}},
    "static-cache": {"calling": {"cache_implementation": "static"}},
}


def contend(turns: Turns) -> None:
    job = turns.job
    package = import_module(job["tool"])
    model = package.AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=job["dtype"], **job.get("loading", {})
    )
    model.generation_config.eos_token_id = None
    tokenizer = package.AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    prompts = tokenizer.apply_chat_template(
        job["prompts"], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    import torch

    options = {"do_sample": True, "top_k": 0, **job.get("calling", {})}
    count = min(job["new_tokens"], 8)  # for the warm-up
    with torch.inference_mode():
        while True:
            ids = model.generate(**prompts, max_new_tokens=count, **options)
            turns.end(tokens=ids.numel() - prompts["input_ids"].numel())
            count = job["new_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--rows", type=int, nargs="+", default=[8, 32], help="batch sizes")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=["static-cache"])
    args = parser.parse_args()
    if min(*args.rows, args.new_tokens, args.repeats) < 1:
        parser.error("--rows, --new-tokens and --repeats must be positive")
    print(describe_machine(), flush=True)
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = [{"prompt": row["prompt"]} for row in read_rows(args.data)]
    for count in args.rows:
        prompts = [row["prompt"] for row in choose_rows(tokenizer, rows, count, None)]
        work = {"model": args.model, "prompts": prompts, "new_tokens": args.new_tokens}
        jobs = {"Burnish": work | {"tool": "burnish", "dtype": "bfloat16"}}
        for name in args.settings:
            peer = {"tool": "transformers", "dtype": peer_dtype()}
            jobs[f"transformers, {name}"] = work | SETTINGS[name] | peer
        rounds = take_turns([__file__, "--contend"], jobs, args.repeats)
        wanted = count * args.new_tokens
        if any(turn["tokens"] != wanted for each in rounds.values() for turn in each[1:]):
            raise SystemExit(f"A call did not give {wanted} tokens.")
        show(f"{count} prompts, {args.new_tokens} new tokens each", rounds)


if __name__ == "__main__":
    if sys.argv[1:] == ["--contend"]:
        contend(Turns())
    else:
        main()
