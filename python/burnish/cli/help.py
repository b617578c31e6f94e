"""Formats `--help` from the options' declarations."""

import json
import re
import shutil
import textwrap
from collections.abc import Iterable
from typing import Any

from burnish.cli.commands import COMMANDS, PLAN_SUMMARY, TRAIN_SUMMARY
from burnish.config.declaration import Declaration, by_group, declarations
from burnish.config.values import LIST_TYPES, union_members
from burnish.trainers.registry import METHODS

_METAVARS = {int: "INT", float: "FLOAT", dict: "JSON", list[int]: "INT", list[float]: "FLOAT"}
_JSON_ROW = ("--json", "Print the result as one JSON value")
_SYNTAX = (
    "A flag shown without a value is a boolean: --NAME or --NAME true turns it on, and --no_NAME "
    "turns it off. Dashes may replace underscores, and JSON may be written as key=value,key=value."
)
_COMPAT = (
    "Some options of other tools are accepted and ignored, or rejected with an alternative. "
    "docs/options.md lists them."
)


def _width() -> int:
    return max(min(shutil.get_terminal_size((100, 24)).columns, 120), 60)


def _wrap(text: str, indent: int = 0) -> str:
    margin = " " * indent
    return textwrap.fill(
        text,
        _width(),
        initial_indent=margin,
        subsequent_indent=margin,
        break_long_words=False,
        break_on_hyphens=False,
    ).replace("\N{NO-BREAK SPACE}", " ")


def _section(title: str, rows: Iterable[tuple[str, str]], column: int | None = None) -> str:
    """Two columns. A term that is too long for the first gets a line of its own."""
    column = column or _width() * 2 // 5
    lines = [f"{title}:"]
    for term, text in rows:
        term, wrapped = f"  {term}  ", _wrap(text, column)
        fits = len(term) <= column
        lines.append(term + wrapped[len(term) :] if fits else f"{term.rstrip()}\n{wrapped}")
    return "\n".join(lines)


def _examples(*commands: str) -> str:
    """Long ones are continued between flags, so that they can be pasted into a shell."""
    lines = ["Examples:" if len(commands) > 1 else "Example:"]
    for command in commands:
        first, *flags = re.split(r" (?=--)", f"  burnish {command}".rstrip())
        lines.append(first)
        for flag in flags:
            if len(f"{lines[-1]} {flag} \\") > _width():
                lines[-1] += " \\"
                lines.append("   ")
            lines[-1] += f" {flag}"
    return "\n".join(lines)


def _page(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def format_default(value: Any) -> str:
    """As it would be typed."""
    return value if isinstance(value, str) else json.dumps(value)


def _metavar(name: str, option: Declaration) -> str:
    members = [member for member in union_members(option.type) if member is not type(None)]
    if members == [bool]:
        return ""
    noun = name.rpartition("_")[2].upper()  # PATH for model_name_or_path
    metavar = "CHOICE" if option.choices else noun if str in members else None
    metavar = option.metavar or metavar or _METAVARS.get(members[0], noun)
    if bool in members:
        return f"[{metavar}]"
    return f"{metavar}..." if members[0] in LIST_TYPES else metavar


def _option_row(name: str, option: Declaration, is_required: bool) -> tuple[str, str]:
    text = option.help
    if option.choices:
        text += f" [choices: {', '.join(option.choices)}]"
    if is_required:
        text += " [required]"
    elif option.default is not None and option.default is not False:
        text += f" [default:\N{NO-BREAK SPACE}{format_default(option.default)}]"
    return f"--{name} {_metavar(name, option)}".rstrip(), text


def command_help(name: str, brief: bool) -> str:
    """`brief` omits all but the common options."""
    command = COMMANDS[name]
    config = command.options
    options = declarations(config)

    def rows(names: Iterable[str]) -> list[tuple[str, str]]:
        return [_option_row(key, options[key], key in config.REQUIRED) for key in names]

    arguments = [(metavar, options[key].help) for key, metavar in config.POSITIONAL.items()]
    flags = [key for key in options if key not in config.POSITIONAL]
    common = config.COMMON.split() or flags
    others = {key: options[key] for key in flags if key not in common}
    general = [("--config FILE", "YAML file of options; flags override it")] * bool(options)
    sections = [
        _section("Arguments", arguments) if arguments else "",
        _section("Common options" if others else "Options", [*rows(common), *general, _JSON_ROW]),
    ]
    if others and brief:
        sections.append(f"`burnish {name} --help` lists {len(others)} more options.")
    elif options:
        sections += [_section(title, rows(group)) for title, group in by_group(others).items()]
        sections += [_wrap(_SYNTAX), _wrap(_COMPAT) if config.COMPAT_OPTIONS else ""]
    return _page(
        " ".join(["usage: burnish", name, *config.POSITIONAL.values(), "[OPTIONS]"]),
        _wrap(command.summary),
        _examples(*(f"{name} {example}" for example in config.EXAMPLES or [""])),
        *sections,
    )


def main_help() -> str:
    sections: dict[str, dict[str, str]] = {}
    for name, command in COMMANDS.items():
        sections.setdefault(command.section, {})[name.split()[0]] = command.summary
    sections["Train"]["train"] = TRAIN_SUMMARY
    return _page(
        "usage: burnish COMMAND [OPTIONS]\n       burnish --version",
        "Fast, lean fine-tuning of language and vision-language models.",
        _examples(*(f"{name} {COMMANDS[name].options.EXAMPLES[0]}" for name in ("sft", "chat"))),
        *(_section(title, rows.items(), 16) for title, rows in sections.items()),
        _wrap("`burnish COMMAND -h` shows a command's common options, and `--help` all of them."),
    )


def plan_help() -> str:
    methods = [(name, COMMANDS[name].summary) for name in METHODS]
    return _page(
        "usage: burnish plan METHOD [OPTIONS]",
        _wrap(PLAN_SUMMARY),
        _examples(*(f"plan sft {example}" for example in COMMANDS["plan sft"].options.EXAMPLES)),
        _section("Methods", methods, 16),
        "`burnish plan METHOD --help` lists the options.",
    )


def train_help() -> str:
    arguments = [("FILE", "YAML or JSON config"), ("KEY=VALUE...", "Overrides of the file's keys")]
    others = "A Burnish or TRL config goes to its method instead: `burnish sft --config run.yaml`."
    return _page(
        "usage: burnish train FILE [KEY=VALUE...] [--json]",
        _wrap(f"{TRAIN_SUMMARY} {others}"),
        _examples("train run.yaml max_steps=100"),
        _section("Arguments", arguments, 16),
        _section("Options", [_JSON_ROW], 16),
    )
