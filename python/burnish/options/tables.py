"""Options of TRL and transformers that have no effect here, or that are refused.

A string lists options whose default is None. A tuple is a default, then other harmless values.
"""

from functools import partial

from burnish.options.base import inert

refuse = partial(inert, refused=True)
KERNELS = "Burnish runs its own kernels and plans its own memory"
NO_CODE = "Burnish never runs code from a model folder"
NOT_YET = "it is not supported yet"

# fmt: off
LOADING = (
    inert(KERNELS, "attn_implementation low_cpu_mem_usage use_safetensors", use_cache=False)
    | inert(NO_CODE, trust_remote_code=False)
)

TRAINING = (
    inert("Burnish's own fused kernels always run, with or without it", "liger_kernel_config",
          use_liger_kernel=False)
    | inert(KERNELS, """torch_compile_backend torch_compile_mode tf32
          activation_checkpointing_kwargs gradient_checkpointing_kwargs torch_empty_cache_steps""",
          torch_compile=False, activation_offloading=False, use_cache=False)
    | inert(NO_CODE, trust_remote_code=False)
    | inert("batches are never padded, and are cut by micro_batch_tokens",
            "pad_token eval_accumulation_steps", padding_free=False, auto_find_batch_size=False,
            pad_to_multiple_of=("auto", None), per_device_eval_batch_size=8, group_by_length=False,
            length_column_name="length")
    | inert("rows are tokenized once, before training",
            "dataloader_prefetch_factor dataloader_multiprocessing_context",
            dataloader_num_workers=0, dataloader_pin_memory=True, dataloader_in_order=True,
            dataloader_persistent_workers=False, remove_unused_columns=True)
    | inert("Burnish shares out the work itself, and the first rank logs",
            "ddp_find_unused_parameters ddp_broadcast_buffers ddp_static_graph fsdp_config",
            local_rank=-1, average_tokens_across_devices=True, log_on_each_node=True,
            log_level_replica="warning", eval_use_gather_object=False)
    | inert("all machines write one checkpoint, to a shared folder", save_on_each_node=False)
    | inert("evaluation keeps no logits, and computes as training does", prediction_loss_only=False,
            eval_do_concat_batches=True, batch_eval_metrics=False, include_for_metrics=[],
            bf16_full_eval=False, fp16_full_eval=False)
    | inert("the same metrics always go to metrics.jsonl",
            "trackio_space_id trackio_bucket_id trackio_static_space_id",
            log_level="passive", logging_nan_inf_filter=True, debug=("", []),
            include_num_input_tokens_seen=("no", False), skip_memory_metrics=True)
    | inert("the command and eval_strategy decide what runs",
            do_train=False, do_eval=False, do_predict=False)
    | inert("SIGTERM always saves a checkpoint", enable_jit_checkpoint=False)
    | inert("callbacks start afresh, though early_stopping_patience keeps its count",
            restore_callback_states_from_checkpoint=False)
    | inert("CPU runs always repeat bit for bit, and other devices make no such promise",
            full_determinism=False)
    | inert("nothing is uploaded, and downloads use the login or HF_TOKEN",
            "hub_token hub_private_repo hub_model_id hub_revision", hub_strategy="every_save",
            hub_always_push=False)
    | refuse("no optimizer here takes it", "optim_target_modules")
    | refuse("the layout comes from zero_stage and the parallel sizes",
             "accelerator_config parallelism_config")
    | refuse(NOT_YET, "neftune_noise_alpha", push_to_hub=False,
             label_names=(None, "labels", ["labels"]),
             dataset_kwargs=(None, {"skip_prepare_dataset": False}))
)

METHOD = TRAINING | inert("this method's loss is not a cross-entropy", label_smoothing_factor=0.0)

PREFERENCE = (
    METHOD
    | inert("the reference's log-probabilities are always computed first",
            "precompute_ref_batch_size", precompute_ref_log_probs=False)
    | refuse("answers are cut at their end", truncation_mode="keep_start")
)

GRPO = (
    METHOD
    | inert("every column goes to the rewards", remove_unused_columns=False)
    | inert("Burnish generates with its own engine, on the weights being trained",
            """cache_implementation vllm_server_base_url vllm_max_model_length
            vllm_importance_sampling_clip_min vllm_importance_sampling_cap
            transformers_continuous_batching_config""", use_vllm=False, vllm_mode="colocate",
            vllm_model_impl="vllm", vllm_enable_sleep_mode=False, vllm_server_host="0.0.0.0",
            vllm_server_port=8000, vllm_server_timeout=240.0, vllm_group_port=51216,
            vllm_gpu_memory_utilization=0.3, vllm_tensor_parallel_size=1,
            vllm_importance_sampling_correction=True, vllm_importance_sampling_mode="sequence_mask",
            vllm_importance_sampling_clip_max=3.0, use_transformers_continuous_batching=False,
            use_transformers_paged=False)
    | inert("the head computes in the type that bf16 picks", cast_lm_head_to_fp32=False)
    | inert("samples go to completions.jsonl only, as text", "log_completions_hub_repo",
            log_multimodal=True)
    | refuse(NOT_YET, "vllm_structured_outputs_regex max_tool_calling_iterations", entropy_coef=0.0,
             use_adaptive_entropy=False, entropy_coef_min=0.0, entropy_coef_max=1.0,
             entropy_coef_delta=0.005, entropy_target=0.2)
)

GKD = METHOD | inert(
    "distillation takes each row as it is, and trains its last message",
    "dataset_kwargs eval_packing completion_only_loss", dataset_text_field="text", packing=False,
    packing_strategy="bfd", truncation_mode="keep_start", shuffle_dataset=False,
    assistant_only_loss=False, loss_type=("nll", "chunked_nll"))

SCRIPT = (
    inert(KERNELS, "attn_implementation")
    | inert("models here have no buffers", ignore_bias_buffers=False)
    | inert("codes are held in Burnish's own layout", bnb_4bit_quant_storage=(None, "uint8"))
    | refuse("environment variables are set in the shell", "env")
)

GENERATION = (
    inert("generation always uses Burnish's own cache", "cache_implementation", use_cache=True)
    | inert("a prompt is always given, and there is no beam search", "bos_token_id",
            length_penalty=1.0, early_stopping=False)
    | refuse(NOT_YET, """bad_words_ids suppress_tokens begin_suppress_tokens forced_bos_token_id
             forced_eos_token_id sequence_bias stopping_criteria logits_processor
             assistant_model max_time penalty_alpha exponential_decay_length_penalty""",
             num_beams=1, num_beam_groups=1, min_length=0, min_new_tokens=0, no_repeat_ngram_size=0,
             typical_p=1.0, epsilon_cutoff=0.0, eta_cutoff=0.0, return_dict_in_generate=False,
             output_scores=False, output_logits=False, output_attentions=False,
             output_hidden_states=False)
)
# fmt: on
