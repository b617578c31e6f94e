"""Twenty steps by transformers' Trainer or TRL's SFTTrainer, with or without the patch.

As a script this is one of two ranks, which takes a folder and runs every case in `SHARDED`.
"""

import json
import os
import sys
from pathlib import Path

import accelerate
import datasets
import peft
import tiny
import torch
import transformers
import trl
from kernel_models import OpsRun, batch, distance, step
from torch.distributed.tensor import DTensor

import burnish

STEPS = 20
TOOLS = ["transformers", "trl"]


def zero(stage):
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 10**5)
    sharding = {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets}
    automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    config = dict.fromkeys([*automatic, "gradient_clipping"], "auto")
    # With use_cpu, accelerate would run plain DDP.
    return {"deepspeed": config | {"zero_optimization": sharding}, "use_cpu": False}


# accelerate runs no FSDP on a CPU, so these models are sharded by transformers as they load.
# DeepSpeed comes last, since it leaves its settings in the process.
SHARDED = {
    "fsdp, tied": (TOOLS, "qwen3", {"shard": {"fsdp_size": 2}, "gradient_checkpointing": True}),
    "fsdp": (TOOLS[:1], "llama", {"shard": {"fsdp_size": 2}}),
    "zero 1": (TOOLS, "qwen3", zero(1)),
    "zero 2": (TOOLS, "llama", zero(2)),
    "zero 3, tied": (TOOLS, "qwen3", zero(3) | {"gradient_checkpointing": True}),
    "zero 3": (TOOLS[:1], "llama", zero(3)),
}


def rows():
    """Runs of counting, of many lengths, which a model learns quickly."""
    starts = torch.randint(40, (48,), generator=torch.Generator().manual_seed(0)).tolist()
    ids = [list(range(start, start + 17 + i % 13)) for i, start in enumerate(starts)]
    return datasets.Dataset.from_dict({"input_ids": ids})


def trainer_for(tool, source, folder, patch, lora=False, shard=None, extras=None, **options):
    """`patch` is None, or "before" or "after" the trainer is made."""
    options = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": 3,
        "max_steps": STEPS,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        **options,
    }
    if "deepspeed" in options:
        # Left to choose its backend on a CPU, accelerate takes each rank for the only one.
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.PartialState(backend="gloo")
        options["accelerator_config"] = {"use_configured_state": True}
    # Made first, so that ZeRO-3 partitions the model as it loads.
    args = (trl.SFTConfig if tool == "trl" else transformers.TrainingArguments)(**options)
    loading = {"distributed_config": transformers.DistributedConfig(**shard)} if shard else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(source, **loading)
    if patch == "before":
        burnish.apply_kernels(model)
    if lora:
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    shared = {"train_dataset": rows(), "processing_class": tiny.tokenizer(), **(extras or {})}
    if tool == "trl":
        trainer = trl.SFTTrainer(model, args=args, **shared)
    else:
        collator = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
        trainer = transformers.Trainer(model, args=args, data_collator=collator, **shared)
    if patch == "after":
        burnish.apply_kernels(trainer.model)
    return trainer


def history(trainer):
    """Each step's loss and gradient norm, and the ops that the first step ran."""
    run = OpsRun()

    class FirstStep(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 0:
                run.__enter__()

        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                run.__exit__(None, None, None)

    trainer.add_callback(FirstStep())
    trainer.train()
    steps = [line for line in trainer.state.log_history if "loss" in line]
    curves = {key: [float(line[key]) for line in steps] for key in ("loss", "grad_norm")}
    return curves | {"ops": sorted(run.counts)}


def sharding_of(trainer):
    """What really ran, since accelerate falls back to DDP without a word."""
    assert trainer.accelerator.num_processes == 2
    if stage := getattr(trainer.model_wrapped, "zero_optimization_stage", None):
        return f"zero {int(stage())} on {trainer.model_wrapped.dp_world_size}"
    return f"fsdp on {trainer.model.model.layers[0].mlp.up_proj.weight.device_mesh.size()}"


def tensor_parallel_step(source):
    """Outside a trainer, which rejects this on a CPU. Gives the ops run and the worst error."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(source, distributed_config=transformers.DistributedConfig(tp_size=2)).train()
    _, theirs, _ = step(model, batch("right"))
    burnish.apply_kernels(model)
    _, ours, ops = step(model, batch("right"))
    assert any(isinstance(gradient, DTensor) for gradient in ours.values())

    def local(tensor):
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    return sorted(ops), max(distance(local(ours[key]), local(theirs[key])) for key in theirs)


def main(folder):
    import deepspeed

    # Gloo does the same work as this op, which DeepSpeed would compile first.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    rank = int(os.environ["RANK"])
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    results = {"tensor parallel": tensor_parallel_step(folder / "qwen3")}
    for case, (tools, name, options) in SHARDED.items():
        for tool in tools:
            for patch in (None, "before"):
                trainer = trainer_for(tool, folder / name, folder / "out", patch, **options)
                run = history(trainer) | {"sharding": sharding_of(trainer)}
                results.setdefault(f"{tool}, {case}", []).append(run)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
