"""The entry point. Torch and a command's module are imported only once its options are valid."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from importlib import import_module

from burnish._threads import import_torch
from burnish.cli.commands import COMMANDS
from burnish.cli.parser import parse
from burnish.config import launcher_env
from burnish.config.compat.accelerate import apply_accelerate
from burnish.console import command_summary, info, safe_streams, set_quiet
from burnish.distributed.launch import STORE_FILE_ENV, exit_with_launcher, launch
from burnish.errors import BurnishError, InputError
from burnish.output import inputs
from burnish.trainers.registry import METHODS


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 2 for bad input or options, and 1 for a failure while running."""
    try:
        with safe_streams(), command_summary():
            return _run(sys.argv[1:] if argv is None else argv)
    except (BurnishError, OSError, ImportError, MemoryError, KeyboardInterrupt) as error:
        message, status = str(error) or type(error).__name__, 1 + isinstance(error, InputError)
        if process_group := sys.modules.get("burnish.distributed.process_group"):
            message = process_group.job.report_failure(message, status)
        if message:
            info(f"error: {message}", always=True)
        return status


def _run(words: Sequence[str]) -> int:
    exit_with_launcher()
    # Notices from parsing are printed once: by the launcher, or else by rank 0.
    set_quiet(launcher_env.rank_info().rank > 0 or STORE_FILE_ENV in os.environ)
    command, options, as_json = parse(words)
    set_quiet(False)
    same_command = [sys.executable, "-m", "burnish", *words]
    if command in METHODS:
        launcher_env.require_rendezvous()
        apply_accelerate(options)
        if options.num_processes > 1 and not launcher_env.is_launched():
            return launch(same_command, options.num_processes)
    import_torch()
    module = import_module(f"burnish.cli.{COMMANDS[command].module}")
    if command == "doctor" and (count := module.ranks_for(options)):
        return launch(same_command, count)
    # With --json, stdout holds only the result, so other output goes to stderr.
    redirect = redirect_stdout(sys.stderr) if as_json else nullcontext()
    with redirect, inputs.track_command_files(words):
        result = module.run(options)
    if as_json and launcher_env.rank_info().rank == 0:
        print(json.dumps(result))
    return 0
