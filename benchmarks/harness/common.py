"""What the benchmarks share: the model, the data and their options."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

Row = dict[str, Any]

BATCH = 8


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument(
        "--data",
        type=Path,
        help="JSONL whose `prompt` and `completion` are messages (default: the hub's openai/gsm8k)",
    )


def worker_environment() -> dict[str, str]:
    """This process's environment, in which `python -m harness.NAME` runs from any folder."""
    paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def read_rows(path: Path | None) -> list[Row]:
    if path is not None:
        try:
            with path.open(encoding="utf-8") as lines:
                return [json.loads(line) for line in lines if line.strip()]
        except (OSError, ValueError) as error:
            raise SystemExit(f"Cannot read {path} as JSONL: {error}") from None

    from datasets import load_dataset

    try:
        problems = load_dataset("openai/gsm8k", "main", split="train")
    except OSError as error:
        raise SystemExit(f"Cannot fetch openai/gsm8k ({error}). Pass --data FILE.") from None
    return [
        {
            "prompt": [{"role": "user", "content": problem["question"]}],
            "completion": [{"role": "assistant", "content": problem["answer"]}],
        }
        for problem in problems
    ]


def peer_dtype() -> str:
    """Without bf16 instructions, ATen's bf16 GEMMs are over ten times slower than its fp32."""
    from burnish._native import engine

    return "bfloat16" if engine.machine()["native_bf16"] else "float32"


def linear_layers(model: Any) -> list[Any]:
    """Each weight matrix's module once. PEFT's wrapper around one is also called Linear."""
    leaves = (module for module in model.modules() if not list(module.children()))
    return [leaf for leaf in leaves if type(leaf).__name__ in ("Linear", "Conv1D")]


def encode(tokenizer: Any, row: Row) -> tuple[list[int], int]:
    """The row's token ids, and how many of them are its prompt."""
    whole = tokenizer.apply_chat_template(row["prompt"] + row["completion"])
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)
    return whole["input_ids"], len(prompt["input_ids"])


def labelled(ids: list[int], prompt: int) -> Row:
    """An example whose first `prompt` tokens are not trained."""
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def own_megabytes(pid: int) -> float:
    """Mapped files are left out, as the system takes their pages back when it needs them."""
    status = Path(f"/proc/{pid}/status").read_text(encoding="utf-8")
    return int(status.partition("RssAnon:")[2].partition("kB")[0] or 0) * 1024 / 1e6
