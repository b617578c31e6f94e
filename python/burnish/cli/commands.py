"""The table of commands. Each one's work is `run(args)` in a module of this package."""

from typing import Any, Literal, NamedTuple

from burnish.config import commands, diagnostics, weights
from burnish.config.base import CommandOptions
from burnish.config.declaration import config_class, override
from burnish.trainers.registry import METHODS

PLAN_SUMMARY = "Estimate a run's memory and time, and find its best parallel layout."
TRAIN_SUMMARY = "Run a PaddleFormers config, whose `stage` key selects the method."


class Command(NamedTuple):
    options: type[CommandOptions]
    module: str
    section: str  # of `burnish --help`

    @property
    def summary(self) -> str:
        return str(self.options.__doc__)


def _combine(*bases: type, **namespace: Any) -> type[CommandOptions]:
    name = "".join(base.__name__ for base in bases)
    return config_class()(type(name, bases, {"__module__": __name__, **namespace}))


def _inspect_options(command: type[CommandOptions]) -> type[CommandOptions]:
    """A training command's options, plus inspect's own."""
    own = commands.InspectCommand
    names = tuple(name for name, method in METHODS.items() if method.inspectable)
    return _combine(
        *((own,) if issubclass(own, command) else (command, own)),
        __doc__=own.__doc__,
        __annotations__={"method": Literal[names]},
        method=override(own.method),
    )


# `burnish inspect --method NAME` takes the options of that method.
INSPECT_OPTIONS = {
    name: _inspect_options(method.command) for name, method in METHODS.items() if method.inspectable
}

COMMANDS = {
    **{name: Command(method.command, "train", "Train") for name, method in METHODS.items()},
    "inspect": Command(INSPECT_OPTIONS["sft"], "inspect", "Prepare"),
    **{
        f"plan {name}": Command(
            _combine(diagnostics.ClusterOptions, method.command, __doc__=PLAN_SUMMARY),
            "plan",
            "Prepare",
        )
        for name, method in METHODS.items()
    },
    "doctor": Command(diagnostics.DoctorCommand, "doctor", "Prepare"),
    "models": Command(commands.ModelsCommand, "models", "Prepare"),
    "eval": Command(commands.EvalCommand, "evaluate", "Evaluate"),
    "generate": Command(commands.GenerateCommand, "generate", "Evaluate"),
    "chat": Command(commands.ChatCommand, "chat", "Evaluate"),
    "report": Command(diagnostics.ReportCommand, "report", "Evaluate"),
    "merge": Command(weights.MergeCommand, "merge", "Deploy"),
    "export": Command(weights.ExportCommand, "export", "Deploy"),
}
