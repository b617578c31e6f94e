"""Loads transformers' tokenizers to match their published files, and serializes them again."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

from burnish.config.unsupported import NO_REMOTE_CODE
from burnish.console import note, warn
from burnish.errors import InputError
from burnish.hub import ModelSource, fetch, read_json
from burnish.tokenizer.backend import (
    fix_tekken_regex,
    match_special_tokens_anywhere,
    replace_backend,
    restore,
)
from burnish.tokenizer.files import (
    CHAT_TEMPLATE_FILE,
    GENERIC_CLASS,
    STAGES,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    VOCAB_FILES,
    Files,
    TokenizerState,
    chat_templates,
    parse_json,
    pipeline_stages,
    read_tokenizer_files,
    updated_files,
)

_SAMPLE = "Steps:\n\n1. Don't pay  1234 e\u0301cus, McCoy!"


@dataclass
class Origin:
    """The files that a tokenizer was loaded from, and its state just after loading."""

    files: Files
    state: TokenizerState
    model_type: str | None = None  # from the config.json beside them


_origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()


def origin_of(tokenizer: Any) -> Origin | None:
    return _origins.get(tokenizer)


class AutoTokenizer:
    @staticmethod
    def from_pretrained(name: str | Path, revision: str | None = None, **options: Any) -> Any:
        """transformers' tokenizer for a hub name, a model folder or an adapter folder."""
        return load_tokenizer(ModelSource.find(name, revision), **options)


def find_tokenizer(model: ModelSource, args: Any) -> ModelSource:
    if args.tokenizer_name_or_path:
        return ModelSource.find(args.tokenizer_name_or_path)
    if model.scratch_config and not model.folder_with(*VOCAB_FILES):
        raise InputError(
            f"{model.name} comes with no tokenizer. Name one with tokenizer_name_or_path."
        )
    return model


def _is_standard(tokenizer: Any) -> bool:
    """Whether it is one of transformers' own classes, backed by the tokenizers library."""
    is_builtin = type(tokenizer).__module__.startswith("transformers.")
    return is_builtin and hasattr(tokenizer, "backend_tokenizer")


