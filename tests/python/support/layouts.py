"""Parallel layouts, and runs that must give the same result under each as in one process."""

import json
import math
import os
import random

import numpy as np
import pytest

import burnish
from burnish._native import engine
from burnish.config.sft import SFTConfig
from burnish.distributed.process_group import job

GLOBAL_BATCH_SIZE = 12
AXES = {
    "t": "tensor_parallel_size",
    "p": "pipeline_parallel_size",
    "v": "virtual_pipeline_size",
    "c": "context_parallel_size",
    "e": "expert_parallel_size",
    "z": "zero_stage",
    "s": "zero_shard_size",
}
DROPOUT = {"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1}
MODELS = {
    # Tied, with norms on the heads. Its vocabulary and MLP do not divide evenly.
    "qwen3": ("qwen3", {"num_hidden_layers": 4, "attention_dropout": 0.1}),
    "gpt2": ("gpt2", {"n_layer": 4, "n_head": 4, "n_embd": 44, **DROPOUT}),
    "window": ("qwen2-window", {"num_hidden_layers": 5}),
    "biases": ("llama-biases", {"num_hidden_layers": 4}),
    "experts": ("qwen2_moe", {"num_hidden_layers": 4, "router_aux_loss_coef": 0.5}),
    "latent": ("deepseek_v3", {"attention_dropout": 0.1}),
    **{name: (name, {}) for name in ("cohere", "gemma2", "gpt_oss", "llama4_text", "minimax")},
    **{name: (name, {}) for name in ("olmo2", "qwen3_5_text", "qwen3_next")},
    "picked": ("deepseek_v32", {}),
    "compressed": ("deepseek_v4", {}),
}
# Some blocks have gradients that are zero but for rounding, and Adam must not make steps of those.
STABLE_ADAM = {"adam_epsilon": 1e-5}
NONDETERMINISTIC_METRICS = ("second", "memory", "runtime", "idle", "sampling/")


def slow(*cases):
    skip = not os.environ.get("BURNISH_ALL_LAYOUTS")
    mark = pytest.mark.skipif(skip, reason="`make test-layouts` runs these")
    return [pytest.param(*case, marks=mark) for case in cases]


def layout(words):
    """The ranks and options of a layout such as "d2 t2 z3"."""
    sizes = {word[0]: int(word[1:]) for word in words.split()}
    options = {AXES[axis]: size for axis, size in ({"z": 0} | sizes).items() if axis != "d"}
    # Buckets that end in the middle of rows, and several to a layer.
    options |= {"ddp_bucket_cap_mb": 0.02}
    options["per_device_train_batch_size"] = GLOBAL_BATCH_SIZE // sizes.get("d", 1)
    return math.prod(sizes.get(axis, 1) for axis in "dtpc"), options


def _words(rng, most):
    return " ".join(rng.choices(["red", "sky", "at", "night", "sailor"], k=rng.randint(1, most)))


def rows_for(method, count=30):
    rng, rows = random.Random(0), []
    for n in range(count):
        prompt, good, bad = f"{n} {_words(rng, 12)}:", _words(rng, 14), _words(rng, 5)
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": good}]
        rows.append(
            {
                "SFT": {"prompt": prompt, "completion": good},
                "Pretrain": {"text": prompt + good},
                "DPO": {"prompt": prompt, "chosen": good, "rejected": bad},
                "KTO": {"prompt": prompt, "completion": good, "label": n % 3 > 0},
                "GRPO": {"prompt": prompt},
                "GKD": {"messages": messages},
            }[method]
        )
    return rows


def even_ids(completion_ids, log_metric, **_):
    log_metric("calls", 1)
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def make(method, model, out, lora=None, rows=None, trainer=None, **options):
    own = {
        # With few likely tokens, rounding seldom changes which one is sampled.
        "GRPO": {"num_generations": 3, "max_completion_length": 9, "beta": 0.1, "top_k": 4},
        "GKD": {"max_new_tokens": 7, "temperature": 0.2},
        "Pretrain": {"max_length": 48},
    }.get(method, {})
    usual = {"bf16": False, "learning_rate": 1e-3, "logging_steps": 1, "max_steps": 3}
    usual |= {"per_device_train_batch_size": GLOBAL_BATCH_SIZE, "micro_batch_tokens": 150}
    args = getattr(burnish, f"{method}Config")(out, **usual | own | options)
    given = {"train_dataset": rows or rows_for(method), "args": args, **(trainer or {})}
    if args.eval_strategy != "no":
        given["eval_dataset"] = rows_for(method, 37)[30:]
    if lora is not None:
        settings = {"r": 3, "target_modules": "all-linear", "lora_dropout": 0.1} | lora
        given["peft_config"] = burnish.LoraConfig(**settings)
    if method == "GRPO":
        given.setdefault("reward_funcs", even_ids)
    return getattr(burnish, f"{method}Trainer")(model, **given)


def arrays(tensors):
    return {name: tensor.float().cpu().numpy() for name, tensor in tensors.items()}


def train(method, model, out, **options):
    """The log, the gradient of all rows at the end, and the weights."""
    trainer = make(method, model, out, **options)
    trainer.train()
    log = [line for line in trainer.state.log_history if "train_loss" not in line]
    settings = json.dumps({"micro_batch_tokens": 150})
    if method in ("SFT", "Pretrain"):
        grads = engine.gradients(trainer.model.native, trainer._train_data, settings)[1]
    else:
        grads = {} if method == "GRPO" else trainer._method.gradients(settings)[1]
    return {"log": log, "grads": arrays(grads), "weights": arrays(trainer.model.state_dict())}


def mesh_for(options):
    args = SFTConfig(**options)
    return job.mesh(args, job.join(args, "cpu", True, None))


def assert_same(ours, wanted, tolerance=2e-4):
    for line, other in zip(ours["log"], wanted["log"], strict=True):
        steady = {
            k: v
            for k, v in other.items()
            if not any(word in k for word in NONDETERMINISTIC_METRICS)
        }
        if abs(other.get("rewards/margins", 1)) < 2e-5:  # Rounding alone decides which side wins.
            steady.pop("rewards/accuracies", None)
        for key, value in steady.items():
            assert line[key] == pytest.approx(value, rel=tolerance, abs=2e-5), (
                key,
                line[key],
                value,
            )
    assert ours["grads"].keys() == wanted["grads"].keys()
    largest = max(map(np.linalg.norm, wanted["grads"].values()), default=0)
    for name, grad in wanted["grads"].items():
        error = np.linalg.norm(ours["grads"][name] - grad)
        assert error <= tolerance * (np.linalg.norm(grad) + 1e-3 * largest), name
    # A key's bias has no gradient but for rounding, which Adam turns into whole steps.
    for name, weight in wanted["weights"].items():
        if weight.ndim == 2:
            assert np.abs(ours["weights"][name] - weight).mean() < tolerance / 100, name
