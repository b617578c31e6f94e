"""The work of each command. What a function returns is what `--json` prints."""

from collections.abc import Callable
from typing import Any

from burnish._native import engine
from burnish.cli import chat, doctor, evaluate, plan, report
from burnish.config import commands, diagnostics, launcher_env, weights
from burnish.data.errors import LocatedRowError
from burnish.data.sources import eval_source, training_source
from burnish.distributed.process_group import job
from burnish.errors import InputError
from burnish.output.folder import lock_output_dir
from burnish.trainers.base import Trainer
from burnish.trainers.on_policy import GKDTrainer, GRPOTrainer
from burnish.trainers.preference import DPOTrainer, KTOTrainer
from burnish.trainers.pretrain import PretrainTrainer
from burnish.trainers.reward_functions import RewardModel
from burnish.trainers.sft import SFTTrainer
from burnish.weights import export, merge


def train(kind: Callable[..., Trainer], args: Any, **more: Any) -> Any:
    if launcher_env.rank_info().world_size > 1:  # Early, so that only one rank tells of an error.
        job.join(args, args.device, args.use_cpu, args.device_plugin)
    with lock_output_dir(args.folder):
        return _train(kind, args, **more)


def _train(kind: Callable[..., Trainer], args: Any, **more: Any) -> Any:
    args.require_single_eval_source()
    evaluates = (args.eval_strategy != "no" or args.eval_on_start) and args.test_split_size is None
    eval_dataset = eval_source(args, beside_training=True) if evaluates else None
    resumes = bool(args.resume_from_checkpoint) or launcher_env.may_restart()
    engine.check_output_dir(args.folder, args.overwrite_output_dir, resumes)
    args.model_init_kwargs = {"revision": args.model_revision} | (args.model_init_kwargs or {})
    try:
        trainer = kind(
            args.model_name_or_path,
            args=args,
            train_dataset=training_source(args),
            eval_dataset=eval_dataset,
            peft_config=args.peft_config(),
            **more,
        )
    except LocatedRowError as error:
        if not args.resume_from_checkpoint or args.ignore_data_skip:
            raise
        raise InputError(
            f"{error} If the fix changes the run's tokens, resume with `--ignore_data_skip`."
        ) from error
    return trainer.train().metrics | {"output_dir": args.folder}


def run_sft(args: commands.SFTCommand) -> Any:
    return train(SFTTrainer, args)


def run_pretrain(args: commands.PretrainCommand) -> Any:
    return train(PretrainTrainer, args)


def run_inspect(args: commands.InspectCommand) -> Any:
    from burnish.cli.inspect import inspect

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
    return evaluate.run(args)


def run_generate(args: commands.GenerateCommand) -> dict[str, Any]:
    return chat.generate(args)


def run_chat(args: commands.ChatCommand) -> dict[str, Any]:
    return chat.chat(args)


def run_merge(args: weights.MergeCommand) -> dict[str, Any]:
    return merge.run(args)


def run_export(args: weights.ExportCommand) -> dict[str, Any]:
    return export.run(args)


def run_doctor(args: diagnostics.DoctorCommand) -> Any:
    return doctor.run(args)


def run_plan(args: Any) -> Any:
    return plan.run(args)


def run_report(args: diagnostics.ReportCommand) -> dict[str, Any]:
    return report.run(args)


def run_models(_: commands.ModelsCommand) -> list[dict[str, Any]]:
    families = engine.families()
    for family in families:
        print("{model_type:<12} {architecture:<22} {summary}".format(**family))
    return families
