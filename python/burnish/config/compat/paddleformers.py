"""Turns a config of PaddleFormers into a command and its options."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from burnish.config.base import LocatedValues
from burnish.config.training import CHECKPOINT_PREFIX, Interval
from burnish.config.values import convert
from burnish.errors import InputError
from burnish.hub import read_json

STAGES = {"pt": "pretrain", "sft": "sft", "dpo": "dpo", "vl-sft": "sft", "vl-dpo": "dpo"}
FREEZING = {
    "freeze_vision": "freeze_vision_tower",
    "freeze_aligner": "freeze_projector",
    "freeze_llm": "freeze_language_model",
}
ALIASES = {
    "max_seq_len": "max_length",
    "lora_rank": "lora_r",
    "rslora": "use_rslora",
    "split_multi_turn": "split_turns",
    "batch_size": "per_device_train_batch_size",
    "moe_router_bias_update_rate": "router_bias_update_rate",
    "recompute": "gradient_checkpointing",
    "data_cache": "dataset_cache_dir",
    "packed_idx_cache_dir": "dataset_cache_dir",
    "tensor_model_parallel_size": "tensor_parallel_size",
    "tensor_parallel_degree": "tensor_parallel_size",
    "pipeline_model_parallel_size": "pipeline_parallel_size",
    "pipeline_parallel_degree": "pipeline_parallel_size",
    "expert_model_parallel_size": "expert_parallel_size",
    "expert_parallel_degree": "expert_parallel_size",
    "context_parallel_degree": "context_parallel_size",
    "virtual_pipeline_model_parallel_size": "virtual_pipeline_size",
    "virtual_pp_degree": "virtual_pipeline_size",
}
# fmt: off
IDLE = {
    "a row's shape is recognised from its columns": "train_dataset_type eval_dataset_type",
    "all held-out rows are evaluated": "eval_dataset_prob eval_iters max_evaluate_steps",
    "the model's own chat template is used, or chat_template_path":
        "template template_backend use_template encode_one_turn",
    "steps are counted exactly, and the same metrics are always logged":
        """max_estimate_samples estimation_output_file num_of_gpus benchmark sft_benchmark
        dpo_benchmark enable_global_training_logs global_logging_interval log_global_grad_norm
        record_optimizer_stat skip_profile_timer""",
    "rows are packed by best fit, over the whole data set":
        """greedy_intokens binpacking packing_interval buffer_size in_tokens_batching data_impl
        skip_warmup share_folder make_offline_data max_prompt_len""",
    "Burnish runs its own kernels, on fp32 master weights":
        """_attn_implementation attn_impl fp16_opt_level amp_master_grad amp_custom_black_list
        amp_custom_white_list model_with_dpo_criterion use_flash_attention flash_mask
        use_sparse_head_and_loss_fn use_fused_head_and_loss_fn use_filtered_label_loss
        loss_subbatch_sequence_length fuse_attention_qkv fuse_attention_ffn fuse_rms_norm fuse_rope
        fuse_swiglu fuse_linear apply_rope_fusion use_attn_mask_startend_row_indices
        recompute_method recompute_num_layers recompute_modules recompute_use_reentrant
        pre_alloc_memory release_grads gc_interval prefetch_factor use_recompute_mtp
        moe_subbatch_token_num moe_subbatch_token_num_before_dispatch moe_grouped_gemm
        moe_expert_fusion moe_deep_gemm disable_pipeline_warmup""",
    "models and checkpoints are in Hugging Face's format":
        """save_checkpoint_format load_checkpoint_format unified_checkpoint convert_from_hf
        unified_checkpoint_config save_to_hf save_hf_steps save_sharded_model load_sharded_model
        enable_zero_cost_checkpoint use_async_save use_huggingface_model copy_custom_file_list""",
    "Burnish schedules its own transfers, and always splits the sequence with the tensors":
        """sharding_parallel_config split_param sequence_parallel
        pipeline_parallel_config tensor_parallel_config stage1_overlap stage2_overlap
        mp_async_allreduce overlap_p2p_comm send_recv_overlap variable_seq_lengths
        use_expert_parallel hybrid_parallel_topo_order distributed_dataloader tp_delay_scale_loss
        pp_delay_scale_loss tp_sync_param sync_param sync_grad sync_moment partial_send_recv
        batch_p2p_comm clear_every_step_cache sharding_comm_buffer_size_MB use_sp_callback
        moe_token_dispatcher_type moe_group pp_seg_method""",
}
# What to do instead of each, which is refused unless it is false, zero or empty.
REFUSED = {
    "loraga": "Use lora_init: pissa",
    "do_qat": "Use qat: int8 or int4",
    "weight_quantize_algo": "Use nf4, fp4, weight_only_int4 or weight_only_int8",
    "custom_register_path": "Give the template as Jinja, with chat_template_path",
    "mtp_num_layers": "Use num_nextn_predict_layers: 1",
    "train_mtp_only": "Train the MTP layer with the rest, by num_nextn_predict_layers: 1",
    "mtp_distillation_loss": "Use the plain MTP loss, with mtp_loss_scaling_factor",
    "skip_data_intervals": "Take those examples out of the data",
    "reference_free": "Use loss_type: simpo or orpo, which have no reference",
    "offset_alpha": "Use loss_type: simpo, with simpo_gamma as its margin",
    "normalize_logps": "Use loss_type: simpo or ipo, which divide by the length",
    "ignore_eos_token": "Leave it out, so that the model learns where to stop",
    "eval_with_do_generation": "Evaluate the loss, and try the result with `burnish chat`",
    "moe_router_force_load_balancing": "Use router_aux_loss_coef or router_bias_update_rate",
}
# What each compute_type sets. It wins over those keys, as in PaddleFormers.
COMPUTE_TYPES: dict[str, dict[str, Any]] = {
    "bf16": {"bf16": True},
    "fp16": {"bf16": False, "fp16": True},
    "fp8": {"bf16": True, "fp8": "hybrid"},
    "wint8": {"bf16": True, "weight_quantize_algo": "weight_only_int8"},
    "nf4": {"bf16": True, "weight_quantize_algo": "nf4"},
}
# fmt: on
HOLDS_OUT = {"eval_dataset_name", "eval_datasets", "test_split_size"}
OFF = ("none", "false", "0", "0.0", "", "[]", "null")
VALUES: dict[str, dict[str, Any]] = {
    "optim": {"adamw": "adamw_torch", "adamw_custom": "adamw_torch"},
    "device": {"gpu": "cuda"},
    "loss_type": {"or": "orpo"},
    "lr_scheduler_type": {"wsd": "warmup_stable_decay"},
    "report_to": {"visualdl": "tensorboard"},
}


class Translation:
    """Keys that PaddleFormers and Burnish share, and Burnish's own, pass as they are."""

    def __init__(self, given: LocatedValues, file: str) -> None:
        self.rest, self.file = dict(given), file
        self.options: LocatedValues = {}
        self.notices: list[str] = []
        self.warnings: list[str] = []
        stage = self.take("stage", str) or "SFT"
        if stage.lower() not in STAGES:
            raise self.error("the stage is not supported. Use PT, SFT, DPO, VL-SFT or VL-DPO.")
        self.command = STAGES[stage.lower()]
        self._rename()
        for read in (
            self._data,
            self._template,
            self._precision,
            self._lengths,
            self._adapter,
            self._freezing,
            self._loop,
            self._memory,
            self._ahead,
        ):
            read()
        if self.command == "dpo":
            self._losses()
        self._pass_over()
        self.options = self.options | self.rest

    def take(self, key: str, kind: Any) -> Any:
        """The value, or None. Errors and options that follow are placed at this key."""
        value, self.place = self.rest.pop(key, (None, f"{self.file}: "))
        try:
            return convert(key, value, kind if kind is Any else (type(None) | kind))
        except InputError as error:
            raise self.error(str(error)) from None

    def peek(self, key: str, kind: Any) -> Any:
        kept = {key: self.rest[key]} if key in self.rest else {}
        value = self.take(key, kind)
        self.rest |= kept
        return value

    def error(self, text: str) -> InputError:
        return InputError(self.place + text)

    def set(self, **options: Any) -> None:
        """An option that the file gives under Burnish's name wins."""
        self.options |= {name: (value, self.place) for name, value in options.items()}

    def idle(self, why: str, *keys: str) -> None:
        if found := [key for key in keys if self.rest.pop(key, None)]:
            self.notices.append(f"no effect from {', '.join(found)}: {why}.")

    def _rename(self) -> None:
        for theirs, ours in ALIASES.items():
            if theirs in self.rest:
                value = self.take(theirs, Any)
                value = 1 if value == -1 and ours.endswith("_size") else value
                if ours in self.rest and self.rest[ours][0] != value:
                    raise self.error(f"{theirs} and {ours} are one option, and disagree. Keep one.")
                self.rest[ours] = (value, self.place)
        for key, words in VALUES.items():
            value, place = self.rest.get(key, (None, ""))
            if isinstance(value, str | list):
                items = [
                    words.get(str(item), item)
                    for item in ([value] if isinstance(value, str) else value)
                ]
                self.rest[key] = (items[0] if isinstance(value, str) else items, place)

    def _list(self, key: str, read: Callable[[str], Any] = str) -> list[Any]:
        value = self.take(key, Any)
        words = value if isinstance(value, list) else str("" if value is None else value).split(",")
        try:
            return [read(str(word).strip()) for word in words if str(word).strip()]
        except ValueError:
            raise self.error(f"{key} must be numbers with commas between.") from None

    def _data(self) -> None:
        kind = self.take("dataset_type", str)
        if kind not in (None, "iterable", "map", "pretrain"):
            raise self.error("this dataset_type is not read. Give the rows it was made from.")
        evaluates = self.take("do_eval", bool)
        cadence = self.take("evaluation_strategy", Interval) or self.take("eval_strategy", Interval)
        is_off = evaluates is False or (evaluates is None and cadence == "no")
        held_out = self._list("eval_dataset_path")
        if kind == "pretrain":
            if held_out:
                self.idle("eval_dataset_path is given", "split")
            paths, weights = self._megatron(
                holds_out=not held_out and (not is_off or "split" in self.rest)
            )
        else:
            weights = self._list("train_dataset_prob", float)
            paths = self._list("train_dataset_path")
            self.idle("dataset_type is not pretrain", "input_dir", "split")
        if weights and len(weights) != len(paths):
            raise self.error(
                f"there are {len(paths)} sources and {len(weights)} weights. Give one for each."
            )
        if interleaves := kind == "pretrain" and weights:
            self.idle("input_dir's sources are interleaved by their weights", "mix_strategy")
        # With Burnish's own `datasets`, mix_strategy passes as it is.
        read = self.take if paths else self.peek
        strategy = "all_exhausted" if interleaves else read("mix_strategy", str) or "concat"
        if paths:
            shares = [{"weight": weight} for weight in weights] or [{}] * len(paths)
            self.set(
                datasets=[{"path": p, **s} for p, s in zip(paths, shares, strict=True)],
                mix_strategy=strategy,
            )
        elif not self.rest.keys() & {"dataset_name", "datasets"}:
            raise InputError(f"{self.file} needs train_dataset_path.")
        if strategy not in ("random", "sample"):
            self.idle("mix_strategy is not random", "num_samples_each_epoch")

        cadence = None if cadence == "no" else cadence
        asked = evaluates or (evaluates is None and cadence)
        if is_off:
            self.set(eval_strategy="no")
        elif asked and (held_out or (self.options | self.rest).keys() & HOLDS_OUT or not paths):
            self.set(eval_strategy=cadence or "steps", eval_datasets=held_out or None)
        elif evaluates:
            raise InputError(
                f"{self.file}: do_eval needs held-out data. Set eval_dataset_path or "
                "test_split_size, or do_eval: false."
            )
        elif asked:
            self.notices.append("no effect from evaluation_strategy: there is no held-out data.")
        elif held_out:
            self.notices.append("no effect from eval_dataset_path: do_eval is not set.")
        if self.take("random_shuffle", bool) is False:
            self.set(train_sampling_strategy="sequential")
        if name := self.take("new_special_tokens_path", str):
            try:
                lines = Path(name).expanduser().read_text(encoding="utf-8-sig").splitlines()
            except (OSError, ValueError) as error:
                raise self.error(f"new_special_tokens_path cannot be read: {error}") from None
            self.set(
                new_special_tokens=[w for line in lines if (w := line.strip()) and w[0] != "#"]
            )

    def _template(self) -> None:
        """The named formats are not built in, so one is accepted only as the model's own."""
        if self.command == "pretrain" or "chat_template_path" in self.rest:
            return
        if self.peek("use_template", bool) is False:
            raise self.error(
                "use_template: false is refused: chats are always rendered with a template. Give "
                "one that only joins the turns with chat_template_path, or give examples of "
                "prompt and completion text."
            )
        model = self.peek("model_name_or_path", str) or ""
        is_named = self.peek("template_backend", str) != "jinja"
        if is_named and (family := re.match("[a-z]+", self.peek("template", str) or "")):
            config = read_json(Path(model, "config.json").expanduser())
            if family[0] not in f"{model} {config.get('model_type')}".lower():
                raise self.error(
                    "template names the chat format of another model. Give that format as Jinja "
                    "with chat_template_path, or leave template out to use the model's own."
                )

    def _precision(self) -> None:
        if (name := self.take("compute_type", str)) is None:
            return
        if name not in COMPUTE_TYPES:
            raise self.error(f"compute_type must be one of {', '.join(COMPUTE_TYPES)}.")
        self.rest |= {key: (value, self.place) for key, value in COMPUTE_TYPES[name].items()}

    def _megatron(self, holds_out: bool) -> tuple[list[str], list[float]]:
        shares = self._list("split", float) or [950, 50]
        if min(shares) < 0 or not shares[0]:
            raise self.error(f"split is {shares}. Give the shares for training and evaluation.")
        if holds_out and sum(shares[1:]):
            self.set(test_split_size=sum(shares[1:]) / sum(shares))
        words = (self.take("input_dir", str) or "").split()
        if len(words) < 2:
            return words, []
        try:
            return words[1::2], [float(word) for word in words[::2]]
        except ValueError:
            raise self.error("input_dir must be pairs of a weight and a prefix. Fix it.") from None

    def _ahead(self) -> None:
        layers = self.take("num_nextn_predict_layers", int)
        if layers and (layers != 1 or self.command == "dpo"):
            raise self.error("num_nextn_predict_layers is refused. Use 0, or in PT and SFT, 1.")
        if layers:
            self.set(mtp_loss_scaling_factor=0.1)
        elif layers == 0:
            self.idle("num_nextn_predict_layers is 0", "mtp_loss_scaling_factor")

    def _lengths(self) -> None:
        has_limit = bool(self.rest.keys() & {"max_length", "max_seq_length", "block_size"})
        # PaddleFormers' default length sizes packed sequences, but cuts and drops nothing.
        size = {} if has_limit else {"packing_length": 4096}
        cuts, sees_all = (
            self.take("truncate_packing", bool),
            self.take("use_global_causal_attn", bool),
        )
        fills = self.command == "pretrain" and cuts is not False
        if cuts and not fills:
            self.notices.append("no effect from truncate_packing: the stage is not PT.")
        if fills or self.command == "dpo":
            why = "documents are split to fill rows" if fills else "answers are cut at their end"
            self.idle(why, "truncation_strategy")
        elif not has_limit:
            self.idle("there is no max_seq_len", "truncation_strategy")
        strategy = self.take("truncation_strategy", str) or "delete"
        if strategy == "oral":
            raise self.error("truncation_strategy oral is refused. Use delete, right or left.")
        modes = {"delete": "drop", "right": "keep_start", "left": "keep_end"}
        if strategy not in modes:
            raise self.error("truncation_strategy must be delete, right or left.")
        if sees_all and not fills:
            raise self.error(
                "use_global_causal_attn needs the stage PT and truncate_packing. Leave it out."
            )
        if self.command == "dpo":
            if self.peek("packing", bool):
                self.warnings.append(
                    "DPO is not packed, so per_device_train_batch_size counts pairs. For the same "
                    "batch as in PaddleFormers, multiply it by the pairs that fit in max_seq_len."
                )
            self.idle("pairs are never padded, and share their prompt", "packing")
            return
        if fills:
            if self.take("packing", bool) is False:
                self.notices.append("no effect from packing: truncate_packing fills the rows.")
            self.set(packing_strategy="wrapped" if sees_all else "fill", **size)
            return
        packs = bool(self.peek("packing", bool))
        self.set(packing=packs, **size if packs else {})
        if has_limit:
            self.set(truncation_mode=modes[strategy])
        if self.command == "sft":
            self.set(assistant_only_loss=True)
        elif packs:
            self.set(packing_strategy="bfd")

    def _adapter(self) -> None:
        way = (self.take("fine_tuning", str) or "").lower()
        if way not in ("", "full", "lora"):
            raise self.error("fine_tuning must be full or lora.")
        lora = self.take("lora", bool)
        if adapter := self.take("lora_path", str):
            self._continue_adapter(adapter)
        elif lora or way == "lora":
            rank = self.peek("lora_r", int) or 8
            alpha = 4 if self.peek("use_rslora", bool) else 2 * rank
            self.set(
                use_peft=True,
                lora_r=rank,
                lora_alpha=alpha,
                lora_dropout=0.0,
                lora_target_modules="all-linear",
            )
        elif way or lora is False:
            self.set(use_peft=False)
        if (ratio := self.take("lora_plus_scale", float)) not in (None, 0, 1):
            self.set(loraplus_lr_ratio=ratio)
        codes = {"nf4": "nf4", "fp4": "fp4", "weight_only_int4": "int4", "weight_only_int8": None}
        if (algorithm := str(self.rest.get("weight_quantize_algo", ("",))[0])) in codes:
            del self.rest["weight_quantize_algo"]
            if code := codes[algorithm]:
                self.set(load_in_4bit=True, bnb_4bit_quant_type=code)
            else:
                self.set(load_in_8bit=True)

    def _continue_adapter(self, folder: str) -> None:
        place, file = self.place, Path(folder, "adapter_config.json").expanduser()
        if not file.exists():
            raise self.error("lora_path must hold an adapter in PEFT's format. Name one that does.")
        names = self.peek("model_name_or_path", str), read_json(file).get("base_model_name_or_path")
        if all(names) and len({Path(str(name)).expanduser().resolve() for name in names}) > 1:
            raise self.error(
                f"lora_path's adapter is loaded on its own base, {names[1]}, and not on "
                "model_name_or_path. Leave that out, or change base_model_name_or_path in "
                f"{file}."
            )
        self.rest["model_name_or_path"] = (folder, place)
        self.idle("lora_path's adapter has its own", "lora_r", "lora_alpha", "use_rslora")

    def _freezing(self) -> None:
        for word in " ".join(self._list("freeze_config")).split():
            if word not in FREEZING:
                raise self.error(f"freeze_config takes only {', '.join(FREEZING)}.")
            self.set(**{FREEZING[word]: True})

    def _loop(self) -> None:
        if self.take("do_train", bool) is False:
            raise self.error("do_train is false. To evaluate only, use `burnish eval`.")
        if self.take("download_hub", str) not in (None, "huggingface"):
            raise self.error(
                "download_hub must be huggingface. Download the model, and name the folder."
            )
        if self.take("continue_training", bool) is False or self.take("from_scratch", bool):
            if self.command != "pretrain":
                raise self.error(
                    "only the stage PT starts from scratch. Set stage, or name a model."
                )
            self.set(from_scratch=True)
        self.set(learning_rate=5e-5, bf16=False)
        if "logging_dir" in self.rest:
            self.set(report_to="tensorboard")
        if not self.peek("overwrite_output_dir", bool) and any(
            Path(str(self.peek("output_dir", str))).expanduser().glob(f"{CHECKPOINT_PREFIX}*")
        ):
            self.set(resume_from_checkpoint=True)
        least = self.take("min_lr", float)
        schedule = self.peek("lr_scheduler_type", str)
        if least and schedule in ("cosine", "cosine_with_min_lr"):
            self.rest["lr_scheduler_type"] = ("cosine_with_min_lr", self.place)
            self.set(lr_scheduler_kwargs={"min_lr": least})
        elif least and schedule == "warmup_stable_decay":
            raise self.error(
                "min_lr is refused for this schedule. Give its share of learning_rate as "
                "min_lr_ratio, in lr_scheduler_kwargs."
            )
        elif least:
            self.notices.append("no effect from min_lr: the schedule is not cosine.")

    def _memory(self) -> None:
        if (depth := self.take("recompute_granularity", str)) and depth != "full":
            self.notices.append(
                "no effect from recompute_granularity: as much is recomputed as memory calls for."
            )
        elif depth:
            self.set(gradient_checkpointing=True)
        words = (self.take("sharding", str) or "").split()
        if not all(re.fullmatch("stage[123]|offload", word) for word in words):
            raise self.error("sharding takes only stage1, stage2 or stage3, and offload.")
        if stages := [int(word[-1]) for word in words if word.startswith("stage")]:
            self.set(zero_stage=max(stages))
        for key in ("sharding_parallel_size", "sharding_parallel_degree"):
            if (size := self.take(key, int) or 0) > 0:
                self.set(zero_shard_size=size)
        offloads = [
            self.take(key, bool) for key in ("tensorwise_offload_optimizer", "offload_optim")
        ]
        if "offload" in words or any(offloads):
            self.set(offload_optimizer="cpu")
        if self.take("use_lowprecision_moment", bool):
            self.notices.append(
                "no effect from use_lowprecision_moment: optim adamw_8bit narrows the moments."
            )
        if stage := self.take("ckpt_quant_stage", str):
            self.set(
                checkpoint_quantization={"O0": "none", "O1": "int8", "O2": "int4"}.get(stage, stage)
            )

    def _losses(self) -> None:
        is_sigmoid = self.peek("loss_type", Any) in (None, "sigmoid")
        if is_sigmoid and self.peek("label_smoothing", float):
            raise self.error(
                "label_smoothing is refused with the sigmoid loss, which does not smooth here. For "
                "noisy labels, use loss_type: robust."
            )
        shares = self.take("pref_loss_ratio", float), self.take("sft_loss_ratio", float)
        if shares[1] or shares[0] not in (None, 1):
            losses = [self.take("loss_type", str) or "sigmoid", "sft"]
            self.set(
                loss_type=losses,
                loss_weights=[1 if shares[0] is None else shares[0], shares[1] or 0],
            )
        if (steps := self.take("ref_model_update_steps", int) or 0) > 0:
            self.set(sync_ref_model=True, ref_model_sync_steps=steps, ref_model_mixup_alpha=1.0)

    def _pass_over(self) -> None:
        for why, keys in IDLE.items():
            self.idle(why, *keys.split())
        refusals = [
            f"{self.place}{key} is refused: it is not supported yet. {fix}."
            for key, fix in REFUSED.items()
            if str(self.take(key, Any)).lower() not in OFF
        ]
        if refusals:
            raise InputError("\n".join(refusals))
