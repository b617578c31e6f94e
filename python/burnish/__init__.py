"""Fast, lean fine-tuning of language models. Each name is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish._threads import import_torch

if TYPE_CHECKING:
    from burnish.config.methods import DPOConfig, GKDConfig, GRPOConfig, KTOConfig
    from burnish.config.training import PretrainConfig, SFTConfig
    from burnish.data.mixture import Mixture
    from burnish.kernels.apply import apply_kernels
    from burnish.models.auto import AutoModelForCausalLM, AutoModelForImageTextToText
    from burnish.models.peft_config import LoKrConfig, LoraConfig, PrefixTuningConfig, VeraConfig
    from burnish.models.processor import AutoProcessor
    from burnish.tokenizer.auto import AutoTokenizer
    from burnish.trainers.callbacks import TrainerCallback
    from burnish.trainers.on_policy import GKDTrainer, GRPOTrainer
    from burnish.trainers.preference import DPOTrainer, KTOTrainer
    from burnish.trainers.pretrain import PretrainTrainer
    from burnish.trainers.sft import SFTTrainer
    from burnish.weights.export import export
    from burnish.weights.merge import merge

__all__ = [
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoProcessor",
    "AutoTokenizer",
    "DPOConfig",
    "DPOTrainer",
    "GKDConfig",
    "GKDTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "LoKrConfig",
    "LoraConfig",
    "Mixture",
    "PrefixTuningConfig",
    "PretrainConfig",
    "PretrainTrainer",
    "SFTConfig",
    "SFTTrainer",
    "TrainerCallback",
    "VeraConfig",
    "apply_kernels",
    "export",
    "merge",
]

_HOMES = {
    "AutoModelForCausalLM": "models.auto",
    "AutoModelForImageTextToText": "models.auto",
    "AutoProcessor": "models.processor",
    "AutoTokenizer": "tokenizer.auto",
    "DPOConfig": "config.methods",
    "DPOTrainer": "trainers.preference",
    "GKDConfig": "config.methods",
    "GKDTrainer": "trainers.on_policy",
    "GRPOConfig": "config.methods",
    "GRPOTrainer": "trainers.on_policy",
    "KTOConfig": "config.methods",
    "KTOTrainer": "trainers.preference",
    "LoKrConfig": "models.peft_config",
    "LoraConfig": "models.peft_config",
    "Mixture": "data.mixture",
    "PrefixTuningConfig": "models.peft_config",
    "PretrainConfig": "config.training",
    "PretrainTrainer": "trainers.pretrain",
    "SFTConfig": "config.training",
    "SFTTrainer": "trainers.sft",
    "TrainerCallback": "trainers.callbacks",
    "VeraConfig": "models.peft_config",
    "apply_kernels": "kernels.apply",
    "export": "weights.export",
    "merge": "weights.merge",
}


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return import_module("burnish.rewards")
    if name not in _HOMES:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    if not name.endswith("Config"):
        import_torch()
    return getattr(import_module(f"burnish.{_HOMES[name]}"), name)
