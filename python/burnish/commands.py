"""The work of each command. What a function returns is what `--json` prints."""

import math
import sys
from collections.abc import Callable
from typing import Any

from burnish import doctor, planning, ranks, report, talking
from burnish._native import engine
from burnish.console import note
from burnish.data.named import held_out_source, training_source
from burnish.devices import describe_machine, pick_device
from burnish.errors import InputError, RunError
from burnish.examples import Preparer, for_engine, lazy_tokenizer, open_cache
from burnish.job import job
from burnish.methods import DPOTrainer, KTOTrainer
from burnish.model import AutoModelForCausalLM
from burnish.on_policy import GKDTrainer, GRPOTrainer
from burnish.options import advice, commands, weights
from burnish.pretrain import PretrainTrainer
from burnish.processor import viewer_of
from burnish.scoring import RewardModel
from burnish.sft import SFTTrainer
from burnish.sources import Source
from burnish.trainer import Trainer
from burnish.weights import exporting, merging


def train(kind: Callable[..., Trainer], args: Any, **more: Any) -> Any:
    if ranks.place().size > 1:  # Early, so that only one rank tells of an error.
        job.join(args, args.device, args.use_cpu, args.device_plugin)
    args.require_one_held_out()
    evaluates = (args.eval_strategy != "no" or args.eval_on_start) and args.test_split_size is None
    eval_dataset = held_out_source(args, beside_training=True) if evaluates else None
    resumes = bool(args.resume_from_checkpoint) or ranks.may_restart()
    engine.check_output_dir(args.folder, args.overwrite_output_dir, resumes)
    args.model_init_kwargs = {"revision": args.model_revision} | (args.model_init_kwargs or {})
    trainer = kind(
        args.model_name_or_path,
        args=args,
        train_dataset=training_source(args),
        eval_dataset=eval_dataset,
        peft_config=args.peft_config(),
        **more,
    )
    return trainer.train().metrics | {"output_dir": args.folder}


def run_sft(args: commands.SFTCommand) -> Any:
    return train(SFTTrainer, args)


def run_pretrain(args: commands.PretrainCommand) -> Any:
    return train(PretrainTrainer, args)


def run_inspect(args: commands.InspectCommand) -> Any:
    from burnish.inspection import inspect

    return inspect(args)


def run_dpo(args: commands.DPOCommand) -> Any:
    return train(DPOTrainer, args, ref_model=args.ref_model_name_or_path)


def run_kto(args: commands.KTOCommand) -> Any:
    return train(KTOTrainer, args, ref_model=args.ref_model_name_or_path)


def run_grpo(args: commands.GRPOCommand) -> Any:
    model = [RewardModel(name)] if (name := args.reward_model_name_or_path) else []
    return train(GRPOTrainer, args, reward_funcs=[*model, *(args.reward_funcs or [])])


def run_gkd(args: commands.GKDCommand) -> Any:
    return train(GKDTrainer, args)


def run_eval(args: commands.EvalCommand) -> dict[str, float]:
    if not (args.dataset_name or args.eval_dataset_name or args.datasets or args.eval_datasets):
        raise InputError("`burnish eval` needs --dataset_name.")
    note(*args.notices())
    device = pick_device(args.device, args.use_cpu, args.device_plugin)
    source = Source.find(str(args.model_name_or_path), args.model_revision, weights=True)
    cache = open_cache(args)
    preparer = Preparer(
        lazy_tokenizer(source, args, cache), args, cache, viewer=viewer_of(source, args)
    )
    if args.test_split_size is None:
        held_out = preparer.held_out(held_out_source(args, beside_training=False))
    else:
        held_out = preparer.training(training_source(args))[1]
    model = AutoModelForCausalLM(source.quantized(args.base_format()), args.dtype, device).native
    describe_machine(model)
    figures = engine.evaluate(
        model, for_engine(held_out, model.max_positions), args.micro_batch_tokens
    )
    if not figures["loss"] < math.log(sys.float_info.max):
        raise RunError(f"the loss is {figures['loss']}, so the model's weights are damaged.")
    figures |= {name: int(figures[name]) for name in ("supervised_tokens", "num_tokens")}
    figures["perplexity"] = math.exp(figures["loss"])
    for name, value in figures.items():
        print(f"{name:<20} {round(value, 4)}")
    return figures


def run_generate(args: commands.GenerateCommand) -> dict[str, Any]:
    return talking.generate(args)


def run_chat(args: commands.ChatCommand) -> dict[str, Any]:
    return talking.chat(args)


def run_merge(args: weights.MergeCommand) -> dict[str, Any]:
    return merging.run(args)


def run_export(args: weights.ExportCommand) -> dict[str, Any]:
    return exporting.run(args)


def run_doctor(args: advice.DoctorCommand) -> Any:
    return doctor.run(args)


def run_plan(args: Any) -> Any:
    return planning.run(args)


def run_report(args: advice.ReportCommand) -> dict[str, Any]:
    return report.run(args)


def run_models(_: commands.ModelsCommand) -> list[dict[str, Any]]:
    families = engine.families()
    for family in families:
        print("{model_type:<12} {architecture:<22} {summary}".format(**family))
    return families
