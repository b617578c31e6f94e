"""Sets `burnish plan` beside runs on this machine's CPU.

The planner's constants are fitted to the calibration runs, and it is tested on the others. Weights
are random, under the tokenizer of --model, and each plan is made just before its run.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness.common import add_inputs, read_rows, worker_environment

SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)
TIED = {"tie_word_embeddings": True}


def shape(family: str, *sizes: int, **more: Any) -> dict[str, Any]:
    return {"model_type": family, **dict(zip(SIZES, sizes, strict=True)), **more}


MODELS = {
    "llama-a": shape("llama", 640, 1792, 10, 10, 2, **TIED),
    "llama-b": shape("llama", 320, 1280, 16, 4, 4),
    "qwen2_moe": shape("qwen2_moe", 384, 1024, 6, 6, 2, num_experts=12, num_experts_per_tok=3)
    | {"moe_intermediate_size": 320, "shared_expert_intermediate_size": 512},
    "llama-135m": shape("llama", 576, 1536, 30, 9, 3, **TIED),
    "qwen2": shape("qwen2", 896, 4864, 6, 14, 2, **TIED),
    "qwen3": shape("qwen3", 512, 1536, 12, 8, 4, head_dim=128, **TIED),
    "gpt2": {"model_type": "gpt2", "n_embd": 768, "n_layer": 6, "n_head": 12},
    "mistral": shape("mistral", 512, 1792, 8, 8, 2, sliding_window=512),
    "gemma3_text": shape("gemma3_text", 640, 2048, 12, 4, 1, head_dim=256, sliding_window=512),
    "phi3": shape("phi3", 768, 2048, 8, 8, 8, pad_token_id=0),
    "olmo2": shape("olmo2", 512, 2048, 8, 8, 8),
    "mixtral": shape("mixtral", 512, 896, 6, 8, 2, num_local_experts=8, num_experts_per_tok=2),
    "qwen3_moe": shape("qwen3_moe", 512, 1024, 6, 8, 2, num_experts=32, num_experts_per_tok=4)
    | {"moe_intermediate_size": 256},
    "deepseek_v3": shape("deepseek_v3", 512, 1536, 6, 8, 8, first_k_dense_replace=1, n_group=2)
    | {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    | {"topk_group": 2, "q_lora_rank": 256, "kv_lora_rank": 128, "qk_nope_head_dim": 64}
    | {"qk_rope_head_dim": 32, "v_head_dim": 64, "num_nextn_predict_layers": 0},
    "qwen3_5_text": shape("qwen3_5_text", 512, 1536, 8, 4, 2, head_dim=128)
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
}
LORA = "--use_peft --lora_target_modules all-linear"
TWO = "--num_processes 2"
# A run whose rewards never differ fails, and random weights earn no built-in reward.
GRPO = "--reward_funcs harness.method_worker.share_of_vowels --max_completion_length"


def sequences(length: int, batch: int) -> str:
    return f"--max_length {length} --per_device_train_batch_size {batch}"


CALIBRATION = [
    ("sft", "llama-a", ""),
    ("sft", "llama-a", LORA),
    ("sft", "llama-b", "--per_device_train_batch_size 2"),
    ("pretrain", "llama-b", sequences(1536, 1)),
    ("sft", "llama-a", "--memory_mode lean"),
    ("sft", "llama-a", "--use_peft --load_in_8bit"),
    ("sft", "llama-b", f"{LORA} --use_dora"),
    ("sft", "qwen2_moe", ""),
    ("dpo", "llama-b", "--per_device_train_batch_size 4"),
    ("grpo", "llama-a", f"{GRPO} 48"),
    ("sft", "llama-a", f"{TWO} --per_device_train_batch_size 4"),
    ("sft", "llama-b", f"{TWO} --zero_stage 3"),
    ("sft", "llama-a", f"{TWO} --tensor_parallel_size 2"),
    ("sft", "olmo2", f"{TWO} --tensor_parallel_size 2"),
    ("pretrain", "olmo2", f"{TWO} --context_parallel_size 2 {sequences(2048, 1)}"),
    ("sft", "qwen3_moe", f"{TWO} --expert_parallel_size 2 --per_device_train_batch_size 4"),
]
HELD_OUT = [
    ("sft", "llama-135m", "--per_device_train_batch_size 4"),
    ("sft", "llama-135m", f"{LORA} --per_device_train_batch_size 4"),
    ("sft", "qwen2", "--per_device_train_batch_size 4 --bf16 false"),
    ("sft", "qwen2", "--use_peft --load_in_4bit"),
    ("sft", "gpt2", ""),
    ("sft", "qwen3", "--packing --max_length 512 --per_device_train_batch_size 2"),
    ("sft", "phi3", "--gradient_checkpointing --per_device_train_batch_size 6"),
    ("sft", "olmo2", "--optim adamw_8bit --per_device_train_batch_size 1"),
    ("sft", "mixtral", ""),
    ("sft", "deepseek_v3", ""),
    ("sft", "qwen3_5_text", ""),
    ("pretrain", "mistral", sequences(4096, 1)),
    ("pretrain", "gemma3_text", sequences(1024, 1)),
    ("pretrain", "qwen3", f"{sequences(2048, 1)} --memory_mode lean"),
    ("dpo", "qwen3", "--per_device_train_batch_size 4"),
    ("dpo", "gpt2", f"{LORA} --per_device_train_batch_size 4"),
    ("kto", "mistral", "--per_device_train_batch_size 6"),
    ("grpo", "qwen3", f"{GRPO} 64 --beta 0.04"),
    ("gkd", "olmo2", "--teacher_model_name_or_path phi3 --lmbda 1 --max_new_tokens 32"),
    ("sft", "qwen3", f"{TWO} --zero_stage 2 --per_device_train_batch_size 4"),
    ("sft", "phi3", f"{TWO} --zero_stage 3 --per_device_train_batch_size 4"),
    ("sft", "qwen3", f"{TWO} --pipeline_parallel_size 2"),
    ("sft", "mistral", f"{TWO} --tensor_parallel_size 2"),
    ("pretrain", "gpt2", f"{TWO} --context_parallel_size 2 {sequences(1024, 1)}"),
    ("sft", "mixtral", f"{TWO} --expert_parallel_size 2 --per_device_train_batch_size 4"),
]
MAKE = """
import json, sys, burnish
tokenizer = burnish.AutoTokenizer.from_pretrained(sys.argv[1])
ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
for name, config in json.loads(sys.argv[2]).items():
    burnish.AutoModelForCausalLM.from_config(config | ids, dtype="bfloat16").save_pretrained(name)
    tokenizer.save_pretrained(name)
