"""The training methods.

The command line, its help, `plan`, `inspect`, the options reference and the package's exports all
read this table. It does not import torch: a trainer is imported when it is first needed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from burnish.config.base import CommandOptions
from burnish.config.dpo import DPOCommand, DPOConfig
from burnish.config.gkd import GKDCommand, GKDConfig
from burnish.config.grpo import GRPOCommand, GRPOConfig
from burnish.config.kto import KTOCommand, KTOConfig
from burnish.config.pretrain import PretrainCommand, PretrainConfig
from burnish.config.script import PreferenceScriptOptions
from burnish.config.sft import SFTCommand, SFTConfig
from burnish.config.training import TrainingConfig


@dataclass(frozen=True)
class Method:
    config: type[TrainingConfig]
    command: type[CommandOptions]  # the config, plus the options that name the model and data
    trainer_name: str  # a class in `trainer_module`
    # The trainer's arguments that only this method has, from the command's options.
    own_kwargs: Callable[[Any], dict[str, Any]] = lambda _: {}

    @property
    def name(self) -> str:
        return self.config.NAME

    @property
    def trainer_module(self) -> str:
        return f"burnish.trainers.{self.name}"

    @property
    def inspectable(self) -> bool:
        """`burnish inspect` reads data as SFT and its variants do."""
        return issubclass(self.config, SFTConfig)

    def trainer_kwargs(self, args: CommandOptions) -> dict[str, Any]:
        kwargs = self.own_kwargs(args)
        if isinstance(args, PreferenceScriptOptions):
            kwargs["ref_model"] = args.ref_model_name_or_path
        return kwargs

    def load_trainer(self) -> Any:
        return getattr(import_module(self.trainer_module), self.trainer_name)


def _reward_functions(args: GRPOCommand) -> dict[str, Any]:
    from burnish.trainers.reward_model import RewardModel

    model = [RewardModel(name)] if (name := args.reward_model_name_or_path) else []
    return {"reward_funcs": [*model, *(args.reward_funcs or [])]}


METHODS = {
    method.name: method
    for method in (
        Method(SFTConfig, SFTCommand, "SFTTrainer"),
        Method(PretrainConfig, PretrainCommand, "PretrainTrainer"),
        Method(DPOConfig, DPOCommand, "DPOTrainer"),
        Method(KTOConfig, KTOCommand, "KTOTrainer"),
        Method(GRPOConfig, GRPOCommand, "GRPOTrainer", _reward_functions),
        Method(GKDConfig, GKDCommand, "GKDTrainer"),
    )
}
