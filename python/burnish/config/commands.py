"""The options of each command."""

# ruff: noqa: RUF009 (`option` makes a dataclass field)

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

from burnish.config import unsupported
from burnish.config.base import CompatOption, Options, option
from burnish.config.data import ImageOptions
from burnish.config.inference import ComputeType, SamplingOptions
from burnish.config.methods import DPOConfig, GKDConfig, GRPOConfig, KTOConfig
from burnish.config.quantization import QuantizationOptions
from burnish.config.training import ExampleOptions, PretrainConfig, SFTConfig
from burnish.errors import InputError
from burnish.hub import read_json

LORA_OPTIONS = ("lora_", "use_rslora", "use_dora")


@dataclass(init=False)
class ModelSource(Options):
    model_name_or_path: str | None = option(None, "a hub name, model folder or adapter folder")
    model_revision: str | None = option(None, "a branch, tag or commit on the hub")


@dataclass(init=False)
class DataSource(Options):
    dataset_name: str | None = option(None, "a hub name, file, folder or pattern")
    datasets: list[Any] | None = option(None, "several sources, in place of dataset_name")
    dataset_config: str | None = option(None, "the subset of a hub data set")
    dataset_test_split: str = option("test", "the split to evaluate on")
    eval_dataset_name: str | None = option(None, "held-out data, in place of that split")
    eval_datasets: list[Any] | None = option(None, "the same, from several sources")
    dataset_streaming: bool = option(
        False, "read no more than max_steps needs, and save no download"
    )
    streaming: bool = option(False, "the same")

    def require_single_eval_source(self) -> None:
        if self.test_split_size is not None and (self.eval_dataset_name or self.eval_datasets):
            raise InputError("held-out data is named, and test_split_size is set too. Keep one.")

    def finalize(self) -> None:
        super().finalize()
        for one, several in (
            ("dataset_name", "datasets"),
            ("dataset_config", "datasets"),
            ("eval_dataset_name", "eval_datasets"),
        ):
            if getattr(self, one) and getattr(self, several):
                raise InputError(
                    f"both {one} and {several} are given, and only one can be read. Keep one, or "
                    f"move {one} into an entry of {several}."
                )


class PeftOptions(dict[str, Any]):
    """A PEFT config's fields. `defaulted` names those that the user did not ask for."""

    defaulted: frozenset[str] = frozenset()


@dataclass(init=False)
class TrainingScript(DataSource, ModelSource):
    """What every training command adds to its method's config."""

    dataset_train_split: str = option("train", "the split to train on")
    use_peft: bool = option(False, "train a LoRA adapter instead of the whole model")
    lora_r: int = option(16, "the adapter's rank")
    lora_alpha: int = option(32, "the adapter is scaled by this over its rank")
    lora_dropout: float = option(0.05, "dropout on the adapter's input")
    lora_target_modules: list[str] | None = option(None, "names, a pattern, or all-linear")
    lora_target_parameters: list[str] | None = option(None, "PEFT's target_parameters")
    lora_modules_to_save: list[str] | None = option(None, "modules that train whole")
    lora_trainable_token_indices: list[int] | None = option(None, "tokens whose rows train")
    lora_task_type: str = option("CAUSAL_LM", "PEFT's task_type")
    use_rslora: bool = option(False, "scale by the rank's square root instead")
    use_dora: bool = option(False, "learn each row's length apart from its direction")
    lora_init: str | None = option(None, "gaussian, olora, pissa, or pissa_niter_N")
    adapter_config: dict[str, Any] | str | None = option(
        None, "further fields of a PEFT config, or their JSON file; it implies use_peft"
    )

    def finalize(self) -> None:
        super().finalize()
        if self.adapter_config is None:
            self.require_switch("use_peft", *LORA_OPTIONS)

    def peft_config(self) -> dict[str, Any] | None:
        further = self._further_fields()
        if further.get("peft_type", "LORA") != "LORA":
            return further
        if not self.use_peft and self.adapter_config is None:
            return None
        targets: Any = self.lora_target_modules
        if targets and len(targets) == 1 and re.search(r"[^\w.]", targets[0]):
            targets = targets[0]  # PEFT takes a pattern, or all-linear, as a bare string.
        shared = ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")
        prefixed = (
            "r",
            "target_parameters",
            "modules_to_save",
            "task_type",
            "trainable_token_indices",
        )
        config = PeftOptions(
            {name: getattr(self, name) for name in shared}
            | {name: getattr(self, f"lora_{name}") for name in prefixed}
            | {"target_modules": targets, "init_lora_weights": self.lora_init or True}
            | further
        )
        given = {*vars(self), *(name.removeprefix("lora_") for name in vars(self)), *further}
        config.defaulted = frozenset(config.keys() - given)
        return config

    def _further_fields(self) -> dict[str, Any]:
        if not isinstance(self.adapter_config, str):
            return self.adapter_config or {}
        if self.adapter_config.lstrip().startswith("{"):
            raise InputError("adapter_config is not valid JSON. Check its quotes and commas.")
        if not (path := Path(self.adapter_config).expanduser()).is_file():
            raise InputError(f"adapter_config: {path} is no file. Give a JSON file or object.")
        return read_json(path)

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        own = LORA_OPTIONS
        idle |= self.unless(
            self.use_peft or self.adapter_config is not None, "use_peft is off", *own
        )
        further = self._further_fields()
        for name in self.changed(*own):
            field = "init_lora_weights" if name == "lora_init" else name.removeprefix("lora_")
            if further.get(name, further.get(field, getattr(self, name))) != getattr(self, name):
                idle[name] = "adapter_config sets it"
        kind = further.get("peft_type", "LORA")
        if self.use_peft and getattr(self, "disable_dropout", False) and self.lora_dropout:
            idle |= self.unless(False, "disable_dropout is on", "lora_dropout")
        idle |= self.unless(kind == "LORA", "adapter_config is not of LoRA", *own)
        if self.eval_strategy == "no" and not self.eval_on_start:
            held_out = self.changed("eval_dataset", "dataset_test_split", "eval_packing")
            idle |= dict.fromkeys(held_out, "eval_strategy is no")
        return idle


