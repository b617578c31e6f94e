"""Runs a workload of gpu_steps.py on transformers or TRL, with weights and moments in bf16."""

import copy
import tempfile
from importlib import import_module
from typing import Any

import peft
import torch
import transformers

from gpu.common import LARGE_CHUNKS, compiled, release_memory
from gpu.meter import Meter
from gpu.workloads import GROUP, LEARNING_RATE, LORA, Workload, rewards_of

TRAINERS = {"chat": "SFT", "dpo": "DPO", "grpo": "GRPO"}  # TRL's, by kind of workload


def preload(work: Workload, settings: set[str]) -> None:
    """Imports what the run would import later, with the device waiting."""
    _ = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
        transformers.CONFIG_MAPPING[work.config["model_type"]]
    ]
    if work.kind in TRAINERS:
        getattr(import_module("trl"), f"{TRAINERS[work.kind]}Trainer")
    if settings & {"liger", "liger-large"}:
        import_module("liger_kernel.transformers.monkey_patch")


def make_model(work: Workload, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**work.config),
            dtype=torch.bfloat16,
            attn_implementation="sdpa",
        )


def quantize(model: Any, device: str) -> None:
    """As loading with a BitsAndBytesConfig does, which would need the weights on disk."""
    bnb = import_module("bitsandbytes.nn")
    layers = model.model.layers
    for name in [name for name, part in layers.named_modules() if type(part) is torch.nn.Linear]:
        plain, nf4 = layers.get_submodule(name), {"compress_statistics": True, "quant_type": "nf4"}
        sizes = plain.in_features, plain.out_features
        linear = bnb.Linear4bit(*sizes, False, torch.bfloat16, device="meta", **nf4)
        linear.weight = bnb.Params4bit(plain.weight.data, False, module=linear, **nf4).to(device)
        linear.bias = plain.bias
        assert linear.weight.bnb_quantized
        layers.set_submodule(name, linear)
    model.is_loaded_in_4bit = True


def apply_liger(model: Any) -> None:
    patches = import_module("liger_kernel.transformers.monkey_patch")
    patches.MODEL_TYPE_TO_APPLY_LIGER_FN[model.config.model_type](model=model)


def with_lora(model: Any) -> Any:
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", **LORA)
    return peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)


def train(work: Workload, meter: Meter, settings: set[str], rows: int, checkpointing: bool) -> None:
    model = make_model(work, meter.device)
    if work.nf4:
        quantize(model, meter.device)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if settings & {"liger", "liger-large"}:
        apply_liger(model)
    if "apply_kernels" in settings:
        import_module("burnish").apply_kernels(model)
    if "compile" in settings:  # One layer's code serves all, which saves minutes of compiling.
        for layer in model.model.layers:
            layer.forward = compiled(layer.forward, meter.device)
        model.loss_function = compiled(model.loss_function, meter.device)
    if work.lora:
        model = with_lora(model)
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)
    batches = torch.split(work.ids().to(meter.device), rows)
    more = {"num_items_in_batch": work.tokens() - work.examples, "use_cache": False}
    if "liger-large" in settings:
        more["chunk_mem_const"] = LARGE_CHUNKS

    def backward(ids: torch.Tensor) -> Any:
        loss = model(ids, labels=ids, **more).loss
        loss.backward()
        return loss.detach().float()

    meter.restart()
    meter.note(
        plan={"micro_batch_tokens": rows * work.length, "gradient_checkpointing": checkpointing}
    )
    while True:
        loss = sum(map(backward, batches))
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        meter.end_step(float(loss))


def sft(work: Workload, meter: Meter, settings: set[str]) -> None:
    """With the largest micro-batch that fits, and checkpointing only if one row does not."""
    rows, checkpointing = work.examples, False
    while True:
        try:
            return train(work, meter, settings, rows, checkpointing)
        except torch.OutOfMemoryError:
            if rows > 1:
                rows //= 2
            elif checkpointing:
                raise
            else:
                rows, checkpointing = work.examples, True
        torch.compiler.reset()  # Its cache keeps the model alive.
        release_memory()


def decode(work: Workload, meter: Meter, settings: set[str]) -> None:
    model, prompts = make_model(work, meter.device).eval(), work.ids().to(meter.device)
    options: dict[str, Any] = {
        "max_new_tokens": work.completion,
        "do_sample": True,
        "top_k": 0,
        "pad_token_id": 0,
    }
    if "static" in settings:  # On a GPU, this also compiles the decoding step.
        options["cache_implementation"] = "static"
    while True:
        ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options).cpu()
        assert ids.numel() - prompts.numel() == work.tokens()
        meter.end_step()


def number_tokenizer(size: int) -> Any:
    """Reads each id as its own number. 0 ends a text."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"<end>": 0} | {str(i): i for i in range(1, size)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>", "padding_side": "left"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def in_trl(work: Workload, meter: Meter, settings: set[str]) -> None:
    import trl
    from datasets import Dataset

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            meter.end_step(float(logs["loss"]))

    def texts(ids: torch.Tensor) -> list[str]:
        return ["".join(f" {token}" for token in row) for row in ids.tolist()]

    ids, model = work.ids(work.most_steps), make_model(work, meter.device)
    columns = {"prompt": texts(ids[:, : work.length])}
    options: dict[str, Any] = {
        "use_cpu": meter.device == "cpu",
        "bf16": False,  # The weights are in bf16 already, and autocast would only add casts.
        "gradient_checkpointing": False,
        "use_liger_kernel": "liger" in settings,
        "per_device_train_batch_size": work.examples,
        "max_steps": work.most_steps,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    more: dict[str, Any] = {}
    if work.kind == "chat":
        columns = {key: [row[key] for row in work.rows] for key in work.rows[0]}
        options |= {
            "dataset_kwargs": {"skip_prepare_dataset": True},
            "train_sampling_strategy": "sequential",
            "max_length": None,
            # With SDPA, transformers builds a block-diagonal mask from the position ids.
            "padding_free": "padding-free" in settings,
        }
    elif work.kind == "dpo":
        # TRL adds an end token to each completion.
        chosen, rejected = (part[:, :-1] for part in ids[:, work.length :].chunk(2, 1))
        columns |= {"chosen": texts(chosen), "rejected": texts(rejected)}
        options["max_length"] = None
        more = {"ref_model": copy.deepcopy(model)}
    else:
        options |= {"num_generations": GROUP, "max_completion_length": work.completion}
        options["per_device_train_batch_size"] *= GROUP
        options["cache_implementation"] = "static" if "static" in settings else None
        more = {"reward_funcs": rewards_of}
    with tempfile.TemporaryDirectory() as folder:
        getattr(trl, f"{TRAINERS[work.kind]}Trainer")(
            model=with_lora(model) if work.lora else model,
            args=getattr(trl, f"{TRAINERS[work.kind]}Config")(folder, **options),
            train_dataset=Dataset.from_dict(columns),
            processing_class=number_tokenizer(work.config["vocab_size"]),
            callbacks=[Clock()],
            **more,
        ).train()


def run(work: Workload, meter: Meter, settings: set[str]) -> None:
    {"sft": sft, "decode": decode}.get(work.kind, in_trl)(work, meter, settings)
