"""Runs a workload of gpu_steps.py on Burnish's engine, which needs no tokenizer or model folder."""

import json
import re
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch

from burnish._native import engine
from burnish.devices import pick_device
from gpu.common import Record, data_sheet, error_text, release_memory
from gpu.meter import Meter
from gpu.workloads import GROUP, LEARNING_RATE, LORA, Workload, rewards_of

NF4 = json.dumps({"code": "nf4", "block": 64, "double_quant": True})
ADAPTER = json.dumps(LORA | {"peft_type": "LORA", "task_type": "CAUSAL_LM"})
# The vectors that start at one, in the families whose weights are drawn on the device.
ONES = {
    "qwen2": r"norm\.weight",
    "qwen3_moe": r"norm\.weight",
    "qwen3_5_text": r"linear_attn\.norm\.weight|dt_bias",
}


def randomize(model: engine.Model, ones: str) -> None:
    """On the device. Model.random draws on the host, which is slow for billions of weights."""
    torch.manual_seed(0)
    for name, weight in model.weights().items():
        if len(weight.shape) > 1:
            weight.write(torch.empty(weight.shape, device=model.device).normal_(0, 0.02))
        elif re.search(ones, name):
            weight.write(torch.ones(weight.shape, device=model.device))
    model.finish_filling()


def make_model(work: Workload, device: str) -> engine.Model:
    config, exact = json.dumps(work.config), not work.lora and work.kind != "decode"
    offload, ones = work.options.get("offload_param") == "cpu", ONES.get(work.config["model_type"])
    if ones and not (work.nf4 or offload):  # Model.zeros has no double quantization or offloading.
        model = engine.Model.zeros(config, "bfloat16", device, exact, None)
        randomize(model, ones)
    else:
        nf4 = NF4 if work.nf4 else None
        model = engine.Model.random(
            config, 0, "bfloat16", device, exact, quantization=nf4, offload=offload
        )
    if work.lora:
        model.add_adapter(ADAPTER, 0)
    return model


def decode(model: engine.Model, work: Workload, meter: Meter, options: dict[str, Any]) -> None:
    prompts = work.ids().tolist()
    options = {"max_new_tokens": work.completion, "temperature": 1, "stop_token_ids": []} | options
    while True:
        completions = model.generate(prompts, json.dumps({"max_rows": work.examples} | options))
        assert sum(map(len, completions)) == work.tokens()
        meter.end_step()


def offsets_of(lengths: list[int]) -> torch.Tensor:
    return torch.tensor([0, *lengths]).cumsum(0)


def sft_data(work: Workload) -> engine.Dataset:
    # With no rows, each step has the same sequences, so that the loss falls.
    rows = work.rows or [{"input_ids": ids, "labels": ids} for ids in work.ids().tolist()]
    ids, labels = (
        torch.tensor([token for row in rows for token in row[key]], dtype=torch.int32)
        for key in ("input_ids", "labels")
    )
    offsets, places = offsets_of([len(row["labels"]) for row in rows]), torch.arange(len(rows))
    return engine.Dataset(ids, labels, offsets, places, "row ", '{"max_length": 0}')


def prompt_data(work: Workload) -> engine.PromptDataset:
    ids, completions = work.ids(work.most_steps), 2 * (work.kind == "dpo")
    offsets = offsets_of([work.length, *[work.completion] * completions] * len(ids))
    places = torch.arange(len(ids))
    return engine.PromptDataset(ids.flatten().int(), offsets, completions, [], places, "row ")


def method_options(work: Workload) -> str:
    options = {
        "num_generations": GROUP,
        "per_device_train_batch_size": GROUP * work.examples,
        "max_completion_length": work.completion,
        "reward_names": ["reward"],
        "stop_token_ids": [],
    }
    return json.dumps(options if work.kind == "grpo" else {})


def train_options(work: Workload, options: dict[str, Any]) -> str:
    usual = {
        "per_device_train_batch_size": work.examples * (GROUP if work.kind == "grpo" else 1),
        "max_steps": work.most_steps,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
    }
    return json.dumps(usual | work.options | options)


def forecast(work: Workload, options: dict[str, Any], device: str, source: str = "sheet") -> Record:
    """What `burnish plan --json` gives, from the card's data sheet or its `measured` speeds."""
    model = engine.Model.meta(json.dumps(work.config), quantization=NF4 if work.nf4 else None)
    if work.lora:
        model.add_meta_adapter(ADAPTER)
    result, _ = engine.forecast(
        {"model": model},
        sft_data(work) if work.is_sft else None,
        None if work.is_sft else prompt_data(work),
        engine.ParallelDims("{}", 1),
        train_options(work, options),
        "sft" if work.is_sft else work.kind,
        method_options(work),
        "bfloat16",
        device if source == "measured" else None,
        json.dumps({"gpu": None if source == "measured" else data_sheet(device)}),
        work.length,
        {"dpo": 2, "grpo": 0}.get(work.kind, 1),
        0,
    )
    return dict(json.loads(result))


def train(model: engine.Model, work: Workload, meter: Meter, options: str) -> None:
    if work.is_sft:
        trainer = engine.Trainer(model, sft_data(work), None, options)
    else:
        rewards: Any = {"on_samples": lambda _, ids, *__: [rewards_of(ids)]}
        given = work.kind, model, prompt_data(work), None, method_options(work)
        method = engine.Method(*given, **rewards if work.kind == "grpo" else {})
        trainer = engine.Trainer(method, options)
    meter.note(plan=trainer.plan)
    if work.kind == "dpo":  # Loading kernels is no part of the reference's pass.
        model.logits([[1] * work.length]).sum().item()
    began = time.perf_counter()

    def on_start(_: dict[str, Any]) -> None:
        # The reference has scored all rows by now. TRL does so in each step.
        if work.kind == "dpo":
            meter.earlier_work = (time.perf_counter() - began) / work.most_steps

    def on_step(step: dict[str, float]) -> bool:
        assert not work.is_sft or step["tokens"] == work.tokens(int(step["step"]) - 1), step
        meter.end_step(step["loss"])
        return True

    trainer.train(on_step, on_notice=print, on_start=on_start)


def run(work: Workload, meter: Meter, options: dict[str, Any], plans: Sequence[str] = ()) -> None:
    """`plans` are the sources of the forecasts to record."""
    try:
        run_workload(work, meter, options, plans)
    finally:
        if fallbacks := engine.fallback_counts():
            meter.note(error=f"these ops fell back: {fallbacks}")


def run_workload(
    work: Workload, meter: Meter, options: dict[str, Any], plans: Sequence[str]
) -> None:
    device, forecasts = pick_device(meter.device), {}
    for source in plans if work.kind != "decode" else ():
        try:
            forecasts[source] = forecast(work, options, device, source)
        except Exception as error:  # The run is still worth measuring.
            forecasts[source] = {"error": error_text(error)}
    model = make_model(work, device)
    release_memory()
    meter.restart()  # The peak leaves out the initialization.
    meter.note(forecasts=forecasts)
    if work.kind == "decode":
        return decode(model, work, meter, work.options | options)
    with tempfile.TemporaryDirectory() as folder:
        train(model, work, meter, train_options(work, {"output_dir": folder} | options))
