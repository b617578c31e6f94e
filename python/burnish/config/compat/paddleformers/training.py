"""Translates PaddleFormers' keys for adapters, precision, the schedule, memory and losses."""

import re
from pathlib import Path
from typing import Any

from burnish.config.compat.paddleformers.keys import COMPUTE_TYPES, FREEZING
from burnish.config.compat.paddleformers.translation import Translation
from burnish.config.training import CHECKPOINT_PREFIX
from burnish.hub import read_json


def translate_precision(config: Translation) -> None:
    if (name := config.take("compute_type", str)) is None:
        return
    if name not in COMPUTE_TYPES:
        raise config.error(f"compute_type must be one of {', '.join(COMPUTE_TYPES)}.")
    config.remaining |= {
        key: (value, config.location) for key, value in COMPUTE_TYPES[name].items()
    }


def translate_adapter(config: Translation) -> None:
    mode = (config.take("fine_tuning", str) or "").lower()
    if mode not in ("", "full", "lora"):
        raise config.error("fine_tuning must be full or lora.")
    lora = config.take("lora", bool)
    if adapter := config.take("lora_path", str):
        _continue_adapter(config, adapter)
    elif lora or mode == "lora":
        rank = config.peek("lora_r", int) or 8
        alpha = 4 if config.peek("use_rslora", bool) else 2 * rank
        config.set(
            use_peft=True,
            lora_r=rank,
            lora_alpha=alpha,
            lora_dropout=0.0,
            lora_target_modules="all-linear",
        )
    elif mode or lora is False:
        config.set(use_peft=False)
    if (ratio := config.take("lora_plus_scale", float)) not in (None, 0, 1):
        config.set(loraplus_lr_ratio=ratio)
    formats = {"nf4": "nf4", "fp4": "fp4", "weight_only_int4": "int4", "weight_only_int8": None}
    if (algorithm := str(config.remaining.get("weight_quantize_algo", ("",))[0])) in formats:
        del config.remaining["weight_quantize_algo"]
        if name := formats[algorithm]:
            config.set(load_in_4bit=True, bnb_4bit_quant_type=name)
        else:
            config.set(load_in_8bit=True)


def _continue_adapter(config: Translation, folder: str) -> None:
    location, file = config.location, Path(folder, "adapter_config.json").expanduser()
    if not file.exists():
        raise config.error("lora_path must hold an adapter in PEFT's format. Name one that does.")
    names = config.peek("model_name_or_path", str), read_json(file).get("base_model_name_or_path")
    if all(names) and len({Path(str(name)).expanduser().resolve() for name in names}) > 1:
        raise config.error(
            f"lora_path's adapter is loaded on its own base, {names[1]}, and not on "
            "model_name_or_path. Remove that, or change base_model_name_or_path in "
            f"{file}."
        )
    config.remaining["model_name_or_path"] = (folder, location)
    config.ignore("lora_path's adapter has its own", "lora_r", "lora_alpha", "use_rslora")


def translate_freezing(config: Translation) -> None:
    for word in " ".join(config.take_list("freeze_config")).split():
        if word not in FREEZING:
            raise config.error(f"freeze_config takes only {', '.join(FREEZING)}.")
        config.set(**{FREEZING[word]: True})


def translate_loop(config: Translation) -> None:
    if config.take("do_train", bool) is False:
        raise config.error("do_train is false. To evaluate only, use `burnish eval`.")
    if config.take("download_hub", str) not in (None, "huggingface"):
        raise config.error(
            "download_hub must be huggingface. Download the model, and name the folder."
        )
    if config.take("continue_training", bool) is False or config.take("from_scratch", bool):
        if config.command != "pretrain":
            raise config.error("only the stage PT starts from scratch. Set stage, or name a model.")
        config.set(from_scratch=True)
    config.set(learning_rate=5e-5, bf16=False)
    if "logging_dir" in config.remaining:
        config.set(report_to="tensorboard")
    if not config.peek("overwrite_output_dir", bool) and any(
        Path(str(config.peek("output_dir", str))).expanduser().glob(f"{CHECKPOINT_PREFIX}*")
    ):
        config.set(resume_from_checkpoint=True)
    min_lr = config.take("min_lr", float)
    schedule = config.peek("lr_scheduler_type", str)
    if min_lr and schedule in ("cosine", "cosine_with_min_lr"):
        config.remaining["lr_scheduler_type"] = ("cosine_with_min_lr", config.location)
        config.set(lr_scheduler_kwargs={"min_lr": min_lr})
    elif min_lr and schedule == "warmup_stable_decay":
        raise config.error(
            "min_lr is not supported for this schedule. Give its fraction of learning_rate as "
            "min_lr_ratio, in lr_scheduler_kwargs."
        )
    elif min_lr:
        config.notices.append("no effect from min_lr: the schedule is not cosine.")


def translate_memory(config: Translation) -> None:
    if (granularity := config.take("recompute_granularity", str)) and granularity != "full":
        config.notices.append(
            "no effect from recompute_granularity: activations are recomputed as needed."
        )
    elif granularity:
        config.set(gradient_checkpointing=True)
    words = (config.take("sharding", str) or "").split()
    if not all(re.fullmatch("stage[123]|offload", word) for word in words):
        raise config.error("sharding takes only stage1, stage2 or stage3, and offload.")
    if stages := [int(word[-1]) for word in words if word.startswith("stage")]:
        config.set(zero_stage=max(stages))
    for key in ("sharding_parallel_size", "sharding_parallel_degree"):
        if (size := config.take(key, int) or 0) > 0:
            config.set(zero_shard_size=size)
    offloads = [config.take(key, bool) for key in ("tensorwise_offload_optimizer", "offload_optim")]
    if "offload" in words or any(offloads):
        config.set(offload_optimizer="cpu")
    if config.take("use_lowprecision_moment", bool):
        config.notices.append(
            "no effect from use_lowprecision_moment: for 8-bit state, use optim adamw_8bit."
        )
    if stage := config.take("ckpt_quant_stage", str):
        config.set(
            checkpoint_quantization={"O0": "none", "O1": "int8", "O2": "int4"}.get(stage, stage)
        )


def translate_mtp(config: Translation) -> None:
    layers = config.take("num_nextn_predict_layers", int)
    if layers and (layers != 1 or config.command == "dpo"):
        raise config.error("num_nextn_predict_layers must be 0, or in PT and SFT, 1.")
    if layers:
        config.set(mtp_loss_scaling_factor=0.1)
    elif layers == 0:
        config.ignore("num_nextn_predict_layers is 0", "mtp_loss_scaling_factor")


def translate_dpo_loss(config: Translation) -> None:
    is_sigmoid = config.peek("loss_type", Any) in (None, "sigmoid")
    if is_sigmoid and config.peek("label_smoothing", float):
        raise config.error(
            "label_smoothing is not supported with the sigmoid loss, which ignores it here. "
            "For noisy labels, use loss_type: robust."
        )
    weights = config.take("pref_loss_ratio", float), config.take("sft_loss_ratio", float)
    if weights[1] or weights[0] not in (None, 1):
        losses = [config.take("loss_type", str) or "sigmoid", "sft"]
        config.set(
            loss_type=losses,
            loss_weights=[1 if weights[0] is None else weights[0], weights[1] or 0],
        )
    if (steps := config.take("ref_model_update_steps", int) or 0) > 0:
        config.set(sync_ref_model=True, ref_model_sync_steps=steps, ref_model_mixup_alpha=1.0)