"""


def write_data(rows: list[dict[str, Any]], folder: Path) -> None:
    """A file for each method. The rejected completion of a question is the next question's."""
    pairs = pairwise(rows)
    texts = [row["prompt"][0]["content"] + row["completion"][0]["content"] for row in rows]
    files = {
        "sft": rows,
        "pretrain": [{"text": "\n".join(texts[i : i + 64])} for i in range(0, len(texts), 64)],
        "dpo": [
            {"prompt": a["prompt"], "chosen": a["completion"], "rejected": b["completion"]}
            for a, b in pairs
        ],
        "kto": [row | {"label": i % 2 == 0} for i, row in enumerate(rows)],
        "grpo": [{"prompt": row["prompt"]} for row in rows],
        "gkd": [{"messages": row["prompt"] + row["completion"]} for row in rows],
    }
    for method, own in files.items():
        (folder / f"{method}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


def burnish(words: list[str], folder: Path) -> tuple[Any, int]:
    """Its result, and the peak memory of its largest process."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        command = [sys.executable, "-m", "burnish", *words, "--json"]
        child = subprocess.Popen(
            command, cwd=folder, stdout=out, stderr=err, env=worker_environment()
        )
        _, status, usage = os.wait4(child.pid, 0)
        out.seek(0)
        err.seek(0)
        if status:
            raise SystemExit(f"{shlex.join(words)} failed:\n{err.read()}")
        return json.load(out), usage.ru_maxrss * 1024


def compare(
    method: str, model: str, options: str, steps: int, folder: Path, is_first: bool
) -> dict[str, Any]:
    words = [method, "--model_name_or_path", model, "--dataset_name", f"{method}.jsonl"]
    words += f"--max_steps {steps} --logging_steps 1 --save_strategy no --device cpu".split()
    words += ["--output_dir", "out", "--overwrite_output_dir", *options.split()]
    if method in ("sft", "pretrain") and is_first:
        burnish(["inspect", "--method", *words], folder)  # Both then find the tokens in the cache.
    plan = burnish(["plan", *words], folder)[0]
    peak = burnish(words, folder)[1]
    lines = [json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()]
    times = {k: statistics.fmean(x[k] for x in lines) for k in lines[-1] if k.endswith("_seconds")}
    return {
        "run": f"{method} {model} {options}".strip(),
        "peak_bytes": peak,
        "memory_error": plan["peak_memory_bytes"] / peak - 1,
        "time_error": plan["seconds_per_step"] / times["step_seconds"] - 1,
        **times,
        "plan": {key: plan[key] for key in ("memory_bytes", "seconds", "hardware")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--calibration", action="store_true", help="make those runs instead")
    parser.add_argument("--only", type=int, nargs="+", help="the runs' numbers, from 0")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3, help="rounds, whose medians are shown")
    parser.add_argument("--log", type=Path, help="a JSONL file for each run's parts")
    args = parser.parse_args()
    cases = CALIBRATION if args.calibration else HELD_OUT
    cases = [cases[i] for i in args.only] if args.only else cases
    used = {n: c for n, c in MODELS.items() if any(n in (m, *o.split()) for _, m, o in cases)}
    with tempfile.TemporaryDirectory() as name:
        write_data(read_rows(args.data)[:512], Path(name))
        subprocess.run(
            [sys.executable, "-c", MAKE, args.model, json.dumps(used)], cwd=name, check=True
        )
        found: list[list[dict[str, Any]]] = [[] for _ in cases]
        for _ in range(args.repeats):
            for case, own in zip(cases, found, strict=True):
                own.append(compare(*case, args.steps, Path(name), not own))
                if args.log:
                    with args.log.open("a") as log:
                        log.write(json.dumps(own[-1]) + "\n")
    print("| Run | Peak MB | Plan's error | Step s | Plan's error |\n|---|--:|--:|--:|--:|")
    for own in found:
        keys = ("peak_bytes", "memory_error", "step_seconds", "time_error")
        peak, memory, step, time = (statistics.median(one[key] for one in own) for key in keys)
        cells = f"{peak / 1e6:,.0f} | {memory:+.1%} | {step:.2f} | {time:+.1%}"
        print(f"| `{own[0]['run']}` | {cells} |")


if __name__ == "__main__":
    main()
