"""Python callbacks, in the form that transformers' Trainer takes them."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from burnish.config.training import TrainingConfig
from burnish.console import note
from burnish.errors import InputError

EVENTS = (
    *("on_init_end", "on_train_begin", "on_epoch_begin", "on_step_begin", "on_optimizer_step"),
    *("on_step_end", "on_epoch_end", "on_log", "on_evaluate", "on_save", "on_train_end"),
)
# The run's own count and length, which transformers' loop reads back from the state.
_READ_ONLY = ("global_step", "max_steps")
Duties = tuple[bool, bool, bool, bool]


@dataclass
class TrainerState:
    global_step: int = 0
    max_steps: int = 0
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    log_history: list[dict[str, float]] = field(default_factory=list)
    epoch: float = 0.0
    num_input_tokens_seen: int = 0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass
class TrainerControl:
    """What happens after this update. A callback may change it."""

    should_log: bool = False
    should_evaluate: bool = False
    should_save: bool = False
    should_training_stop: bool = False
    should_epoch_stop: bool = False


class TrainerCallback:
    """A base for callbacks, which need none: any object with some of the `EVENTS` will do.

    Each is called as `on_log(args, state, control, **kwargs)`.
    """


def _handles(callback: Any, event: str) -> bool:
    method = getattr(callback, event, None)
    return callable(method) and not getattr(method, "__qualname__", "").startswith(
        "TrainerCallback."
    )


class CallbackHandler:
    def __init__(
        self, given: Iterable[Any] | None, args: TrainingConfig, state: TrainerState
    ) -> None:
        self.all: list[Any] = []
        self.args, self.state, self.control = args, state, TrainerControl()
        self.extras: dict[str, Any] = {}  # keywords of every call
        self._epochs_ended, self._epoch_is_new = 0, False
        self._held = [False] * 3
        if not isinstance(given, Iterable | None):
            raise InputError("callbacks must be a list. Put the callback in one.")
        for callback in given or ():
            self.add(callback)

    def add(self, callback: Any) -> None:
        callback = callback() if isinstance(callback, type) else callback
        name = type(callback).__name__
        accumulates = self.args.gradient_accumulation_steps > 1
        for event in ["on_pre_optimizer_step"] + ["on_substep_end"] * accumulates:
            if _handles(callback, event):
                raise InputError(
                    f"the callback {name} has {event}, but the backward pass and the optimizer "
                    "step run in the engine with no event between them. Use on_step_begin or "
                    "on_step_end. on_log gets grad_norm, and max_grad_norm clips it."
                )
        if _handles(callback, "on_prediction_step"):
            note(f"{name}'s on_prediction_step is not called: an evaluation is one engine call.")
        elif not any(_handles(callback, event) for event in EVENTS):
            raise InputError(f"the callback {name} has none of {', '.join(EVENTS)}. Define one.")
        self.all.append(callback)

    def pop(self, callback: Any) -> Any:
        """Takes an object or a class."""
        for i, own in enumerate(self.all):
            if own is callback or (isinstance(callback, type) and isinstance(own, callback)):
                return self.all.pop(i)
        return None

    def want(self, event: str) -> bool:
        return any(_handles(callback, event) for callback in self.all)

    def call(self, event: str, **given: Any) -> None:
        for callback in [callback for callback in self.all if _handles(callback, event)]:
            args = self._settled_args()
            before = self._watched(args)
            result = getattr(callback, event)(
                args, self.state, self.control, **self.extras, **given
            )
            if changed := [k for k, value in self._watched(args).items() if value != before[k]]:
                raise InputError(
                    f"{type(callback).__name__}.{event} changed {changed[0]}, which is fixed for "
                    "the run. Set it in the config, or steer the run through `control`."
                )
            if hasattr(result, "should_training_stop"):
                self.control = result

    def _watched(self, args: TrainingConfig) -> dict[str, Any]:
        options = {f"args.{name}": value for name, value in args.to_dict().items()}
        return options | {f"state.{name}": getattr(self.state, name) for name in _READ_ONLY}

    def _settled_args(self) -> TrainingConfig:
        """With the defaults that transformers fills in, and that its callbacks read."""
        args = copy(self.args)
        if args.load_best_model_at_end or args.save_strategy == "best":
            args.metric_for_best_model = args.metric_for_best_model or "loss"
        if args.metric_for_best_model and args.greater_is_better is None:
            args.greater_is_better = not args.metric_for_best_model.endswith("loss")
        return args

    def reset(self) -> None:
        """Comes at the start of a run."""
        self.control = TrainerControl()
        self._epochs_ended, self._epoch_is_new = int(self.state.epoch), True

    def after_optimizer_step(self) -> None:
        """Comes while the state is still that of the step before, as in transformers."""
        self.call("on_optimizer_step")

    def _set(self, duties: Iterable[bool]) -> None:
        self.control.should_log, self.control.should_evaluate, self.control.should_save = duties

    def steer(self, moment: str, progress: dict[str, Any], duties: Duties) -> Duties:
        """The engine's `steer`. What is due each epoch waits for on_epoch_end."""
        vars(self.state).update(progress)
        args, state = self.args, self.state
        if moment == "beginning":
            if self._epoch_is_new:
                self._epoch_is_new = False
                self.call("on_epoch_begin")
            self._set([False] * 3)
            self.call("on_step_begin")
        elif moment == "updated":
            own = self.control.should_log, self.control.should_evaluate, self.control.should_save
            strategies = args.logging_strategy, args.eval_strategy, args.save_strategy
            pairs = list(zip(duties, strategies, strict=False))
            self._held = [due and strategy == "epoch" for due, strategy in pairs]
            stepwise = (due and strategy != "epoch" for due, strategy in pairs)
            self._set(map(any, zip(own, stepwise, strict=True)))
            self.call("on_step_end")
        elif moment == "settled":
            self._set(self._held)
            stops = duties[3] or self.control.should_training_stop
            if (
                stops
                or state.global_step == state.max_steps
                or state.epoch >= self._epochs_ended + 1
            ):
                self._epochs_ended, self._epoch_is_new = int(state.epoch), True
                self.call("on_epoch_end")
        control = self.control
        if control.should_epoch_stop and not control.should_training_stop:
            raise InputError(
                "a callback set should_epoch_stop, but epochs are always whole. Set "
                "should_training_stop."
            )
        stop = duties[3] or bool(control.should_training_stop)
        return (
            bool(control.should_log),
            bool(control.should_evaluate),
            bool(control.should_save),
            stop,
        )
