"""Locks an output folder, and refuses work that would replace an input or someone else's file."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from burnish._native import engine
from burnish.distributed.process_group import job
from burnish.errors import InputError
from burnish.logging import run_record
from burnish.output import inputs
from burnish.output import resume as resuming
from burnish.tokenizer.auto import CHAT_TEMPLATE_FILE

# How each file that a run keeps beside its model starts, if Burnish wrote it. A kill may have cut
# the first line short. None stands for a file that is Burnish's wherever a run's record is.
_LOG_STARTS = {
    "metrics.jsonl": rb'\{"step":\d+,(.*num_tokens":\d+,|.*\Z)',
    "completions.jsonl": rb'\{"step": \d+, "split": "(train|eval)", "row": ',
    "reference.cache": rb'(?s).{8}\{.*"log_probs"',
    run_record.FILE: rb'\{\s*"format_version"',
    "wandb_run_id.txt": None,
    "mlflow_run_id.txt": None,
}
_METHOD_LOGS = {
    **dict.fromkeys(("dpo", "kto"), ("reference.cache",)),
    **dict.fromkeys(("grpo", "gkd"), ("completions.jsonl",)),
}


@contextmanager
def _on_first_rank(purpose: str) -> Iterator[None]:
    """All ranks enter it, and all raise the first rank's InputError."""
    message = None
    try:
        yield
    except InputError as error:
        message = str(error)
    if message := job.exchange(purpose, message)[0]:
        raise InputError(message)


@contextmanager
def lock_output_dir(folder: str) -> Iterator[None]:
    """Every rank must enter it. The first holds the lock for all."""
    with ExitStack() as stack:
        with _on_first_rank("locking output_dir"):
            if job.is_main_process:
                stack.callback(engine.FolderLock(folder).release)
        yield


def _refuse_foreign(paths: Sequence[Path], option: str) -> None:
    if paths:
        raise InputError(
            f"{', '.join(map(str, paths))} would be replaced or removed, and Burnish did not write "
            f"{'them' if paths[1:] else 'it'} for this model. Move {'them' if paths[1:] else 'it'}"
            f", choose another folder, or set {option}."
        )


def _replaced_by_model(
    folder: Path, files: Mapping[str, bytes], model: Any
) -> tuple[list[str], list[str]]:
    """A config and weights of the model's own kind, and the other files."""
    is_adapter = model.native.has_adapter
    keeps_base = is_adapter and model.source.folder.resolve() == folder.resolve()
    same_kind, others = engine.replaced_files(folder, files, is_adapter, keeps_base)
    # transformers moves a template out of the config and into this file, so nothing is lost.
    with suppress(LookupError, OSError, TypeError, ValueError):
        template = json.loads(files["tokenizer_config.json"])["chat_template"]
        if (
            CHAT_TEMPLATE_FILE not in files
            and (folder / CHAT_TEMPLATE_FILE).read_text(encoding="utf-8") == template
        ):
            others.remove(CHAT_TEMPLATE_FILE)
    return same_kind, others


def check_save(
    model: Any, folder: Path, files: Mapping[str, bytes], overwrite: bool, read: Iterable[Path]
) -> None:
    """For `save_pretrained`. `files` go beside the weights, and `read` are further inputs."""
    is_own = folder in model.saved_folders
    same_kind, others = _replaced_by_model(folder, files, model)
    own_inputs = inputs.model_files(model.source, model.saved_folders)
    inputs.check_not_overwritten(
        [*own_inputs, *read], (folder / name for name in same_kind + others)
    )
    engine.check_output_dir(str(folder), overwrite or is_own, False)
    if not overwrite:
        foreign = [folder / name for name in others if not (is_own and name in files)]
        _refuse_foreign(foreign, "overwrite (in a trainer's args, overwrite_output_dir)")


def _is_own_log(path: Path) -> bool:
    if (start := _LOG_STARTS[path.name]) is None:
        return path.with_name(run_record.FILE).exists()
    with suppress(OSError), path.open("rb") as file:
        head = file.read(1 << 20)
        return not head or bool(re.match(start, head))
    return False


