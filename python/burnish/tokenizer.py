"""Loads transformers' tokenizers, and sets the template and end token that a run asks for."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from burnish.console import note
from burnish.errors import InputError
from burnish.options.tables import NO_CODE
from burnish.sources import Source, read_json

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TEMPLATE = "chat_template.jinja"


class AutoTokenizer:
    @staticmethod
    def from_pretrained(name: str | Path, revision: str | None = None, **options: Any) -> Any:
        """transformers' tokenizer for a hub name, a model folder or an adapter folder."""
        return load_tokenizer(Source.find(name, revision), **options)


def require_own_files(folder: Path) -> None:
    """transformers would follow these names anywhere."""
    place = folder / "tokenizer_config.json"
    names = read_json(place).get("fast_tokenizer_files") or []
    for name in map(str, names if isinstance(names, list | dict) else [names]):
        if Path(name).name != name:
            raise InputError(
                f"{place}: fast_tokenizer_files names {name!r}, which is not in this folder. Copy "
                "the file here, and give only its name."
            )


def load_tokenizer(source: Source, **options: Any) -> Any:
    # Without this check, transformers would make up a tokenizer with an empty vocabulary.
    if (folder := source.holder(*VOCABULARIES)) is None:
        raise InputError(
            f"{source.folder} has no tokenizer.json. Copy the tokenizer's files there."
        )
    require_own_files(folder)
    if options.pop("trust_remote_code", False):
        note(f"no effect from trust_remote_code: {NO_CODE}.")
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, **options
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise InputError(f"the tokenizer in {folder} cannot be loaded: {error}") from error
    # A processor's template is the one that knows images.
    own = read_json(folder / "chat_template.json").get("chat_template")
    is_replaced = "chat_template" in options or (folder / TEMPLATE).exists()
    if own and not is_replaced and "vision_config" in source.config:
        tokenizer.chat_template = own
    brought = source.adapter and source.adapter != folder and source.adapter / TEMPLATE
    if brought and brought.exists() and "chat_template" not in options:
        template, named = _template_in(brought, "the adapter's template"), tokenizer.chat_template
        tokenizer.chat_template = (
            named | {"default": template} if isinstance(named, dict) else template
        )
    return tokenizer


def _template_in(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"{what} cannot be read: {error}") from error


def configure(tokenizer: Any, chat_template_path: str | None, eos_token: str | None = None) -> None:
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


def check_same_tokens(tokenizer: Any, other: Source, argument: str) -> None:
    """Refuses a second model to which the first one's ids would mean something else."""
    if other.holder(*VOCABULARIES) is None:
        note(f"{argument} {other.name} has no tokenizer, so it is taken to share the model's.")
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


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
