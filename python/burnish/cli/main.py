"""Parses the command line and reports errors. A command's work is loaded only once it is valid."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import fields
from importlib import import_module
from itertools import takewhile
from typing import Any, NoReturn

from burnish._threads import import_torch
from burnish.config import commands, diagnostics, launcher_env, weights
from burnish.config.base import LocatedValues, Options, unknown_option_error
from burnish.config.compat.accelerate import apply_accelerate
from burnish.config.compat.paddleformers import Translation
from burnish.config.training import TrainingConfig
from burnish.config.values import BOOLEAN_WORDS, union_members
from burnish.config.yaml_reader import InvalidYaml, parse_yaml, read_config
from burnish.console import info, note, safe_streams, set_quiet, warn, warning_summary
from burnish.distributed.launch import STORE_FILE_ENV, exit_with_launcher, launch
from burnish.errors import BurnishError, InputError
from burnish.output import inputs
from burnish.redaction import safe_key_name, strip_quoted_input

MODEL_AND_DATA = ["model_name_or_path", "dataset_name"]
# Each command's options, and those that must be given. Its work is `burnish.commands.run_NAME`.
COMMANDS: dict[str, tuple[type[Options], list[str]]] = {
    "sft": (commands.SFTCommand, MODEL_AND_DATA),
    "pretrain": (commands.PretrainCommand, MODEL_AND_DATA),
    "dpo": (commands.DPOCommand, MODEL_AND_DATA),
    "kto": (commands.KTOCommand, MODEL_AND_DATA),
    "grpo": (commands.GRPOCommand, MODEL_AND_DATA),
    "gkd": (commands.GKDCommand, [*MODEL_AND_DATA, "teacher_model_name_or_path"]),
    "inspect": (commands.InspectCommand, MODEL_AND_DATA),
    "eval": (commands.EvalCommand, ["model_name_or_path"]),
    "generate": (commands.GenerateCommand, ["model_name_or_path", "prompt"]),
    "chat": (commands.ChatCommand, ["model_name_or_path"]),
    "merge": (weights.MergeCommand, []),
    "export": (weights.ExportCommand, ["model_name_or_path", "output_dir"]),
    "models": (commands.ModelsCommand, []),
    "doctor": (diagnostics.DoctorCommand, []),
    "report": (diagnostics.ReportCommand, []),
    **{f"plan {name}": (kind, ["model_name_or_path"]) for name, kind in diagnostics.PLANS.items()},
}
# Options that a command takes as bare words, in this order.
POSITIONAL = {
    "merge": {"recipe": "CONFIG.yaml", "output_dir": "OUT"},
    "report": {"runs": "RUN_DIR..."},
}

# A flag also wins over the keys of a config file that name the same data in another way.
REPLACES = {
    "dataset_name": ("datasets",),
    "datasets": ("dataset_name", "dataset_config"),
    "eval_dataset_name": ("eval_datasets",),
    "eval_datasets": ("eval_dataset_name",),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes the word that it refuses, which may be a misplaced secret.
        _, opening, choices = message.rpartition(" (choose from ")
        shown = strip_quoted_input(message) + (opening + choices if opening else "")
        raise InputError(f"{shown}. See `{self.prog} --help`.") from None


def make_parser() -> Parser:
    parser = Parser(prog="burnish", description="Fast, lean fine-tuning of language models.")
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    about = "Estimate a run's memory and time, and find its best layout."
    plan = subparsers.add_parser("plan", help=about, description=about)
    methods = plan.add_subparsers(dest="planned", metavar="METHOD", required=True)
    for name, (options, _) in COMMANDS.items():
        about = str(options.__doc__)
        sub = (methods if name.startswith("plan ") else subparsers).add_parser(
            name.removeprefix("plan "), help=about, description=about, allow_abbrev=False
        )
        start = " ".join(POSITIONAL.get(name, {}).values()) or "[--config FILE]"
        sub.usage = f"%(prog)s {start} [--json] [--OPTION VALUE ...]"
        sub.add_argument("--config", metavar="FILE", help="a YAML file of options; flags win")
        sub.add_argument("--json", action="store_true", help="print the result as one JSON value")
        add_flags(sub, options)
        if name == "inspect":
            for extra in (
                commands.InspectPretrainCommand.option_types().keys() - options.option_types()
            ):
                sub.add_argument(
                    f"--{extra}",
                    default=argparse.SUPPRESS,
                    help=argparse.SUPPRESS,
                    nargs="?",
                    const=True,
                )
    about = "Run a config of PaddleFormers, whose stage picks the method."
    sub = subparsers.add_parser("train", help=about, description=about, allow_abbrev=False)
    sub.add_argument("file", metavar="FILE", help="the YAML or JSON file")
    sub.add_argument("changes", nargs="*", metavar="KEY=VALUE", help="these win over the file")
    sub.add_argument("--json", action="store_true", help="print the result as one JSON value")
    return parser


def add_flags(parser: Parser, options: type[Options]) -> None:
    summaries = {
        entry.name: entry.metadata["summary"]
        + ("" if entry.default is None else f" (default: {json.dumps(entry.default)})")
        for entry in fields(options)
    }
    for name, declared in options.option_types().items():
        members = union_members(declared)
        flag: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
        shape: dict[str, Any] = {"metavar": "VALUE"}
        if bool in members:
            shape |= {"nargs": "?", "const": True}
        elif {list, list[float], list[int], list[Any]} & set(members) or declared is Any:
            shape["nargs"] = "*" if declared is Any else "+"
            if name in ("image", "prompt"):
                shape["action"] = "extend"
        parser.add_argument(
            f"--{name}", help=summaries.get(name, argparse.SUPPRESS), **flag, **shape
        )
        if bool in members:
            parser.add_argument(
                f"--no_{name}", action="store_false", help=argparse.SUPPRESS, **flag
            )


def respelt(kind: type[Options], given: LocatedValues) -> LocatedValues:
    values = kind.respell({name: value for name, (value, _) in given.items()})
    places = {kind.ALIASES.get(name, name): place for name, (_, place) in given.items()}
    return {name: (value, places[name]) for name, value in values.items()}


def read_paddle(file: str, changes: Sequence[str]) -> tuple[str, LocatedValues]:
    if not all(re.match(r"[\w-]+=", change) for change in changes):
        raise InputError(
            "each word after the file must be of the form key=value. Write it so, with no spaces."
        )
    given = read_config(file)
    for change in changes:
        key, _, text = change.removeprefix("--").partition("=")
        try:
            value, _ = parse_yaml(text, key)
        except InvalidYaml:
            value = text
        # A path or a name may look like a number or a date.
        is_plain = value is None or isinstance(value, bool | list | dict)
        given[key.replace("-", "_")] = (value if is_plain else text, "")
    translation = Translation(given, file)
    note(*translation.notices)
    warn(*translation.warnings)
    return translation.command, translation.options


def with_switches_set(words: list[str]) -> list[str]:
    """In `merge --cuda merge.yaml out`, the file is not the switch's value."""
    if not words or words[0] not in POSITIONAL:
        return words
    declared = COMMANDS[words[0]][0].option_types()
    switches = {f"--{name}" for name, kind in declared.items() if bool in union_members(kind)}
    return [
        f"{word}=true" if word in switches and after.lower() not in BOOLEAN_WORDS else word
        for word, after in zip(words, [*words[1:], ""], strict=True)
    ]