def _are_same_config(first: Path, second: Path) -> bool:
    """But for the type of the weights."""

    def read(path: Path) -> Any:
        return json.loads(
            path.read_bytes(),
            object_pairs_hook=lambda pairs: {k: v for k, v in pairs if not k.endswith("dtype")},
        )

    with suppress(OSError, RecursionError, ValueError):
        return bool(read(first) == read(second))
    return False


class OutputDir:
    """A trainer's output_dir, and the inputs that its runs must leave as they are."""

    def __init__(self, args: Any, train_dataset: Any, eval_dataset: Any) -> None:
        """Every rank must make one. It takes no lock, as a trainer may only evaluate."""
        self.args = args
        self.start = resuming.RestartDetector(args)
        self.other_inputs = inputs.dataset_files(train_dataset, True) + inputs.dataset_files(
            eval_dataset, False
        )

    def inputs(self) -> list[Path]:
        """All but the model's own files."""
        return inputs.option_files(self.args) + self.other_inputs

    def input_checkpoints(self, model: Any) -> list[int]:
        """The steps of the checkpoints here that hold an input, or that one is reached through."""
        if not (checkpoints := engine.checkpoints_in(self.args.folder)):
            return []
        files = self.inputs() + inputs.model_files(model.source, model.saved_folders)
        folders = {parent for file in files for parent in file.absolute().parents}
        places = {folder.resolve() for folder in folders}
        places |= {parent for file in files for parent in file.resolve().parents}
        return [step for step, path in checkpoints.items() if path.resolve() in places]

    @contextmanager
    def claim(self, model: Any, files: Mapping[str, bytes], resume: Any) -> Iterator[None]:
        """Holds the folder for a run, which saves `files` beside the model. For every rank."""
        with lock_output_dir(self.args.folder):
            with _on_first_rank("checking the files in output_dir"):
                if job.is_main_process:
                    self._make_room(model, files, resume)
            self.start.record(self.args.folder)
            yield

    def _make_room(self, model: Any, files: Mapping[str, bytes], resume: Any) -> None:
        args, folder = self.args, Path(self.args.folder)
        in_place = resuming.resumes_in_place(args, resume)
        if args.overwrite_output_dir and not in_place and (steps := self.input_checkpoints(model)):
            raise InputError(
                f"{engine.checkpoints_in(args.folder)[steps[0]]} holds an input, and would be "
                f"removed by a new run in {folder}. Choose another output_dir."
            )
        logs = [path for name in self._log_names() if (path := folder / name).exists()]
        traces = list(folder.glob("burnish_trace*.json")) if args.profile else []
        same_kind, others = _replaced_by_model(folder, files, model)
        if replaced := [*logs, *traces, *(folder / name for name in same_kind + others)]:
            read = self.inputs() + inputs.model_files(model.source, model.saved_folders)
            inputs.check_not_overwritten(read, replaced)
        foreign_logs = [path for path in logs if not _is_own_log(path)]
        if args.overwrite_output_dir:
            # Some logs are written in place, which would go through a link to another file.
            for path in foreign_logs + [trace for trace in traces if trace.is_symlink()]:
                path.unlink()
            return
        earlier = resuming.own_checkpoints(args) if in_place else []
        config = "adapter_config.json" if model.native.has_adapter else "config.json"
        # A run that has finished before wrote the same files here as in its checkpoints.
        alike = [own for own in earlier if _are_same_config(own / config, folder / config)]
        foreign = [folder / name for name in others if not any((c / name).exists() for c in alike)]
        foreign += [folder / name for name in same_kind if not alike]
        foreign += [trace for trace in traces if not (folder / run_record.FILE).exists()]
        _refuse_foreign(foreign_logs + foreign, "overwrite_output_dir")

    def _log_names(self) -> list[str]:
        trackers = set(self.args.trackers)
        ids = [f"{name}_run_id.txt" for name in ("wandb", "mlflow") if trackers & {name, "all"}]
        of_method = _METHOD_LOGS.get(getattr(self.args, "NAME", ""), ())
        return ["metrics.jsonl", run_record.FILE, *ids, *of_method]
