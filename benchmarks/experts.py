"""Times full fine-tuning of models with 64 experts, top 8, and about 400M parameters, beside TRL.

Weights are random. The runs are those of sft.py, and TRL has its best dense settings with each
weight dtype and each `experts_implementation`. Its batched_mm copies an expert's
weights for every token, which would take over 10 GB a layer here.
"""

import argparse
import statistics
import tempfile
from typing import Any

from harness.common import add_inputs, read_rows
from harness.sft_worker import EXPERTS
from sft import KNOWN_BEST, Workload, choose_rows, run_once

WEIGHTS = ("bf16-weights", "fp32")
SIZES = {
    "hidden_size": 768,
    "num_hidden_layers": 8,
    "intermediate_size": 2048,
    "moe_intermediate_size": 288,
    "num_experts_per_tok": 8,
    "num_attention_heads": 12,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_experts": 64, "num_key_value_heads": 4, "norm_topk_prob": True},
    "deepseek_v3": {
        "n_routed_experts": 64,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 320,
        "num_key_value_heads": 12,
        "q_lora_rank": 384,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": 64,
    },
    "deepseek_v4": {
        "n_routed_experts": 64,
        "intermediate_size": 288,
        "num_attention_heads": 16,
        "head_dim": 128,
        "q_lora_rank": 192,
        "o_groups": 4,
        "o_lora_rank": 192,
        "index_n_heads": 16,
        "index_head_dim": 32,
        "index_topk": 32,
        "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128],
    },
    "qwen3_next": {
        "num_experts": 64,
        "shared_expert_intermediate_size": 288,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 12,
    },
}


def write_model(shape: str, tokenizer_name: str, folder: str) -> None:
    from transformers import AutoTokenizer

    from burnish import AutoModelForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    config = SIZES | SHAPES[shape] | {"model_type": shape, "vocab_size": len(tokenizer)}
    config |= {
        f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos")
    }
    model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"{shape}: {model.num_parameters() / 1e6:.0f}M parameters")


def compare(work: Workload, weights: list[str], implementations: list[str], repeats: int) -> None:
    dense = KNOWN_BEST["full"].replace("bf16-weights+", "")
    settings = [f"{dense}+{dtype}+{name}" for dtype in weights for name in implementations]
    first = {setting: run_once(work, "trl", setting) for setting in settings}
    best = max(first, key=lambda setting: first[setting]["tokens_per_second"])
    theirs, ours = [first[best]], [run_once(work, "burnish")]
    for _ in range(repeats - 1):
        theirs.append(run_once(work, "trl", best))
        ours.append(run_once(work, "burnish"))
    medians = []
    for name, runs in (("Burnish", ours), (f"TRL, {best.removeprefix(f'{dense}+')}", theirs)):
        speeds = [run["tokens_per_second"] for run in runs]
        medians.append(statistics.median(speeds))
        memory = statistics.median(run["peak_memory_bytes"] for run in runs) / 1e6
        print(f"{name}: {medians[-1]:.0f} ({min(speeds):.0f}-{max(speeds):.0f}), {memory:.0f} MB")
    print(f"ratio: {medians[0] / medians[1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument("--implementations", nargs="+", choices=EXPERTS, default=list(EXPERTS))
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    rows, lengths = choose_rows(args.model, read_rows(args.data), args.rows)
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            write_model(shape, args.model, folder)
            compare(
                Workload(folder, None, rows, lengths),
                args.weights,
                args.implementations,
                args.repeats,
            )


if __name__ == "__main__":
    main()
