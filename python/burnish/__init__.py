"""Fast, lean fine-tuning of language models. Each name is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish._threads import import_torch

if TYPE_CHECKING:
    from burnish.adapter import LoKrConfig, LoraConfig, PrefixTuningConfig, VeraConfig
    from burnish.callbacks import TrainerCallback
    from burnish.data.mixture import Mixture
    from burnish.kernels.apply import apply_kernels
    from burnish.methods import DPOTrainer, KTOTrainer
    from burnish.model import AutoModelForCausalLM, AutoModelForImageTextToText
    from burnish.on_policy import GKDTrainer, GRPOTrainer
    from burnish.options.methods import DPOConfig, GKDConfig, GRPOConfig, KTOConfig
    from burnish.options.training import PretrainConfig, SFTConfig
    from burnish.pretrain import PretrainTrainer
    from burnish.processor import AutoProcessor
    from burnish.sft import SFTTrainer
    from burnish.tokenizer import AutoTokenizer
    from burnish.weights.exporting import export
    from burnish.weights.merging import merge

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
    "AutoModelForCausalLM": "model",
    "AutoModelForImageTextToText": "model",
    "AutoProcessor": "processor",
    "AutoTokenizer": "tokenizer",
    "DPOConfig": "options.methods",
    "DPOTrainer": "methods",
    "GKDConfig": "options.methods",
    "GKDTrainer": "on_policy",
    "GRPOConfig": "options.methods",
    "GRPOTrainer": "on_policy",
    "KTOConfig": "options.methods",
    "KTOTrainer": "methods",
    "LoKrConfig": "adapter",
    "LoraConfig": "adapter",
    "Mixture": "data.mixture",
    "PrefixTuningConfig": "adapter",
    "PretrainConfig": "options.training",
    "PretrainTrainer": "pretrain",
    "SFTConfig": "options.training",
    "SFTTrainer": "sft",
    "TrainerCallback": "callbacks",
    "VeraConfig": "adapter",
    "apply_kernels": "kernels.apply",
    "export": "weights.exporting",
    "merge": "weights.merging",
}


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return import_module("burnish.rewards")
    if name not in _HOMES:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    if not name.endswith("Config"):
        import_torch()
    return getattr(import_module(f"burnish.{_HOMES[name]}"), name)