def _read(folder: Path, files: Files, tokenizer_cls: Any = None, **options: Any) -> Any:
    """Loads the tokenizer with transformers, without restoring its backend."""
    import transformers

    # Without this key, transformers may pick mistral-common's tokenizer, which has no chat
    # template, or ask for a fix that is applied here.
    key = "fix_mistral_regex"
    default = (
        {} if key in options or key in parse_json(files, TOKENIZER_CONFIG_FILE) else {key: False}
    )
    try:
        tokenizer = (tokenizer_cls or transformers.AutoTokenizer).from_pretrained(
            folder, trust_remote_code=False, **default, **options
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(f"the tokenizer in {folder} cannot be loaded: {error}") from error
    if default:
        tokenizer.init_kwargs.pop(key, None)
    return tokenizer


def _use_processor_template(tokenizer: Any, files: Files, source: ModelSource) -> None:
    if (current := chat_templates(files, "vision_config" in source.config)) != chat_templates(
        files, False
    ):
        tokenizer.chat_template = current["default"] if current.keys() == {"default"} else current


def _restore_backend(reference: Any, folder: Path, files: Files, fix_regex: bool = True) -> bool:
    """For a tokenizer that was just loaded with no options. Returns whether the backend changed."""
    try:
        was_rebuilt = restore(reference, files)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(f"{folder / TOKENIZER_FILE} cannot be loaded: {error}") from error
    model_type = read_json(folder / "config.json").get("model_type")
    _origins[reference] = Origin(files, TokenizerState.of(reference), model_type)
    # Applied after the state is recorded, so that they count as changes and are saved.
    if was_rebuilt:
        match_special_tokens_anywhere(reference.backend_tokenizer)
    return (fix_regex and fix_tekken_regex(reference.backend_tokenizer, files)) or was_rebuilt


def load_tokenizer(source: ModelSource, **options: Any) -> Any:
    # Without this check, transformers would make up a tokenizer with an empty vocabulary.
    if (folder := source.folder_with(*VOCAB_FILES)) is None:
        raise InputError(
            f"{source.folder} has no tokenizer.json. Copy the tokenizer's files there."
        )
    files = read_tokenizer_files(folder)
    if options.pop("trust_remote_code", False):
        note(f"no effect from trust_remote_code: {NO_REMOTE_CODE}.")
    tokenizer = _read(folder, files, **options)
    if "chat_template" not in options:
        _use_processor_template(tokenizer, files, source)
    if options:
        restore_tokenizer(tokenizer, source)
    elif _is_standard(tokenizer):
        _restore_backend(tokenizer, folder, files)
    adapter_template = (
        source.adapter and source.adapter != folder and source.adapter / CHAT_TEMPLATE_FILE
    )
    if adapter_template and adapter_template.exists() and "chat_template" not in options:
        template, named = (
            read_template(adapter_template, "the adapter's template"),
            tokenizer.chat_template,
        )
        tokenizer.chat_template = (
            named | {"default": template} if isinstance(named, dict) else template
        )
    return tokenizer


def _source_of(tokenizer: Any) -> ModelSource | None:
    name = str(tokenizer.name_or_path)
    if name and (Path(name).is_dir() or not tokenizer.init_kwargs.get("is_local")):
        with suppress(InputError):
            return ModelSource(name, None, fetch(name), None)
    return None


def restore_tokenizer(tokenizer: Any, source: ModelSource | None = None) -> Any:
    """Restores the published pipeline in a tokenizer that transformers loaded and rebuilt.

    Any differences from a fresh load are the caller's own changes, and are kept.
    """
    if not _is_standard(tokenizer) or tokenizer in _origins:
        return tokenizer
    _origins[tokenizer] = Origin({}, TokenizerState())
    from_caller, source = source is None, source or _source_of(tokenizer)
    if source is None or (folder := source.folder_with(*VOCAB_FILES)) is None:
        return tokenizer
    try:
        files = read_tokenizer_files(folder)
        reference = _read(folder, files, type(tokenizer))
    except InputError:  # The folder has changed since loading, so use the object as it is.
        return tokenizer
    current, rebuilt = tokenizer.backend_tokenizer, reference.backend_tokenizer
    _use_processor_template(reference, files, source)
    given, fresh, fresh_model = (
        pipeline_stages(current),
        pipeline_stages(rebuilt),
        rebuilt.model.__getstate__(),
    )
    fix_regex = tokenizer.init_kwargs.get("fix_mistral_regex") is not False
    differs = _restore_backend(reference, folder, files, fix_regex)
    backend = reference.backend_tokenizer
    if (
        model := current.model.__getstate__()
    ) != fresh_model and model != backend.model.__getstate__():
        return tokenizer
    _origins[tokenizer] = _origins[reference]
    if not differs:
        return tokenizer
    sample = f"{_SAMPLE}{tokenizer.eos_token or ''}{_SAMPLE}"
    before, expected = (b.encode(sample, add_special_tokens=False).ids for b in (current, backend))
    target = pipeline_stages(backend)
    changed = [name for name in STAGES if given[name] not in (fresh[name], target[name])]
    if overridden := [n for n in changed if fresh[n] != target[n] and n in STAGES[:2]]:
        warn(
            f"the tokenizer's {overridden[0]} was changed, so it is used in place of the one in "
            f"{folder / TOKENIZER_FILE}. The model may not have been trained on the ids that it "
            "produces."
        )
    elif from_caller and before != expected:
        note(f"transformers had rebuilt the tokenizer. It now follows {folder / TOKENIZER_FILE}.")
    replace_backend(tokenizer, backend, changed)
    return tokenizer


def read_template(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"{what} cannot be read: {error}") from error


def check_added_tokens(tokenizer: Any) -> None:
    """A byte-level decoder reads an added token's characters as bytes, so `café` becomes `caf?`."""
    if (origin := _origins.get(tokenizer)) is None:
        return
    backend = tokenizer.backend_tokenizer
    for index, token in backend.get_added_tokens_decoder().items():
        if index in origin.state.added:
            continue
        # Decoded twice, because a decoder may drop a leading space.
        if token.content not in backend.decode([index] * 2, skip_special_tokens=False):
            raise InputError(
                f"the added token {token.content!r} would be decoded as "
                f"{backend.decode([index], skip_special_tokens=False)!r}, so the model could never "
                "generate it. Leave it out, and it is split into the tokenizer's existing tokens."
            )


def tokenizer_class(tokenizer: Any) -> tuple[str, str | None]:
    """The name of its class, and a model_type that implies this class, if one is known."""
    name, origin = type(tokenizer).__name__, _origins.get(tokenizer)
    model_type = origin.model_type if origin else None
    return GENERIC_CLASS if name == "TokenizersBackend" else name, model_type


def pretrained_files(saveable: Any) -> Files:
    """The files that `save_pretrained` writes for a tokenizer or a processor."""
    with TemporaryDirectory() as folder:
        saveable.save_pretrained(folder)
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def tokenizer_files(tokenizer: Any) -> Files:
    if not _is_standard(restore_tokenizer(tokenizer)):
        return pretrained_files(tokenizer)
    check_added_tokens(tokenizer)
    origin = _origins[tokenizer]
    return updated_files(origin.files, origin.state, tokenizer)
