"""The work of each command. What a function returns is what `--json` prints."""

from collections.abc import Callable
from typing import Any

from burnish import doctor, evaluation, planning, ranks, report, talking
from burnish._native import engine
from burnish.data.faults import BadRow
from burnish.data.named import held_out_source, training_source
from burnish.errors import InputError
from burnish.job import job
from burnish.methods import DPOTrainer, KTOTrainer
from burnish.on_policy import GKDTrainer, GRPOTrainer
from burnish.options import advice, commands, weights
from burnish.output_folder import locked
from burnish.pretrain import PretrainTrainer
from burnish.scoring import RewardModel
from burnish.sft import SFTTrainer
from burnish.trainer import Trainer
from burnish.weights import exporting, merging


def train(kind: Callable[..., Trainer], args: Any, **more: Any) -> Any:
    if ranks.place().size > 1:  # Early, so that only one rank tells of an error.
        job.join(args, args.device, args.use_cpu, args.device_plugin)
    with locked(args.folder):
        return _train(kind, args, **more)


def _train(kind: Callable[..., Trainer], args: Any, **more: Any) -> Any:
    args.require_one_held_out()
    evaluates = (args.eval_strategy != "no" or args.eval_on_start) and args.test_split_size is None
    eval_dataset = held_out_source(args, beside_training=True) if evaluates else None
    resumes = bool(args.resume_from_checkpoint) or ranks.may_restart()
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
    except BadRow as error:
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
    return evaluation.run(args)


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
