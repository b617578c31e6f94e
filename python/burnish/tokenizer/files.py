"""Reads a tokenizer's files, and writes them back with only the edits that are needed.

transformers 5's own `save_pretrained` writes classes and keys that transformers 4 cannot load.
"""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.errors import InputError
from burnish.hub import read_json

Files = dict[str, bytes]

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
VOCAB_FILES = (TOKENIZER_FILE, "tokenizer.model", "vocab.json", "vocab.txt")
STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
GENERIC_CLASS = "PreTrainedTokenizerFast"  # known to both transformers 4 and 5

_SPECIAL_MAP, _ADDED = "special_tokens_map.json", "added_tokens.json"
_FILES = (
    *(*VOCAB_FILES, "merges.txt", TOKENIZER_CONFIG_FILE, _SPECIAL_MAP, _ADDED),
    *(CHAT_TEMPLATE_FILE, PROCESSOR_TEMPLATE, f"{NAMED_TEMPLATES}/*.jinja"),
)
_ROLES = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
_SETTINGS = (
    *("padding_side", "truncation_side", "model_max_length", "model_input_names"),
    *("add_prefix_space", "clean_up_tokenization_spaces", "split_special_tokens"),
    *("response_template", "chat_control_tokens", "sanitize_control_tokens"),
)
_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_MODEL_FLAGS = ("dropout", "unk_token", "fuse_unk", "byte_fallback", "ignore_merges")


def parse_json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The object in one of the files, or {} if there is no such file."""
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{name} cannot be read: {error}. Restore the file.") from error


def update_json(files: Files, name: str, content: Mapping[str, Any]) -> None:
    """Leaves the file's bytes alone if it already has this content."""
    if content != parse_json(files, name):
        # Python's encoder takes seconds to indent a large vocabulary.
        text = json.dumps(content, ensure_ascii=False, indent=None if name == TOKENIZER_FILE else 2)
        files[name] = f"{text}\n".encode(errors="backslashreplace")


def versioned_tokenizer_files(folder: Path) -> list[str]:
    """Lists fast_tokenizer_files. Rejects paths outside the folder, which transformers follows."""
    listed = read_json(folder / TOKENIZER_CONFIG_FILE).get("fast_tokenizer_files") or []
    names = list(map(str, listed if isinstance(listed, list | dict) else [listed]))
    for name in names:
        if Path(name).name != name:
            raise InputError(
                f"{folder / TOKENIZER_CONFIG_FILE}: fast_tokenizer_files names {name!r}, which is "
                "not in this folder. Copy the file here, and give only its name."
            )
    return names


