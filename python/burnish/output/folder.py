"""Locks an output folder, and protects the inputs and users' own files inside it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from burnish._native import engine
from burnish.distributed.process_group import job
from burnish.errors import InputError
from burnish.output import inputs
from burnish.output.resume import RestartDetector, own_checkpoints, resumes_in_place
from burnish.run_files import RUN_RECORD, is_run_log
from burnish.tokenizer.files import CHAT_TEMPLATE_FILE


@contextmanager
def _broadcast_error(purpose: str) -> Iterator[None]:
    """A collective: all ranks raise rank 0's InputError, if it has one."""
    message = None
    try:
        yield
    except InputError as error:
        message = str(error)
    if message := job.all_gather(purpose, message)[0]:
        raise InputError(message)


@contextmanager
def lock_output_dir(folder: str) -> Iterator[None]:
    """A collective: rank 0 holds the lock for all ranks."""
    with ExitStack() as stack:
        with _broadcast_error("locking output_dir"):
            if job.is_main_process:
                stack.callback(engine.FolderLock(folder).release)
        yield


def _reject_foreign(paths: Sequence[Path], option: str) -> None:
    if paths:
        raise InputError(
            f"{', '.join(map(str, paths))} would be replaced or removed, and Burnish did not write "
            f"{'them' if paths[1:] else 'it'} for this model. Move {'them' if paths[1:] else 'it'}"
            f", choose another folder, or set {option}."
        )


def _replaced_by_model(
    folder: Path, files: Mapping[str, bytes], model: Any
) -> tuple[list[str], list[str]]:
    """The files that a save replaces: a model or adapter of the same kind, and all others."""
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
    model: Any,
    folder: Path,
    files: Mapping[str, bytes],
    overwrite: bool,
    extra_inputs: Iterable[Path],
) -> None:
    """For `save_pretrained`. `files` go beside the weights. `extra_inputs` are protected too."""
    is_own = folder in model.saved_folders
    same_kind, others = _replaced_by_model(folder, files, model)
    own_inputs = inputs.model_files(model.source, model.saved_folders)
    inputs.check_not_overwritten(
        [*own_inputs, *extra_inputs], (folder / name for name in same_kind + others)
    )
    engine.check_output_dir(str(folder), overwrite or is_own, False)
    if not overwrite:
        foreign = [folder / name for name in others if not (is_own and name in files)]
        _reject_foreign(foreign, "overwrite (in a trainer's args, overwrite_output_dir)")


def _same_config(first: Path, second: Path) -> bool:
    """Ignores the dtype."""

    def read(path: Path) -> Any:
        return json.loads(
            path.read_bytes(),
            object_pairs_hook=lambda pairs: {k: v for k, v in pairs if not k.endswith("dtype")},
        )

    with suppress(OSError, RecursionError, ValueError):
        return bool(read(first) == read(second))
    return False


class OutputDir:
    """A trainer's output_dir, and the inputs that its runs must not overwrite."""

    def __init__(
        self, args: Any, train_dataset: Any, eval_dataset: Any, log_files: Sequence[str]
    ) -> None:
        """A collective. It takes no lock yet, since the trainer may be used only to evaluate."""
        self.args, self._method_logs = args, log_files
        self.restart = RestartDetector(args)
        self.other_inputs = inputs.dataset_files(train_dataset, training=True)
        self.other_inputs += inputs.dataset_files(eval_dataset, training=False)

    def inputs(self) -> list[Path]:
        """All inputs except the model's own files."""
        return inputs.option_files(self.args) + self.other_inputs

    def input_checkpoints(self, model: Any) -> list[int]:
        """The steps of the checkpoints here that contain an input, or a link to one."""
        if not (checkpoints := engine.checkpoints_in(self.args.folder)):
            return []
        files = self.inputs() + inputs.model_files(model.source, model.saved_folders)
        folders = {parent for file in files for parent in file.absolute().parents}
        resolved = {folder.resolve() for folder in folders}
        resolved |= {parent for file in files for parent in file.resolve().parents}
        return [step for step, path in checkpoints.items() if path.resolve() in resolved]

    @contextmanager
    def claim(self, model: Any, files: Mapping[str, bytes], resume: Any) -> Iterator[None]:
        """A collective: locks and checks the folder for a run that saves `files` beside a model."""
        with lock_output_dir(self.args.folder):
            with _broadcast_error("checking the files in output_dir"):
                if job.is_main_process:
                    self._prepare(model, files, resume)
            self.restart.record(self.args.folder)
            yield

    def _prepare(self, model: Any, files: Mapping[str, bytes], resume: Any) -> None:
        args, folder = self.args, Path(self.args.folder)
        in_place = resumes_in_place(args, resume)
        if args.overwrite_output_dir and not in_place and (steps := self.input_checkpoints(model)):
            raise InputError(
                f"{engine.checkpoints_in(args.folder)[steps[0]]} holds an input, and would be "
                f"removed by a new run in {folder}. Choose another output_dir."
            )
        logs = [path for name in self._log_names() if (path := folder / name).exists()]
        traces = list(folder.glob("burnish_trace*.json")) if args.profile else []
        same_kind, others = _replaced_by_model(folder, files, model)
        if replaced := [*logs, *traces, *(folder / name for name in same_kind + others)]:
            protected = self.inputs() + inputs.model_files(model.source, model.saved_folders)
            inputs.check_not_overwritten(protected, replaced)
        foreign_logs = [path for path in logs if not is_run_log(path)]
        if args.overwrite_output_dir:
            # Some logs are written in place, which would follow a link to another file.
            for path in foreign_logs + [trace for trace in traces if trace.is_symlink()]:
                path.unlink()
            return
        earlier = own_checkpoints(args) if in_place else []
        config = "adapter_config.json" if model.native.has_adapter else "config.json"
        # A run that finished earlier wrote the same files here as in its checkpoints.
        matching = [own for own in earlier if _same_config(own / config, folder / config)]
        foreign = [
            folder / name for name in others if not any((c / name).exists() for c in matching)
        ]
        foreign += [folder / name for name in same_kind if not matching]
        foreign += [trace for trace in traces if not (folder / RUN_RECORD).exists()]
        _reject_foreign(foreign_logs + foreign, "overwrite_output_dir")

    def _log_names(self) -> list[str]:
        trackers = set(self.args.trackers)
        ids = [f"{name}_run_id.txt" for name in ("wandb", "mlflow") if trackers & {name, "all"}]
        return ["metrics.jsonl", RUN_RECORD, *ids, *self._method_logs]
