"""`burnish sft`, `dpo` and the other training commands."""

from typing import Any

from burnish._native import engine
from burnish.config import launcher_env
from burnish.data.errors import LocatedRowError
from burnish.data.sources import eval_source, training_source
from burnish.distributed.process_group import job
from burnish.errors import InputError
from burnish.output.folder import lock_output_dir
from burnish.trainers.registry import METHODS


def _make_trainer(args: Any) -> Any:
    method = METHODS[args.NAME]
    args.require_single_eval_source()
    evaluates = (args.eval_strategy != "no" or args.eval_on_start) and args.test_split_size is None
    eval_dataset = eval_source(args, beside_training=True) if evaluates else None
    resumes = bool(args.resume_from_checkpoint) or launcher_env.may_restart()
    engine.check_output_dir(args.folder, args.overwrite_output_dir, resumes)
    args.model_init_kwargs = {"revision": args.model_revision} | (args.model_init_kwargs or {})
    try:
        return method.load_trainer()(
            args.model_name_or_path,
            args=args,
            train_dataset=training_source(args),
            eval_dataset=eval_dataset,
            peft_config=args.peft_config(),
            **method.trainer_kwargs(args),
        )
    except LocatedRowError as error:
        if not args.resume_from_checkpoint or args.ignore_data_skip:
            raise
        raise InputError(
            f"{error} If the fix changes the run's tokens, resume with `--ignore_data_skip`."
        ) from error


def run(args: Any) -> Any:
    if launcher_env.rank_info().world_size > 1:  # Join early, so that one rank reports an error.
        job.join(args, args.device, args.use_cpu, args.device_plugin)
    with lock_output_dir(args.folder):
        return _make_trainer(args).train().metrics | {"output_dir": args.folder}