def read_tokenizer_files(folder: Path) -> Files:
    """Reads the tokenizer's files, and drops references to files that are not copied."""
    paths = {str(p.relative_to(folder)): p for name in _FILES for p in sorted(folder.glob(name))}
    config = read_json(folder / TOKENIZER_CONFIG_FILE)
    if versions := versioned_tokenizer_files(folder):
        from transformers.tokenization_utils_base import get_fast_tokenizer_file

        paths[TOKENIZER_FILE] = folder / get_fast_tokenizer_file(versions)
        del config["fast_tokenizer_files"]
    try:
        files = {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise InputError(f"the tokenizer in {folder} cannot be read: {error}") from error
    auto_map = str(config.pop("auto_map", ""))
    if f".{config.get('tokenizer_class')}" in auto_map:
        config["tokenizer_class"] = GENERIC_CLASS
    update_json(files, TOKENIZER_CONFIG_FILE, config)
    # Training prefers the Jinja file, but a processor prefers the JSON one, so they must agree.
    legacy = str(parse_json(files, PROCESSOR_TEMPLATE).get("chat_template"))
    if CHAT_TEMPLATE_FILE in files and legacy != files[CHAT_TEMPLATE_FILE].decode(errors="replace"):
        files.pop(PROCESSOR_TEMPLATE, None)
    return files


def named_templates(templates: Any) -> dict[str, str]:
    """Converts any of transformers' chat template formats to a dict by name."""
    if isinstance(templates, list):
        templates = {str(t.get("name")): t.get("template") for t in templates if type(t) is dict}
    named = templates if isinstance(templates, dict) else {"default": templates}
    return {name: text for name, text in named.items() if text and isinstance(text, str)}


def chat_templates(files: Mapping[str, bytes], has_vision: bool) -> dict[str, str]:
    """The chat templates that training would use, by name."""
    found = {
        "default" if name == CHAT_TEMPLATE_FILE else Path(name).stem: content.decode(
            errors="replace"
        )
        for name, content in files.items()
        if name.endswith(".jinja")
    }
    # Only the processor's template handles images.
    processor_config = (
        has_vision and CHAT_TEMPLATE_FILE not in files and parse_json(files, PROCESSOR_TEMPLATE)
    )
    return (
        named_templates(processor_config and processor_config.get("chat_template"))
        or found
        or named_templates(parse_json(files, TOKENIZER_CONFIG_FILE).get("chat_template"))
    )


def with_templates(files: Mapping[str, bytes], templates: Mapping[str, str]) -> Files:
    """Replaces all chat templates, including those in files that some loaders would prefer."""
    kept = {n: c for n, c in files.items() if n != PROCESSOR_TEMPLATE and not n.endswith(".jinja")}
    config = parse_json(kept, TOKENIZER_CONFIG_FILE)
    config.pop("chat_template", None)
    update_json(kept, TOKENIZER_CONFIG_FILE, config)
    for name, text in templates.items():
        if Path(str(name)).name != name:
            raise InputError(f"the chat template {name!r} cannot be saved. Give it a plain name.")
        kept[CHAT_TEMPLATE_FILE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"] = (
            text.encode()
        )
    return kept


def with_class(files: Mapping[str, bytes], name: str) -> Files:
    """Sets tokenizer_class if it is unset, for a folder whose config.json does not imply it."""
    files, config = dict(files), parse_json(files, TOKENIZER_CONFIG_FILE)
    update_json(
        files,
        TOKENIZER_CONFIG_FILE,
        config | {"tokenizer_class": config.get("tokenizer_class") or name},
    )
    return files


def pipeline_stages(backend: Any) -> dict[str, Any]:
    """The stages as in tokenizer.json. One written in Python is given as NotImplemented."""

    def serialized(stage: Any) -> Any:
        try:
            return None if stage is None else json.loads(stage.__getstate__())
        except Exception:  # The tokenizers library raises bare Exceptions.
            return NotImplemented

    return {name: serialized(getattr(backend, name)) for name in STAGES}


@dataclass
class TokenizerState:
    """Everything that a tokenizer's files record, except the vocabulary itself."""

    model: tuple[Any, ...] = ()
    stages: dict[str, Any] = field(default_factory=dict)
    added: dict[int, dict[str, Any]] = field(default_factory=dict)
    special: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    templates: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenizerState":
        backend = tokenizer.backend_tokenizer
        flags = (getattr(backend.model, name, None) for name in _MODEL_FLAGS)
        added = sorted(tokenizer.added_tokens_decoder.items())
        extra = list(tokenizer.extra_special_tokens) or None
        return cls(
            (type(backend.model), tokenizer.vocab_size, *flags),
            pipeline_stages(backend),
            {i: {flag: getattr(token, flag) for flag in _FLAGS} for i, token in added},
            tokenizer.special_tokens_map | {"additional_special_tokens": extra},
            {name: deepcopy(getattr(tokenizer, name, None)) for name in _SETTINGS},
            named_templates(tokenizer.chat_template),
        )


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    return {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}


def special_affixes(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special token ids that the tokenizer adds before and after a text, such as BOS."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    start = added.index(0) if 0 in added else len(ids)
    return ids[:start], ids[start + added.count(0) :]


def _with_special(stored: dict[str, Any], special: Mapping[str, Any]) -> dict[str, Any]:
    """Uses transformers 4's keys, which 5 also reads, unless the file already has 5's."""
    stored, extra = stored | dict(special), stored.get("extra_special_tokens") or {}
    if isinstance(extra, list):
        if "additional_special_tokens" in special:
            stored["extra_special_tokens"] = stored.pop("additional_special_tokens")
    elif named := special.keys() - _ROLES - {"additional_special_tokens"}:
        extra = extra | {name: special[name] for name in sorted(named)}
        stored["extra_special_tokens"] = {name: token for name, token in extra.items() if token}
    return stored


def _serialize_backend(tokenizer: Any) -> bytes:
    tokenizer("")  # clears any padding and truncation left in the backend
    return str(tokenizer.backend_tokenizer.to_str(pretty=True)).encode()


def updated_files(stored: Mapping[str, bytes], before: TokenizerState, tokenizer: Any) -> Files:
    """Updates `stored`, the files that match the state `before`. It may be empty."""
    after = TokenizerState.of(tokenizer)
    if NotImplemented in after.stages.values():
        raise InputError("the tokenizer has a stage written in Python, which cannot be saved.")
    if after.model != before.model:
        stored, before = with_class({}, GENERIC_CLASS), TokenizerState()
    files, stages = dict(stored), changed_keys(before.stages, after.stages)
    config = parse_json(files, TOKENIZER_CONFIG_FILE) | changed_keys(
        before.settings, after.settings
    )
    if TOKENIZER_FILE not in files:
        files[TOKENIZER_FILE] = _serialize_backend(tokenizer)
    elif stages or after.added != before.added:
        added = [{"id": i, **token} for i, token in after.added.items()]
        update_json(
            files,
            TOKENIZER_FILE,
            parse_json(files, TOKENIZER_FILE) | stages | {"added_tokens": added},
        )
    if after.added != before.added:
        if "added_tokens_decoder" in config:
            config["added_tokens_decoder"] = {str(i): token for i, token in after.added.items()}
        if _ADDED in files:
            size = tokenizer.vocab_size
            update_json(
                files, _ADDED, {t["content"]: i for i, t in after.added.items() if i >= size}
            )
    # transformers 4 lets these keys override tokenizer.json.
    if "post_processor" in stages:
        config["add_bos_token"], config["add_eos_token"] = map(bool, special_affixes(tokenizer))
    if "add_prefix_space" in (stages.get("pre_tokenizer") or {}):
        config["add_prefix_space"] = stages["pre_tokenizer"]["add_prefix_space"]
    special = changed_keys(before.special, after.special)
    update_json(files, TOKENIZER_CONFIG_FILE, _with_special(config, special))
    if _SPECIAL_MAP in files:
        update_json(files, _SPECIAL_MAP, _with_special(parse_json(files, _SPECIAL_MAP), special))
    return files if after.templates == before.templates else with_templates(files, after.templates)
