"""Loads transformers' tokenizers as they were published, and makes the changes a run asks for."""

from collections.abc import Mapping, Sequence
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
from burnish.tokenizer import backend as published
from burnish.tokenizer.files import CHAT_TEMPLATE_FILE as CHAT_TEMPLATE_FILE
from burnish.tokenizer.files import (
    GENERIC_CLASS,
    STAGES,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    Files,
    TokenizerState,
    chat_templates,
    parse_json,
    pipeline_stages,
    read_tokenizer_files,
    updated_files,
)
from burnish.tokenizer.files import VOCAB_FILES as VOCAB_FILES

_SAMPLE = "Steps:\n\n1. Don't pay  1234 e\u0301cus, McCoy!"


@dataclass
class _Origin:
    """The files that a tokenizer came from, and its state as they give it."""

    files: Files
    state: TokenizerState
    model_type: str | None = None  # in the config.json beside them


_origins: WeakKeyDictionary[Any, _Origin] = WeakKeyDictionary()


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
    """Whether it is one of transformers' own classes, on the tokenizers library."""
    is_own = type(tokenizer).__module__.startswith("transformers.")
    return is_own and hasattr(tokenizer, "backend_tokenizer")


def _read(folder: Path, files: Files, kind: Any = None, **options: Any) -> Any:
    """The tokenizer as transformers makes it."""
    import transformers

    # Without this key, transformers may pick mistral-common's tokenizer, which has no chat
    # template, or ask for a fix that is applied here.
    key = "fix_mistral_regex"
    default = (
        {} if key in options or key in parse_json(files, TOKENIZER_CONFIG_FILE) else {key: False}
    )
    try:
        tokenizer = (kind or transformers.AutoTokenizer).from_pretrained(
            folder, trust_remote_code=False, **default, **options
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(f"the tokenizer in {folder} cannot be loaded: {error}") from error
    if default:
        tokenizer.init_kwargs.pop(key, None)
    return tokenizer


def _use_processor_template(tokenizer: Any, files: Files, source: ModelSource) -> None:
    if (own := chat_templates(files, "vision_config" in source.config)) != chat_templates(
        files, False
    ):
        tokenizer.chat_template = own["default"] if own.keys() == {"default"} else own


def _publish(plain: Any, folder: Path, files: Files, fix_regex: bool = True) -> bool:
    """For a tokenizer just read with no options. Tells whether its back end was changed."""
    try:
        was_rebuilt = published.restore(plain, files)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(f"{folder / TOKENIZER_FILE} cannot be loaded: {error}") from error
    model_type = read_json(folder / "config.json").get("model_type")
    _origins[plain] = _Origin(files, TokenizerState.of(plain), model_type)
    # These come after the state is taken, so that they are saved.
    if was_rebuilt:
        published.match_special_tokens_anywhere(plain.backend_tokenizer)
    return (fix_regex and published.fix_tekken_regex(plain.backend_tokenizer, files)) or was_rebuilt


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
        _publish(tokenizer, folder, files)
    brought = source.adapter and source.adapter != folder and source.adapter / CHAT_TEMPLATE_FILE
    if brought and brought.exists() and "chat_template" not in options:
        template, named = _template_in(brought, "the adapter's template"), tokenizer.chat_template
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
    """Undoes transformers' rebuilding in a tokenizer that it has loaded, perhaps with options.

    The caller's own changes are those that set it apart from a fresh load, and they are kept.
    """
    if not _is_standard(tokenizer) or tokenizer in _origins:
        return tokenizer
    _origins[tokenizer] = _Origin({}, TokenizerState())
    is_callers, source = source is None, source or _source_of(tokenizer)
    if source is None or (folder := source.folder_with(*VOCAB_FILES)) is None:
        return tokenizer
    try:
        files = read_tokenizer_files(folder)
        plain = _read(folder, files, type(tokenizer))
    except InputError:  # The folder has changed since, and the object is all there is.
        return tokenizer
    own, rebuilt = tokenizer.backend_tokenizer, plain.backend_tokenizer
    _use_processor_template(plain, files, source)
    given, fresh, fresh_model = (
        pipeline_stages(own),
        pipeline_stages(rebuilt),
        rebuilt.model.__getstate__(),
    )
    fix_regex = tokenizer.init_kwargs.get("fix_mistral_regex") is not False
    differs = _publish(plain, folder, files, fix_regex)
    backend = plain.backend_tokenizer
    if (model := own.model.__getstate__()) != fresh_model and model != backend.model.__getstate__():
        return tokenizer
    _origins[tokenizer] = _origins[plain]
    if not differs:
        return tokenizer
    sample = f"{_SAMPLE}{tokenizer.eos_token or ''}{_SAMPLE}"
    before, right = (b.encode(sample, add_special_tokens=False).ids for b in (own, backend))
    wanted = pipeline_stages(backend)
    changed = [name for name in STAGES if given[name] not in (fresh[name], wanted[name])]
    if lost := [n for n in changed if fresh[n] != wanted[n] and n in STAGES[:2]]:
        warn(
            f"the tokenizer's {lost[0]} was changed, so it is used in place of the one in "
            f"{folder / TOKENIZER_FILE}. The model may not have been trained on the ids that it gives."
        )
    elif is_callers and before != right:
        note(f"transformers had rebuilt the tokenizer. It now follows {folder / TOKENIZER_FILE}.")
    published.replace_backend(tokenizer, backend, changed)
    return tokenizer


def _template_in(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"{what} cannot be read: {error}") from error


def configure_tokenizer(
    tokenizer: Any, chat_template_path: str | None, eos_token: str | None = None
) -> None:
    if chat_template_path and (path := Path(chat_template_path).expanduser()).suffix in (
        ".jinja",
        ".j2",
    ):
        tokenizer.chat_template = _template_in(path, "chat_template_path")
    elif chat_template_path:
        donor = AutoTokenizer.from_pretrained(chat_template_path)
        if not donor.chat_template:
            raise InputError(f"chat_template_path: {chat_template_path} has no chat template.")
        template, known = donor.get_chat_template(), tokenizer.get_vocab()
        markers = [t for t in donor.get_added_vocab() if t in template or t == donor.eos_token]
        if missing := [token for token in markers if token not in known]:
            raise InputError(
                f"the template of {chat_template_path} needs tokens that this model lacks: "
                f"{', '.join(missing)}. Give a .jinja file that uses the model's own tokens, or "
                "add them with new_special_tokens."
            )
        tokenizer.chat_template, eos_token = template, eos_token or donor.eos_token
    if eos_token is not None:
        if eos_token not in tokenizer.get_vocab():
            raise InputError(
                f"eos_token {eos_token!r} is not a token of this model. Choose one that is."
            )
        tokenizer.eos_token = eos_token


def add_tokens(tokenizer: Any, words: Sequence[str], special_words: Sequence[str]) -> None:
    if "" in (*words, *special_words):
        raise InputError("a new token is empty. Remove it.")
    # Added again, such a word would be cut out of every longer word that holds it.
    known = [word for word in words if _is_one_token(tokenizer, word)]
    if known := [word for word in known if word not in tokenizer.get_added_vocab()]:
        note(f"{len(known)} of new_tokens, such as {known[0]!r}, are tokens already.")
    if words := [word for word in words if word not in known]:
        tokenizer.add_tokens(words)
    if special_words:
        tokenizer.add_tokens(list(special_words), special_tokens=True)
    _check_added_tokens(tokenizer)


def _is_one_token(tokenizer: Any, word: str) -> bool:
    ids = tokenizer.encode(word, add_special_tokens=False)
    return bool(ids == [tokenizer.convert_tokens_to_ids(word)] and tokenizer.decode(ids) == word)


def _check_added_tokens(tokenizer: Any) -> None:
    """A byte-level decoder reads an added token's letters as bytes, and writes `café` as `caf?`."""
    if (origin := _origins.get(tokenizer)) is None:
        return
    backend = tokenizer.backend_tokenizer
    for index, token in backend.get_added_tokens_decoder().items():
        if index in origin.state.added:
            continue
        # Twice, as a decoder may drop the space that opens a text.
        if token.content not in backend.decode([index] * 2, skip_special_tokens=False):
            raise InputError(
                f"the added token {token.content!r} would be decoded as "
                f"{backend.decode([index], skip_special_tokens=False)!r}, so the model could never "
                "write it. Leave it out, and it is spelt with the tokenizer's own tokens."
            )


def set_default_pad_token(tokenizer: Any) -> None:
    """Pads with EOS, as in TRL, for callers who take the tokenizer. The saved files are spared."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
        if (origin := _origins.get(tokenizer)) and "pad_token" not in origin.state.special:
            origin.state.special["pad_token"] = tokenizer.pad_token


def check_same_vocab(
    tokenizer: Any, config: Mapping[str, Any], other: ModelSource, argument: str
) -> None:
    """Refuses a second model to which the ids of the first, which has `config`, mean other text."""
    if other.folder_with(*VOCAB_FILES) is None:
        for key in ("model_type", "vocab_size", "bos_token_id"):
            if (value := other.config.get(key)) != config.get(key):
                raise InputError(
                    f"{argument} {other.name} has no tokenizer, and may not share the model's: its "
                    f"{key} is {value}, and the model's is {config.get(key)}. Copy its tokenizer's "
                    "files into its folder."
                )
        warn(
            f"{argument} {other.name} has no tokenizer. Its family, vocabulary size and BOS are "
            "the model's. Copy its tokenizer's files into its folder to have every token checked."
        )
        return
    second = load_tokenizer(other)
    ours, theirs = tokenizer.get_vocab(), second.get_vocab()
    extra = theirs.keys() - ours.keys()
    odd = [token for token, index in ours.items() if theirs.get(token) != index]
    if odd := odd or list(extra - second.get_added_vocab().keys()):
        token = min(odd)
        raise InputError(
            f"{argument} {other.name} has another tokenizer: the id of {token!r} is "
            f"{theirs.get(token, 'missing')} there and {ours.get(token, 'missing')} in the "
            "model's. Choose one that shares the model's tokenizer."
        )
    if extra:
        note(f"{argument} has {len(extra)} tokens that the model lacks, such as {min(extra)!r}.")


def check_replacement_tokenizer(
    tokenizer: Any, model: ModelSource, argument: str, relearns: bool
) -> None:
    """For a tokenizer that the user chose in place of the one that comes with trained weights.

    Only pre-training, which `relearns`, can teach a model other ids.
    """
    if model.scratch_config or (folder := model.folder_with(*VOCAB_FILES)) is None:
        return
    try:
        origin = _origins.get(tokenizer)
        if origin and origin.files.get(TOKENIZER_FILE, 0) == read_tokenizer_files(folder).get(
            TOKENIZER_FILE
        ):
            return
        own, given = load_tokenizer(model).get_vocab(), tokenizer.get_vocab()
    except InputError:  # A damaged tokenizer is a usual reason to name another.
        return
    if moved := [token for token, index in own.items() if given.get(token) != index]:
        message = (
            f"{argument} lacks or renumbers {len(moved):,} of the model's tokens, such as "
            f"{min(moved)!r}, so the weights must learn them anew. Leave it out to keep the "
            "model's own"
        )
        if not relearns:
            raise InputError(f"{message}, or move the model to it with `burnish pretrain`.")
        warn(f"{message}.")


def tokenizer_class(tokenizer: Any) -> tuple[str, str | None]:
    """The name of its class, and a model_type that implies this class, if one is known."""
    name, origin = type(tokenizer).__name__, _origins.get(tokenizer)
    model_type = origin.model_type if origin else None
    return GENERIC_CLASS if name == "TokenizersBackend" else name, model_type


def pretrained_files(saveable: Any) -> Files:
    """What transformers itself saves of a tokenizer or a processor."""
    with TemporaryDirectory() as folder:
        saveable.save_pretrained(folder)
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def tokenizer_files(tokenizer: Any) -> Files:
    if not _is_standard(restore_tokenizer(tokenizer)):
        return pretrained_files(tokenizer)
    _check_added_tokens(tokenizer)
    origin = _origins[tokenizer]
    return updated_files(origin.files, origin.state, tokenizer)
