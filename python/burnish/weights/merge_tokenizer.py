"""Checks that a merge's models agree on the vocabulary, and picks the output's tokenizer."""

import json
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from burnish.console import warn
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.models.generation import generation_config_file, id_list
from burnish.tokenizer.auto import load_tokenizer
from burnish.tokenizer.files import chat_templates, with_templates
from burnish.weights.folders import copy_tokenizer_files

KEYS = ("tokenizer_source", "tokenizer", "chat_template")


class ModelTokenizer:
    """A model's tokenizer, read without transformers where its files allow."""

    def __init__(self, name: str, source: ModelSource) -> None:
        self.name, self.source, self.files = name, source, copy_tokenizer_files(source)

    @cached_property
    def by_id(self) -> tuple[dict[int, str], set[int]]:
        """All tokens, and the ids of those that were added."""
        try:
            parsed = json.loads(self.files["tokenizer.json"])
            added = {entry["id"]: entry["content"] for entry in parsed["added_tokens"]}
            return {i: token for token, i in parsed["model"]["vocab"].items()} | added, set(added)
        except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
            loaded = load_tokenizer(self.source)
            tokens = {i: token for token, i in loaded.get_vocab().items()}
            return tokens, set(loaded.get_added_vocab().values())

    @cached_property
    def templates(self) -> dict[str, str]:
        return chat_templates(self.files, "vision_config" in self.source.config)

    @property
    def template(self) -> str:
        return self.templates.get("default", "")

    @property
    def stops(self) -> list[int]:
        return id_list(self.source.generation_config.get("eos_token_id"))

    def has_same_file(self, other: "ModelTokenizer") -> bool:
        return self.files.get("tokenizer.json", 0) == other.files.get("tokenizer.json")


def check_compatible(
    selected: ModelTokenizer, other: ModelTokenizer, is_explicit: bool, location: str
) -> None:
    """Added tokens may be missing on one side. They may conflict only if `is_explicit`."""
    if selected is other or selected.has_same_file(other):
        return
    (ours, our_added), (theirs, their_added) = selected.by_id, other.by_id
    differing = [i for i in sorted(ours.keys() | theirs.keys()) if ours.get(i) != theirs.get(i)]
    for i in differing:
        are_added = (i not in ours or i in our_added) and (i not in theirs or i in their_added)
        if not are_added or (i in ours and i in theirs and not is_explicit):
            hint = "name the one to keep with tokenizer_source, or " * are_added
            raise InputError(
                f"{location}: the vocabularies differ: token {i} is {ours.get(i)!r} in "
                f"{selected.name} and {theirs.get(i)!r} in {other.name}. To fix it, {hint}merge "
                "models with one vocabulary."
            )
    if lost := [theirs[i] for i in differing if i in theirs]:
        missing = f"{len(lost)} added tokens of {other.name}, such as {lost[0]!r}"
        if not is_explicit:
            raise InputError(
                f"{location}: no model has all the added tokens: {selected.name} lacks "
                f"{missing}. Name the one to keep with tokenizer_source."
            )
        warn(f"the result lacks {missing}.")


def requested_source(recipe: Mapping[str, Any], location: str) -> Any:
    settings = recipe.get("tokenizer")
    if settings is None:
        return recipe.get("tokenizer_source")
    if recipe.get("tokenizer_source") is not None or not isinstance(settings, dict):
        raise InputError(
            f"{location}: give tokenizer_source, or `tokenizer` with `source` under it."
        )
    for key, value in settings.items():
        if key != "source" and value:
            raise InputError(
                f"{location}: tokenizer.{key} is not supported: a merge keeps the models' "
                "vocabulary. Leave it out."
            )
    return settings.get("source", "union")


def check_template(template: str, location: str) -> None:
    from jinja2 import TemplateSyntaxError

    from burnish.data.tokenize.template_limits import compiled

    try:
        compiled(template)
    except TemplateSyntaxError as error:
        raise InputError(
            f"{location}: chat_template is not valid Jinja, at its line {error.lineno}: {error}"
        ) from error


def chosen_template(
    requested: Any, selected: ModelTokenizer, models: list[ModelTokenizer], location: str
) -> str:
    counts = Counter(model.template for model in models if model.template)
    if requested == "auto":
        return counts.most_common(1)[0][0] if counts else ""
    if requested is not None and not (isinstance(requested, str) and "{" in requested):
        raise InputError(
            f"{location}: chat_template must be auto or a template's Jinja text, but is "
            f"{requested!r:.80}. To take a model's own, name it with tokenizer_source."
        )
    if requested is not None:
        check_template(requested, location)
    if requested is None and counts.keys() - {selected.template}:
        warn(
            f"the models' chat templates differ, and the result has that of {selected.name}"
            f"{', which has none' * (not selected.template)}. Choose with tokenizer_source or "
            "chat_template."
        )
    return requested or ""


def merged_tokenizer(
    recipe: Mapping[str, Any], sources: Mapping[str, ModelSource], primary: str, location: str
) -> dict[str, bytes]:
    """The result's tokenizer files and generation config."""
    models = {name: ModelTokenizer(name, source) for name, source in sources.items()}
    with_tokenizer = [model for model in models.values() if model.files]
    requested = requested_source(recipe, location)
    if requested not in (None, "base", "union", *models):
        raise InputError(
            f"{location}: the tokenizer's source must be base, union or one of the merged models, "
            f"but is {requested!r:.80}."
        )
    selected = models.get(requested, models[primary])
    is_explicit = requested not in (None, "union")
    if with_tokenizer and not (
        selected.files and (is_explicit or all(map(selected.has_same_file, with_tokenizer)))
    ):
        selected = max(with_tokenizer, key=lambda model: (len(model.by_id[0]), model is selected))
    for other in models.values():
        if other.files:
            check_compatible(selected, other, is_explicit, location)
        else:
            warn(f"{other.name} has no tokenizer, so its vocabulary is checked by its size alone.")
    files, generation = dict(selected.files), selected.source.generation_config
    # A base model may have no template, and the result needs that of its fine-tunes.
    wanted = recipe.get("chat_template") or (None if selected.template or is_explicit else "auto")
    if (
        template := chosen_template(wanted, selected, with_tokenizer, location)
    ) and template != selected.template:
        files = with_templates(files, selected.templates | {"default": template})
        # A template ends each turn with a stop token of the model that it came from.
        theirs = next((model.stops for model in with_tokenizer if model.template == template), [])
        if more := [i for i in theirs if i not in selected.stops]:
            generation |= {"eos_token_id": selected.stops + more}
    return files | generation_config_file(generation)