@dataclass(init=False)
class SFTCommand(SFTConfig, TrainingScript):
    """Fine-tune a model, in full or with LoRA."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.TRAINING | unsupported.SCRIPT


@dataclass(init=False)
class PretrainCommand(PretrainConfig, TrainingScript):
    """Train a model on plain text, from scratch or from its weights."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = SFTCommand.COMPAT_OPTIONS


@dataclass(init=False)
class InspectCommand(SFTCommand):
    """Show what a run would train on, without reading any weight."""

    method: Literal["sft", "pretrain"] = option("sft", "the command whose defaults apply")
    num_examples: int = option(5, "examples to show")

    def idle(self) -> dict[str, str]:
        """Held-out data is compared with the training data, whether or not a run would use it."""
        return {
            name: why
            for name, why in super().idle().items()
            if "dataset" not in name or why != "eval_strategy is no"
        }


@dataclass(init=False)
class InspectPretrainCommand(PretrainCommand, InspectCommand):
    pass


@dataclass(init=False)
class PreferenceScript(TrainingScript):
    ref_model_name_or_path: str | None = option(None, "the reference; by default the first weights")


@dataclass(init=False)
class DPOCommand(DPOConfig, PreferenceScript):
    """Train on pairs of a chosen and a rejected answer."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = (
        DPOConfig.COMPAT_OPTIONS | unsupported.SCRIPT
    )


@dataclass(init=False)
class KTOCommand(KTOConfig, PreferenceScript):
    """Train on answers that are labelled good or bad."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = (
        KTOConfig.COMPAT_OPTIONS | unsupported.SCRIPT
    )


@dataclass(init=False)
class GRPOCommand(GRPOConfig, TrainingScript):
    """Train on the model's own answers, scored by rewards."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = (
        GRPOConfig.COMPAT_OPTIONS | unsupported.SCRIPT
    )

    reward_funcs: list[str] | None = option(None, "built-in names, dotted paths or reward models")
    reward_model_name_or_path: str | None = option(None, "a reward model, put before reward_funcs")


@dataclass(init=False)
class GKDCommand(GKDConfig, TrainingScript):
    """Distil a teacher into the model."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = (
        GKDConfig.COMPAT_OPTIONS | unsupported.SCRIPT
    )


@dataclass(init=False)
class EvalCommand(QuantizationOptions, ExampleOptions, DataSource, ModelSource):
    """Measure a model's loss and perplexity on held-out data."""

    ALIASES: ClassVar[dict[str, str]] = {"torch_dtype": "dtype", "max_seq_length": "max_length"}

    dtype: ComputeType = option("float32", "type to compute in; auto is the source's")
    device: str = option("auto", "auto, cpu, cuda or another torch device")
    device_plugin: str | None = option(None, "a vendor's module to import first, for its device")
    use_cpu: bool = option(False, "the same as device cpu")
    micro_batch_tokens: int = option(0, "tokens computed at once; 0 suits the machine")

    def idle(self) -> dict[str, str]:
        splits = ("seed", "data_seed", "dataset_train_split") * (self.test_split_size is not None)
        idle = {name: why for name, why in super().idle().items() if name not in splits}
        return idle | self.unless(splits, "each source is scored whole", "mix_", "num_samples")


# A training run's config file also serves to evaluate its result.
EvalCommand.COMPAT_OPTIONS = SFTCommand.COMPAT_OPTIONS | {
    name: CompatOption(
        (getattr(SFTCommand, name, None), None), "nothing is trained", is_rejected=False
    )
    for name in [*(entry.name for entry in fields(SFTCommand)), *SFTCommand.ALIASES]
    if name not in EvalCommand.option_types()
}


@dataclass(init=False)
class GenerateCommand(ImageOptions, QuantizationOptions, SamplingOptions, ModelSource):
    """Continue a text."""

    COMPAT_OPTIONS: ClassVar[dict[str, CompatOption]] = unsupported.GENERATION | unsupported.LOADING
    ALIASES: ClassVar[dict[str, str]] = {"torch_dtype": "dtype"}

    prompt: str | None = option(None, "the text to continue")
    image: list[str] | None = option(None, "image files, for the <image> marks or else the start")
    max_new_tokens: int | None = option(256, "most tokens to generate")
    seed: int | None = option(None, "makes sampling repeatable")
    dtype: ComputeType = option("auto", "type to compute in; auto is the source's")
    device: str = option("auto", "auto, cpu, cuda or another torch device")
    device_plugin: str | None = option(None, "a vendor's module to import first, for its device")

    def idle(self) -> dict[str, str]:
        return super().idle() | self.unless(False, "a prompt takes no video", "video_fps")


@dataclass(init=False)
class ChatCommand(GenerateCommand):
    """Talk with a model through its chat template."""

    prompt: str | None = option(None, "one message; by default each line of input is one")
    system_prompt: str | None = option(None, "the system message")
    chat_template_path: str | None = option(None, "a Jinja file, or a tokenizer to take it from")


@dataclass(init=False)
class ModelsCommand(Options):
    """List the supported model families."""
