"""How PaddleFormers' keys and values map to Burnish's."""

from typing import Any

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
# By the reason that they have no effect.
IGNORED = {
    "a row's format is detected from its columns": "train_dataset_type eval_dataset_type",
    "the whole evaluation set is used": "eval_dataset_prob eval_iters max_evaluate_steps",
    "the model's own chat template is used, or chat_template_path":
        "template template_backend use_template encode_one_turn",
    "steps are counted exactly, and the same metrics are always logged":
        """max_estimate_samples estimation_output_file num_of_gpus benchmark sft_benchmark
        dpo_benchmark enable_global_training_logs global_logging_interval log_global_grad_norm
        record_optimizer_stat skip_profile_timer""",
    "examples are packed by best fit, over the whole dataset":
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
    "Burnish schedules its own communication, and always uses sequence parallelism":
        """sharding_parallel_config split_param sequence_parallel
        pipeline_parallel_config tensor_parallel_config stage1_overlap stage2_overlap
        mp_async_allreduce overlap_p2p_comm send_recv_overlap variable_seq_lengths
        use_expert_parallel hybrid_parallel_topo_order distributed_dataloader tp_delay_scale_loss
        pp_delay_scale_loss tp_sync_param sync_param sync_grad sync_moment partial_send_recv
        batch_p2p_comm clear_every_step_cache sharding_comm_buffer_size_MB use_sp_callback
        moe_token_dispatcher_type moe_group pp_seg_method""",
}
# Rejected unless they are false, zero or empty. Each has its alternative.
REJECTED = {
    "loraga": "Use lora_init: pissa",
    "do_qat": "Use qat: int8 or int4",
    "weight_quantize_algo": "Use nf4, fp4, weight_only_int4 or weight_only_int8",
    "custom_register_path": "Give the template as Jinja, with chat_template_path",
    "mtp_num_layers": "Use num_nextn_predict_layers: 1",
    "train_mtp_only": "Train the MTP layer with the rest, by num_nextn_predict_layers: 1",
    "mtp_distillation_loss": "Use the plain MTP loss, with mtp_loss_scaling_factor",
    "skip_data_intervals": "Remove those examples from the data",
    "reference_free": "Use loss_type: simpo or orpo, which have no reference model",
    "offset_alpha": "Use loss_type: simpo, with simpo_gamma as its margin",
    "normalize_logps": "Use loss_type: simpo or ipo, which normalize by length",
    "ignore_eos_token": "Remove it, so that the model learns where to stop",
    "eval_with_do_generation": "Evaluate the loss, and try the result with `burnish chat`",
    "moe_router_force_load_balancing": "Use router_aux_loss_coef or router_bias_update_rate",
}
# The keys that each compute_type sets. It overrides them, as in PaddleFormers.
COMPUTE_TYPES: dict[str, dict[str, Any]] = {
    "bf16": {"bf16": True},
    "fp16": {"bf16": False, "fp16": True},
    "fp8": {"bf16": True, "fp8": "hybrid"},
    "wint8": {"bf16": True, "weight_quantize_algo": "weight_only_int8"},
    "nf4": {"bf16": True, "weight_quantize_algo": "nf4"},
}
# fmt: on
VALUE_ALIASES: dict[str, dict[str, Any]] = {
    "optim": {"adamw": "adamw_torch", "adamw_custom": "adamw_torch"},
    "device": {"gpu": "cuda"},
    "loss_type": {"or": "orpo"},
    "lr_scheduler_type": {"wsd": "warmup_stable_decay"},
    "report_to": {"visualdl": "tensorboard"},
}
