"""What every training method shares: checks, loading, running the engine's loop, and saving."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from burnish._native import engine
from burnish.config import launcher_env
from burnish.config.compat.accelerate import apply_accelerate
from burnish.config.compat.deepspeed import apply_deepspeed
from burnish.config.inference import LoadOptions
from burnish.config.quantization import format_from_bnb_config, merge_formats
from burnish.config.training import PretrainConfig, TrainingConfig
from burnish.console import clear_warnings, emit_notices, info, note, warn, warning_summary
from burnish.data.settings import lazy_tokenizer, open_cache
from burnish.devices import print_device_summary
from burnish.distributed.process_group import job
from burnish.distributed.signals import stop_requests
from burnish.errors import InputError, RunError
from burnish.hub import ModelSource
from burnish.logging import run_record
from burnish.logging.profiling import Profile
from burnish.logging.progress import ProgressDisplay, print_plan
from burnish.logging.trackers import TrackerGroup, chosen_trackers
from burnish.models.adapter_check import check_same_adapter
from burnish.models.auto import AutoModelForCausalLM
from burnish.models.generation import stop_tokens
from burnish.models.peft_config import adapter_json, check_trainable
from burnish.models.processor import is_processor, make_vision_processor, tokenizer_of
from burnish.models.saving import SaveTarget
from burnish.output import resume as resuming
from burnish.output import run_options
from burnish.output.folder import OutputDir
from burnish.tokenizer.auto import check_replacement_tokenizer, find_tokenizer
from burnish.trainers import overrides
from burnish.trainers.arguments import find_source, has_eval_data, set_pad_token
from burnish.trainers.callbacks import CallbackHandler, TrainerState
from burnish.trainers.mutation import RunWatch, Snapshot


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, float]


class Trainer(ABC):
    """A method prepares its data after `__init__`, and only then calls `_load`."""

    CONFIG: ClassVar[type[TrainingConfig]]
    SETTLES_BATCH_LATE = True  # so that train()'s own argument can decide an update's rows
    model: AutoModelForCausalLM
    _train: Any  # its examples
    _reports: TrackerGroup | None = None  # during a run

    def __init__(
        self,
        model: Any,
        args: Any,
        processing_class: Any,
        train_dataset: Any,
        eval_dataset: Any,
        callbacks: Any = None,
        quantization_config: Any = None,
    ) -> None:
        args = self.CONFIG() if args is None else args
        if not isinstance(args, self.CONFIG):
            raise InputError(f"args must be a burnish.{self.CONFIG.__name__}, not a {type(args)}.")
        clear_warnings()
        args.finalize()
        self.args = args
        overrides.refuse_overrides(self, vars(self))  # Attributes wait for train().
        if train_dataset is None:
            raise InputError(f"{type(self).__name__} needs a train_dataset.")
        self._snapshot = Snapshot(
            train_dataset=train_dataset, eval_dataset=eval_dataset, callbacks=callbacks
        )
        self._has_eval_dataset = has_eval_data(args, eval_dataset)
        notices = apply_accelerate(args) + apply_deepspeed(args)
        self._dtype = args.compute_dtype
        loading = LoadOptions(**args.model_init_kwargs or {})
        self._mtp = loading.mtp or getattr(args, "mtp_loss_scaling_factor", 0) > 0
        device = loading.device if args.device == "auto" else args.device
        launcher_env.require_rendezvous()
        if args.num_processes > 1 and not launcher_env.is_launched():
            raise InputError(
                "num_processes starts the ranks of a command. Start a script with `torchrun "
                f"--nproc-per-node {args.num_processes}`."
            )
        self._device = job.join(
            args, device, args.use_cpu, args.device_plugin or loading.device_plugin
        )
        args.check_device(self._device)
        note(*notices)
        emit_notices(*args.notices(), *loading.notices())
        self.state = TrainerState(
            is_world_process_zero=job.is_main_process,
            is_local_process_zero=job.place.local_rank == 0,
        )
        self._callbacks = CallbackHandler(callbacks, args, self.state)
        chosen_trackers(args)
        self._layout = job.layout(args)
        self._output = OutputDir(args, train_dataset, eval_dataset)
        self._resume = "auto" if self._output.start.is_restart else args.resume_from_checkpoint
        self._batch_ranks = resuming.batch_ranks(args, self._resume, self._layout.data)
        self._layout.check_optimizer(self._options(None))
        engine.learning_rates(self._options(None), 0)  # Checks every range, and computes nothing.
        # Whether the folder's contents may be replaced depends on the argument of train().
        engine.check_output_dir(args.folder, True, False)
        self._rounding = args.qat_settings
        held = merge_formats(
            args.quantization_format(),
            loading.quantization_format(),
            format_from_bnb_config(quantization_config),
        )
        self._source = self._find(model, loading.revision)
        if not isinstance(model, AutoModelForCausalLM):
            self._source = self._source.with_options(args).with_options(loading).quantized(held)
        elif held and held != self._source.quantization:
            raise InputError(
                "the model is loaded already. Give its quantisation to from_pretrained."
            )
        if self._layout.is_model_parallel:
            self._layout.check_model(json.dumps(self._source.config))
        self._mesh = job.mesh(args, self._device)
        if isinstance(model, AutoModelForCausalLM):
            asked = device != "auto" or args.use_cpu
            if asked and model.device.type != self._device.partition(":")[0]:
                raise InputError(
                    f"the model is on {model.device}. Load it with device={self._device!r}."
                )
        if loading.dtype:
            note("no effect from dtype in model_init_kwargs: weights train in float32.")
        self._cache = open_cache(args)
        self._brings_tokenizer = processing_class is not None
        self._viewer = make_vision_processor(self._source, args, processing_class)
        self._processor = processing_class if is_processor(processing_class) else None
        if any(self._frozen) and not self._viewer:
            raise InputError("the model reads only text. Leave out the freeze options.")
        if self._brings_tokenizer and args.tokenizer_name_or_path:
            raise InputError(
                "there is both a processing_class and tokenizer_name_or_path. Keep one."
            )
        given = tokenizer_of(processing_class)
        self._tokenizer = lazy_tokenizer(
            find_tokenizer(self._source, args) if given is None else given, args, self._cache
        )
        if self._brings_tokenizer or args.tokenizer_name_or_path:
            argument = "processing_class" if self._brings_tokenizer else "tokenizer_name_or_path"
            relearns = isinstance(args, PretrainConfig)
            check_replacement_tokenizer(self._tokenizer.loaded, self._source, argument, relearns)
        if args.pad_token is not None:
            set_pad_token(self._tokenizer.expose(), args.pad_token)
        if self._resume or not args.overwrite_output_dir:
            self._tokenizer.restore_template_date(resuming.checkpoints(args, self._resume))
        now = job.exchange("reading the clock", self._tokenizer.now.isoformat())[0]
        self._tokenizer.now = datetime.fromisoformat(now)
        if self._brings_tokenizer:
            self._snapshot.keep_tokenizer(self._tokenizer.loaded)
        self._snapshot.keep_options(args.frozen_options())

    @abstractmethod
    def _start(self, options: str, files: Mapping[str, bytes]) -> engine.Trainer: ...

    @abstractmethod
    def _evaluate(self, eval_dataset: Any) -> dict[str, float]: ...

    def _find(self, model: Any, revision: str | None) -> ModelSource:
        return find_source(model, "model", revision)

    def _adjust(self, model: AutoModelForCausalLM, adapted: bool) -> list[int]:
        """Comes before an adapter is added, and returns the tokens that are new to the model."""
        return []

    @property
    def processing_class(self) -> Any:
        """The tokenizer, or the processor that was given."""
        tokenizer = self._tokenizer.expose()
        self._snapshot.keep_tokenizer(tokenizer)
        return tokenizer if self._processor is None else self._processor

    @processing_class.setter
    def processing_class(self, tokenizer: Any) -> None:
        self._snapshot.keep_tokenizer(self._tokenizer.loaded)
        self._tokenizer.expose(tokenizer_of(tokenizer))

    @property
    def _frozen(self) -> tuple[bool, bool, bool]:
        args = self.args
        return args.freeze_vision_tower, args.freeze_projector, args.freeze_language_model

    def _files(self) -> dict[str, bytes]:
        """Of the tokenizer, and of any processor."""
        model_type = None if self.model.native.has_adapter else self.model.config.model_type
        return (self._viewer.files if self._viewer else {}) | self._tokenizer.files(model_type)

    def add_callback(self, callback: Any) -> None:
        self._callbacks.add(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self._callbacks.pop(callback)

    remove_callback = pop_callback

    def _options(self, resume: bool | str | Path | None, **more: Any) -> str:
        start = "true" if resume is True else str(Path(resume).expanduser()) if resume else None
        own = {"resume_from_checkpoint": start, "batch_ranks": self._batch_ranks}
        return json.dumps(self.args.for_engine() | own | more)

    def _is_adapted(self, model: Any) -> bool:
        is_object = isinstance(model, AutoModelForCausalLM)
        return bool(model.native.has_adapter if is_object else self._source.adapter)

    def _load(self, model: Any, peft_config: Any, stop_ids: Sequence[int]) -> None:
        """Reads the weights and adds the adapter. `stop_ids` end the answers that are trained."""
        adapter = None if peft_config is None else adapter_json(peft_config, self._source)
        self._adapter = adapter
        check_trainable(self._source)
        if adapter and self._is_adapted(model):
            check_same_adapter(self._source, peft_config, self._frozen)
        if self._source.quantization and not adapter and not self._is_adapted(model):
            raise InputError(
                "a quantised base is frozen, so it needs an adapter to train. Set use_peft, or "
                "give a peft_config."
            )
        if isinstance(model, AutoModelForCausalLM):
            exact = adapter is None or model.native.dtype != self._dtype
            model.native = model.saver.before_modifying(model.native, exact)
            model.native.set_dtype(self._dtype)
            model.native = model.native.on_mesh(self._mesh)
        else:
            exact = adapter is None and self._source.adapter is None
            model = AutoModelForCausalLM(
                self._source, self._dtype, self._device, exact, self._mesh, self._mtp
            )
        model.native.freeze(*self._frozen)
        new_tokens = self._adjust(model, bool(adapter) or model.native.has_adapter)
        if adapter and model.native.has_adapter:
            note("the model is an adapter with these settings, so it is trained further.")
        elif adapter:
            model.native.add_adapter(adapter, self.args.seed, new_tokens)
        model.native.set_fake_quant(*self._rounding)
        if model.native.has_adapter and (untrained := model.native.untrained_tokens(stop_ids)):
            names = ", ".join(self._tokenizer.loaded.convert_ids_to_tokens(untrained))
            is_tied = engine.model_info(model.native.config_json)["tied_head"]
            rows = untrained if is_tied else {"embed_tokens": untrained, "lm_head": untrained}
            raise InputError(
                f"the model was never trained to write {names}, and LoRA leaves that output row "
                "frozen, so it could not learn to stop. Train the row with "
                f"`--adapter_config '{json.dumps({'trainable_token_indices': rows})}'`, or choose "
                "an eos_token that the model knows, with a chat template that uses it."
            )
        known = getattr(model.generation_config, "eos_token_id", None)
        ends = stop_tokens(list(stop_ids), self._tokenizer.id_of("eos"), known)
        model.generation_config.eos_token_id = ends
        model.saver.before_training(model.native, self.args.dtype)
        self.model = model
        self._snapshot.arguments |= {"model": model, "peft_config": peft_config}
        print_device_summary(model.native)
        if self._mesh:
            info(f"ranks: {job.place.world_size}, as {self._layout}")
        trained, total = model.num_parameters(only_trainable=True), model.num_parameters()
        info(f"model: {model.config.model_type}, training {trained:,} of {total:,} parameters")
        self._call_back("on_init_end")

    def _call_back(self, event: str, **given: Any) -> None:
        if self._callbacks.all:
            absent = dict.fromkeys(
                ("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")
            )
            self._callbacks.extras = {
                "model": self.model,
                "processing_class": self._tokenizer.loaded,
                **absent,
            }
            self._callbacks.call(event, **given)

    def train(self, resume_from_checkpoint: bool | str | Path | None = None) -> TrainOutput:
        """Trains, and saves the result in `output_dir`. Raises RunError if a signal stops it."""
        with warning_summary():
            return self._train_and_save(resume_from_checkpoint)

    def _train_and_save(self, resume: bool | str | Path | None) -> TrainOutput:
        self._snapshot.check(self)
        self._snapshot.check_tokenizer(self._tokenizer)
        args = self._callbacks.args = self._output.args = self.args
        resume = args.resume_from_checkpoint if resume is None else resume
        resume = "auto" if self._output.start.is_restart else resume
        if resume != self._resume and self.SETTLES_BATCH_LATE:
            self._batch_ranks = resuming.batch_ranks(args, resume, self._layout.data)
        folder, kept = Path(args.folder).resolve(), self._output.input_checkpoints(self.model)
        save_dtype = self.model.saver.dtype(self.model.native)
        options = self._options(resume, save_dtype=save_dtype, input_checkpoints=kept)
        files = self.model.prepare_save(self._files())
        run = self._start(options, files)
        plan = run.plan
        self.state.max_steps = plan["total_steps"]
        print_plan(plan)
        with self._output.claim(self.model, files, resume):
            result = self._run(
                run,
                ProgressDisplay(
                    plan["total_steps"], bool(args.disable_tqdm) or not job.is_main_process
                ),
            )
            step = self._conclude(result)
            shard_bytes = engine.parse_size("max_shard_size", str(args.max_shard_size))
            output = SaveTarget(folder, files, shard_bytes)
            with stop_requests():  # A signal must not leave a lossy model in place of a wider one.
                self.model.saver.finish(self.model.native, output, save_dtype)
        self.model.saved_folders.add(folder)
        if not self.model.native.has_adapter:
            self.model.source = ModelSource.find(
                folder
            )  # The base of any adapter that is added later.
        info(f"saved: {args.folder}")
        self._call_back("on_train_end")
        return TrainOutput(step, result["train_loss"], result)

    def _conclude(self, result: dict[str, float]) -> int:
        """Puts a run's result in the state, and returns its last step."""
        step = self.state.global_step = int(result["global_step"])
        for name in ("best_metric", "best_global_step", "best_model_checkpoint"):
            setattr(self.state, name, result.get(name))
        if not result.pop("finished"):
            raise RunError(
                f"stopped at step {step}, with a checkpoint in {self.args.folder}. To go on, run "
                "again with `--resume_from_checkpoint true`, or call "
                "train(resume_from_checkpoint=True)."
            )
        self.state.log_history.append(result | {"step": step})
        info(f"done: step {step:,}, with a mean loss of {result['train_loss']:.4g}")
        return step

    def _on_step(self, step: int) -> None:
        self.state.global_step = step

    def _on_log(self, line: dict[str, float]) -> None:
        self._tell(
            {name: value for name, value in line.items() if name != "step"}, "loss" not in line
        )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds a line to `state.log_history`, and gives it to the trackers and to on_log."""
        line = {"step": self.state.global_step} | logs
        self.state.log_history.append(line)
        if self._reports:
            self._reports.log(line)
        self._call_back("on_log", logs=logs)

    def _tell(self, metrics: dict[str, float], evaluation: bool) -> None:
        best = f"eval_{(self.args.metric_for_best_model or 'loss').removeprefix('eval_')}"
        measured = repr(metrics.get(best))
        self.log(metrics)
        if evaluation:
            self._call_back("on_evaluate", metrics=metrics)
        if self._reports and self.args.tracks_best_model and repr(metrics.get(best)) != measured:
            raise InputError(
                f"a callback or log() changed {best}, but the engine has chosen the best "
                "checkpoint by its own value. Save your best model from on_evaluate instead."
            )

    def _run(self, run: engine.Trainer, display: ProgressDisplay) -> dict[str, float]:
        def on_start(progress: dict[str, Any]) -> None:
            vars(self.state).update(progress)
            if job.is_main_process:
                run_record.write(self, self._source, self._adapter, self._train.dataset, run.plan)
            reports.begin(self.state.global_step)
            profile.begin(run.plan["total_steps"] - self.state.global_step)
            callbacks.reset()
            self._call_back("on_train_begin")

        def on_step(step: dict[str, float]) -> bool:
            profile.step()
            callbacks.after_optimizer_step()
            self.state.epoch = step["epoch"]
            self._on_step(int(step["step"]))
            display.on_step(step)
            return not signals and not (callbacks.all and watch.sees_change())

        def on_log(line: dict[str, float]) -> None:
            display.on_log(line)
            self._on_log(line)

        callbacks, result = self._callbacks, {}
        watch = RunWatch(self, self._snapshot)
        steer = callbacks.steer if callbacks.all else None
        on_save = (lambda _: self._call_back("on_save")) if callbacks.want("on_save") else None
        reports = self._reports = TrackerGroup(self.args, job.is_main_process)
        profile = Profile(self.args, self._device)
        try:
            with stop_requests() as signals, nullcontext() if display.bar.disable else display.bar:
                result = run.train(
                    on_step, on_log, note, lambda: bool(signals), on_start, steer, on_save, warn
                )
        finally:
            profile.end()
            self._reports = None
            reports.end(succeeded=bool(result) and not watch.error)
        if watch.error:
            raise InputError(
                f"{watch.error} The run stopped at step {self.state.global_step}, with a "
                f"checkpoint in {self.args.folder}."
            )
        return result

    def evaluate(
        self, eval_dataset: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """`eval_loss` and the other metrics, on `eval_dataset` or else the trainer's own."""
        if eval_dataset is None and not self._has_eval_dataset:
            raise InputError("evaluate needs an eval_dataset, given to it or to the trainer.")
        self._snapshot.check(self)
        figures = self._evaluate(eval_dataset)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self._tell(metrics, evaluation=True)
        return metrics

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Writes the model or adapter with its tokenizer. train() has already done so once."""
        folder = Path(output_dir or self.args.folder).expanduser()
        has_record = (
            folder / run_record.FILE
        ).exists() and folder.resolve() in self.model.saved_folders
        self.model.save_pretrained(
            folder,
            overwrite=self.args.overwrite_output_dir,
            files=self._files()
            | ({} if has_record else run_options.eval_options_for_trainer(self)),
            inputs=self._output.inputs(),
            max_shard_size=self.args.max_shard_size,
        )
