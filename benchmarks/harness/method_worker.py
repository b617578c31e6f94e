"""One side of methods.py: a trainer whose every step is a round."""

import time
from importlib import import_module
from pathlib import Path
from typing import Any

from harness.common import BATCH
from harness.rounds import Turns
from harness.sft_worker import TRL_CHANGES as SFT_CHANGES
from harness.sft_worker import Job

# TRL always has its faster weight dtype, no checkpointing and a kept heap. A setting is "base",
# or some of these further changes joined by "+".
TRL_BASE = {"gradient_checkpointing": False, "bf16": False}
TRL_CHANGES: dict[str, dict[str, Any]] = {
    "base": {},
    "autocast": {"bf16": True},
    "eager": {},
    "precompute": {"precompute_ref_log_probs": True},
    "static-cache": {"cache_implementation": "static"},
    **{name: SFT_CHANGES[name] for name in ("4x2", "2x4", "1x8")},
}


def share_of_vowels(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """Differs within every group, so that no completion has an advantage of zero."""
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in texts]


def make_trainer(package: Any, job: Job, rows: Any, options: dict[str, Any], **more: Any) -> Any:
    method = job["method"].upper()
    shared = {
        "output_dir": job["output_dir"],
        "use_cpu": True,
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if method == "GRPO":
        shared["shuffle_dataset"] = False
        more["reward_funcs"] = share_of_vowels
    else:
        shared["train_sampling_strategy"] = "sequential"
    if method == "GKD":
        more["teacher_model"] = job["teacher"]
    args = getattr(package, f"{method}Config")(**shared | job["options"] | options)
    trainer = getattr(package, f"{method}Trainer")
    return trainer(model=job["model"], args=args, train_dataset=rows, **more)


def run_trl(turns: Turns) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback

    job = turns.job
    distilling = job["method"] == "gkd"
    package = import_module("trl.experimental.gkd" if distilling else "trl")
    attention = "eager" if "eager" in job["changes"] else "sdpa"
    loading = {"dtype": job["dtype"], "attn_implementation": attention}
    options = TRL_BASE | {"model_init_kwargs": loading}
    if distilling:
        options["teacher_model_init_kwargs"] = dict(loading)
    for change in job["changes"]:
        options |= TRL_CHANGES[change]
    cache = options.pop("cache_implementation", None) if distilling else None

    precompute_times = {"reference_seconds": 0.0}
    if "precompute" in job["changes"]:
        kind = getattr(package, f"{job['method'].upper()}Trainer")
        precompute = kind._precompute_ref_logps

        def timed(*arguments: Any) -> Any:
            turns.restart()
            rows = precompute(*arguments)
            precompute_times["reference_seconds"] = turns.elapsed()
            return rows

        kind._precompute_ref_logps = timed

    teacher_tokens: list[int] = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                tokens = sum(teacher_tokens) if distilling else logs["num_tokens"]
                turns.end(
                    tokens=tokens,
                    loss=logs["loss"],
                    grad_norm=logs["grad_norm"],
                    **precompute_times,
                )

    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    rows = Dataset.from_list(job["rows"])
    trainer = make_trainer(
        package, job, rows, options, processing_class=tokenizer, callbacks=[Clock()]
    )
    if distilling:  # TRL's GKD has no option for the cache, and counts no tokens.
        trainer.generation_config.cache_implementation = cache
        trainer.teacher_model.register_forward_pre_hook(
            lambda _, __, given: teacher_tokens.append(int(given["attention_mask"].sum())),
            with_kwargs=True,
        )
    turns.restart()
    trainer.train()


def run_burnish(turns: Turns) -> None:
    import burnish

    precompute_times = {"reference_seconds": 0.0}

    class TimedHistory(list[dict[str, float]]):
        def append(self, line: dict[str, float]) -> None:
            if "loss" not in line:
                return
            if turns.job["method"] in ("dpo", "kto"):
                # train() begins with the reference model's log-probs, which go to this file.
                cache = Path(turns.job["output_dir"], "reference.cache")
                precompute_times["reference_seconds"] = cache.stat().st_mtime - started
            metrics = {name: line[name] for name in ("loss", "grad_norm")}
            turns.end(tokens=line["num_tokens"], **metrics, **precompute_times)

    trainer = make_trainer(burnish, turns.job, turns.job["rows"], {})
    trainer.state.log_history = TimedHistory()
    turns.restart()
    started = time.time()
    trainer.train()


if __name__ == "__main__":
    clock = Turns()
    {"trl": run_trl, "burnish": run_burnish}[clock.job["tool"]](clock)