def refuse_unknown(
    kind: type[Options], given: LocatedValues, extra: Sequence[str], words: Sequence[str]
) -> None:
    """Names the unknown keys of the file and the unknown flags together, and none of the values."""
    known = kind.option_types()
    places = {name: place for name, (_, place) in given.items() if name not in known}
    places |= {word[2:].partition("=")[0]: "" for word in extra if word.startswith("--")}
    if places:
        raise unknown_option_error(places, [*known, "config", "json"], places)
    if extra:
        before = [word for word in takewhile(extra[0].__ne__, words) if word.startswith("--")]
        after = safe_key_name(before[-1].partition("=")[0]) if before else "the command"
        raise InputError(
            f"a word after {after} belongs to no option. Start an option with two dashes, and "
            "quote a value that has spaces."
        )


def parse(argv: Sequence[str]) -> tuple[str, Options, bool]:
    """The command, its options, and whether to print JSON."""
    parser = make_parser()
    words = [re.sub(r"(?<=^--)[\w-]+(?==|$)", lambda m: m[0].replace("-", "_"), w) for w in argv]
    if words[:1] == ["plan"] and words[1:2] and re.match("--(?!help)", words[1]):
        parser.error(
            f"name the method first, as in `burnish plan sft`: {', '.join(diagnostics.PLANS)}"
        )
    namespace, extra = parser.parse_known_args(with_switches_set(words))
    flags = vars(namespace)
    if flags.pop("version"):
        print(import_module("importlib.metadata").version("burnish"))
        parser.exit()
    if (command := flags.pop("command")) is None:
        parser.error(
            f"name a command: {', '.join(dict.fromkeys(n.split()[0] for n in COMMANDS))}, train"
        )
    command += f" {flags.pop('planned')}" if command == "plan" else ""
    as_json = flags.pop("json")
    if command == "train":
        command, given = read_paddle(flags["file"], [*flags["changes"], *extra])
        flags, extra = {}, []
    else:
        given = read_config(config) if (config := flags.pop("config")) else {}
    kind, required = COMMANDS[command]
    for name, shown in POSITIONAL.get(command, {}).items():
        if shown.endswith("...") and (bare := list(takewhile(lambda w: w[:1] != "-", extra))):
            flags[name], extra = bare, extra[len(bare) :]
        elif name not in flags and extra and not extra[0].startswith("-"):
            flags[name] = extra.pop(0)
        elif name not in flags | given and not extra:
            raise InputError(f"`burnish {command}` needs {shown}. See `burnish {command} --help`.")
    if command == "inspect" and "dataset_name" not in flags and extra and extra[0][:1] != "-":
        flags["dataset_name"] = extra.pop(0)
    for name, value in flags.items():
        if isinstance(value, list) and len(value) < 2:
            flags[name] = value[0] if value else True
    if command == "inspect" and flags.get("method", given.get("method", [""])[0]) == "pretrain":
        kind = commands.InspectPretrainCommand
    flagged = {name: (value, "") for name, value in flags.items()}
    refuse_unknown(kind, given | flagged, extra, words)
    for flag, replaced in REPLACES.items():
        if flags.get(flag):  # An empty one names no data.
            given = {name: entry for name, entry in given.items() if name not in replaced}
    given = respelt(kind, given) | respelt(kind, flagged)
    options, errors = kind(), []
    for name, (value, place) in given.items():
        try:
            setattr(options, name, value)
        except InputError as error:
            errors.append(f"{place}{error}")
    if errors:
        raise InputError("\n".join(errors))
    options.finalize()
    for name in required:
        if not getattr(options, name) and not (name == "dataset_name" and options.datasets):
            raise InputError(f"`burnish {command}` needs --{name}.")
    return command, options, as_json


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 2 for bad input or options, and 1 for a failure while running."""
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except (BurnishError, OSError, ImportError, MemoryError, KeyboardInterrupt) as error:
        message, status = str(error) or type(error).__name__, 1 + isinstance(error, InputError)
        if joined := sys.modules.get("burnish.distributed.process_group"):
            message = joined.job.report_failure(message, status)
        if message:
            info(f"error: {message}", always=True)
        return status


def _run(words: Sequence[str]) -> int:
    with safe_streams(), warning_summary():
        exit_with_launcher()
        set_quiet(
            launcher_env.rank_info().rank > 0 or STORE_FILE_ENV in os.environ
        )  # The launcher has said it.
        command, options, as_json = parse(words)
        set_quiet(False)
        command = command.split()[0]
        if isinstance(options, TrainingConfig) and command not in ("inspect", "plan"):
            launcher_env.require_rendezvous()
            apply_accelerate(options)
            if options.num_processes > 1 and not launcher_env.is_launched():
                return launch([sys.executable, "-m", "burnish", *words], options.num_processes)
        import_torch()
        if command == "doctor" and (
            count := import_module("burnish.cli.doctor").ranks_for(options)
        ):
            return launch([sys.executable, "-m", "burnish", *words], count)
        # Under --json, what a person would read goes to standard error.
        with (
            redirect_stdout(sys.stderr) if as_json else nullcontext(),
            inputs.track_command_files(words),
        ):
            result = getattr(import_module("burnish.cli.commands"), f"run_{command}")(options)
        if as_json and launcher_env.rank_info().rank == 0:
            print(json.dumps(result))
    return 0
