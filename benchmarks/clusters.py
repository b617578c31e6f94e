"""Sets the estimates of `burnish plan` beside metrics that other trainers have published."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness.model_shapes import SHAPES

LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8}
CONFIGS = {
    "llama3.1-8b": SHAPES["llama2-7b"] | LLAMA | {"intermediate_size": 14_336},
    "llama3.1-70b": LLAMA
    | {"hidden_size": 8192, "intermediate_size": 28_672}
    | {"num_hidden_layers": 80, "num_attention_heads": 64},
    "qwen2.5-0.5b": SHAPES["qwen2.5-0.5b"],
    "qwen2.5-7b": SHAPES["qwen2.5-7b"],
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 50_257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
    },
    "deepseek-v3": {"model_type": "deepseek_v3", "vocab_size": 129_280, "hidden_size": 7168}
    | {"intermediate_size": 18_432, "num_hidden_layers": 61, "num_attention_heads": 128},
}
# torchtitan's H100s have HBM2e and a limit of 500 W, which the planner knows nothing of.
TITAN = '--gpu {"like":"h100","memory_gib":93,"memory_gbs":2400} --max_length 8192 --zero_stage 3'
LLMQ = "--max_length 1024 --optim adamw_8bit --grad_accum_dtype bf16"
GPT2 = "--gpu titan-rtx --num_gpus 2 --bf16 false --zero_stage 0 --max_length 1024"
DEEPSEEK = (
    "--gpu h800 --num_gpus 2048 --max_length 4096 --fp8 e4m3 --pipeline_parallel_size 16 "
    "--expert_parallel_size 64 --mtp_loss_scaling_factor 0.1"
)
# The source, the model, the options, the batch size per rank, and tokens per second per GPU.
PUBLISHED = [
    ("torchtitan, eager", "llama3.1-8b", f"{TITAN} --num_gpus 8", 2, 5762),
    ("torchtitan, compiled", "llama3.1-8b", f"{TITAN} --num_gpus 8", 2, 6667),
    ("torchtitan, compiled", "llama3.1-8b", f"{TITAN} --num_gpus 128", 2, 6514),
    ("torchtitan, compiled, FP8", "llama3.1-8b", f"{TITAN} --num_gpus 8 --fp8 e4m3", 2, 8532),
    (
        "torchtitan, compiled, FP8",
        "llama3.1-70b",
        f"{TITAN} --num_gpus 256 --fp8 e4m3 --tensor_parallel_size 8 --gradient_checkpointing",
        16,
        829,
    ),
    ("llmq", "qwen2.5-7b", f"--gpu h100 {LLMQ}", 256, 14_000),
    ("llmq", "qwen2.5-0.5b", "--gpu h100 --max_length 1024", 512, 144_000),
    ("llmq", "qwen2.5-0.5b", "--gpu rtx4090 --max_length 1024", 512, 40_000),
    ("Hugging Face, NVLink", "gpt2", GPT2, 4, 200 * 4096 / 101.9),
    ("Hugging Face, PCIe", "gpt2", f"{GPT2} --gpu_link pcie", 4, 200 * 4096 / 131.4),
    ("DeepSeek", "deepseek-v3", DEEPSEEK, 120, 1e12 / 180e3 / 3600),
]


def plan(config: Path, options: str) -> tuple[dict[str, Any], float]:
    """The estimate, and the seconds that the whole command took."""
    words = ["plan", "pretrain", "--model_name_or_path", str(config), *options.split(), "--json"]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "burnish", *words], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout), time.perf_counter() - start


def main() -> None:
    print("| Source | Model | GPUs | Published | Estimate | Error | Best layout | Seconds |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for source, model, options, batch, published in PUBLISHED:
            (config := Path(folder, f"{model}.json")).write_text(json.dumps(CONFIGS[model]))
            found, seconds = plan(config, f"{options} --per_device_train_batch_size {batch}")
            speed = found["tokens_per_second_per_rank"]
            print(
                f"| {source} | {model} | {found['ranks']:,} {found['hardware']['name']} | "
                f"{published:,.0f} | {speed:,.0f} | {speed / published - 1:+.0%} | "
                f"{found['best']['tokens_per_second_per_rank']:,.0f} | {seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
