"""GRPO and GKD: the methods that generate completions while they train."""

from pathlib import Path
from typing import Any

from burnish._native import engine
from burnish.config.inference import LoadOptions
from burnish.config.methods import GKDConfig, GRPOConfig
from burnish.console import emit_notices, note, warn
from burnish.data.prompt_dataset import PromptData
from burnish.data.tokenize import prompts
from burnish.errors import InputError
from burnish.logging.progress import ProgressDisplay
from burnish.models.generation import id_list, stop_criterion
from burnish.output import inputs
from burnish.trainers.arguments import refuse_unsupported
from burnish.trainers.completions import CompletionLogger
from burnish.trainers.preference import MethodTrainer
from burnish.trainers.reward_functions import RewardFunctions

ALL_MASKED = (
    "every completion was cut short and masked. Raise max_completion_length, or turn off "
    "mask_truncated_completions."
)
ALL_ALIKE = (
    "each prompt's completions got the same reward, or none. If that lasts, see completions.jsonl, "
    "and give partial credit, or raise num_generations or temperature."
)


class SamplingTrainer(MethodTrainer):
    def _make_sampling(
        self, rewards: RewardFunctions | None, stops: Any = None, **parts: Any
    ) -> None:
        self._samples = CompletionLogger(self._tokenizer.loaded, self.args, self.state, rewards)
        self._samples.rows = {True: self._train.rows}
        if self._held_out:
            self._samples.rows[False] = self._held_out.rows
        stops = self.model.generation_config.eos_token_id if stops is None else stops
        names = {"reward_names": rewards.names, "batch_ranks": self._batch_ranks} if rewards else {}
        self._make({"stop_token_ids": id_list(stops), **names}, on_samples=self._samples, **parts)

    def _run(self, run: engine.Trainer, display: ProgressDisplay) -> dict[str, float]:
        with self._samples.recording(Path(self.args.folder) / "completions.jsonl"):
            return super()._run(run, display)

    def _on_step(self, step: int) -> None:
        self._samples.begin(step - 1)
        super()._on_step(step)

    def _on_log(self, line: dict[str, float]) -> None:
        training = "loss" in line
        figures = self._samples.write(training).items()
        super()._on_log(line | {"eval_" * (not training) + name: mean for name, mean in figures})

    def _measure(self, data: PromptData | None) -> dict[str, float]:
        own = self._samples.rows
        self._samples.rows = own | {False: data.rows} if data else own
        try:
            return super()._measure(data) | self._samples.take_metrics(training=False)
        finally:
            self._samples.rows = own


class GRPOTrainer(SamplingTrainer):
    """Takes the arguments of TRL's GRPOTrainer. A reward may also be named as in a command."""

    CONFIG = GRPOConfig
    SETTLES_BATCH_LATE = False
    args: GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        *,
        peft_config: Any = None,
        callbacks: Any = None,
        quantization_config: Any = None,
        **others: Any,
    ) -> None:
        refuse_unsupported(others, "reward_funcs", "reward_processing_classes")
        super().__init__(
            model,
            args,
            processing_class,
            train_dataset,
            eval_dataset,
            callbacks,
            quantization_config,
        )
        self._snapshot.arguments |= {
            "reward_funcs": reward_funcs,
            "reward_processing_classes": reward_processing_classes,
        }
        self._layout.check_generation("GRPO")
        generation = self.args.generation
        stop = stop_criterion(generation.stop_strings, self._tokenizer.loaded)
        size = len(self._tokenizer.loaded)
        if stray := [i for i in id_list(generation.eos_token_id) if not 0 <= i < size]:
            raise InputError(f"eos_token_id {stray[0]} is no token. Give ids from 0 to {size - 1}.")
        self._rewards = RewardFunctions(reward_funcs, reward_processing_classes)
        self._reward_columns = self._rewards.named_columns()
        self._output.other_inputs += inputs.reward_files(self._rewards.functions.values())
        self._read(
            train_dataset,
            eval_dataset,
            reward_names=self._rewards.names,
            batch_ranks=self._batch_ranks,
        )
        self._load(model, peft_config, self._train.stop_token_ids)
        self._rewards.load(self._dtype, self.model.native.device, self.args.chat_template_kwargs)
        self._make_sampling(self._rewards, generation.eos_token_id, should_stop=stop)

    def _review(self, data: prompts.EncodedPrompts, training: bool) -> None:
        self._rewards.check(data)

    def _run(self, run: engine.Trainer, display: ProgressDisplay) -> dict[str, float]:
        self._first_log = False
        return super()._run(run, display)

    def _on_step(self, step: int) -> None:
        super()._on_step(step)
        self._first_log |= step == 1  # A resumed run may have had gradients before.

    def _on_log(self, line: dict[str, float]) -> None:
        super()._on_log(line)
        if "loss" not in line or not self._first_log:
            return
        # The engine fails the run if this lasts to the end.
        self._first_log = False
        masked = self.args.mask_truncated_completions and line.get("completions/clipped_ratio") == 1
        if masked or line.get("frac_reward_zero_std") == 1:
            cause = ALL_MASKED if masked else ALL_ALIKE
            warn(f"the rewards gave no gradient up to step {line['step']:.0f}, as {cause}")


class GKDTrainer(SamplingTrainer):
    """Takes the arguments of TRL's GKDTrainer. The teacher may also be named in `args`."""

    CONFIG = GKDConfig
    args: GKDConfig

    def __init__(
        self,
        model: Any,
        teacher_model: Any = None,
        args: GKDConfig | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        peft_config: Any = None,
        callbacks: Any = None,
        quantization_config: Any = None,
        **others: Any,
    ) -> None:
        refuse_unsupported(others, "teacher_model")
        super().__init__(
            model,
            args,
            processing_class,
            train_dataset,
            eval_dataset,
            callbacks,
            quantization_config,
        )
        self._snapshot.arguments["teacher_model"] = teacher_model
        self._layout.check_generation("GKD")
        named = self.args.teacher_model_name_or_path
        if (teacher := teacher_model or named) is None:
            raise InputError("GKDTrainer needs a teacher_model, or teacher_model_name_or_path.")
        if named and str(teacher) != named:
            warn("no effect from teacher_model_name_or_path: teacher_model is given.")
        loading = LoadOptions(**self.args.teacher_model_init_kwargs or {})
        emit_notices(*loading.notices())
        if unused := loading.changed("dtype", "device"):
            note(f"no effect from the teacher's {', '.join(unused)}: it runs as the student does.")
        source = self._second_model(teacher, "teacher_model", model, loading.revision)
        source = source.with_options(loading)
        self._read(train_dataset, eval_dataset)
        self._load(model, peft_config, self._train.stop_token_ids)
        loaded = self._loader(teacher, source)()
        self._make_sampling(None, second=loaded, teacher=loaded)
