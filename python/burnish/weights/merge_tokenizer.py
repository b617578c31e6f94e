"""Checks that a merge's models mean the same by each token, and picks the result's tokenizer."""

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
from burnish.weights.common import copy_tokenizer_files

KEYS = ("tokenizer_source", "tokenizer", "chat_template")


class Tokens:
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

    def has_same_file(self, other: "Tokens") -> bool:
        return self.files.get("tokenizer.json", 0) == other.files.get("tokenizer.json")


def compare(own: Tokens, other: Tokens, chosen: bool, place: str) -> None:
    """Added tokens may be missing on one side, and may differ if the tokenizer was `chosen`."""
    if own is other or own.has_same_file(other):
        return
    (ours, our_added), (theirs, their_added) = own.by_id, other.by_id
    differing = [i for i in sorted(ours.keys() | theirs.keys()) if ours.get(i) != theirs.get(i)]
    for i in differing:
        are_added = (i not in ours or i in our_added) and (i not in theirs or i in their_added)
        if not are_added or (i in ours and i in theirs and not chosen):
            mend = "name the one to keep with tokenizer_source, or " * are_added
            raise InputError(
                f"{place}: the vocabularies differ: token {i} is {ours.get(i)!r} in {own.name} and "
                f"{theirs.get(i)!r} in {other.name}. To mend it, {mend}merge models with one "
                "vocabulary."
            )
    if lost := [theirs[i] for i in differing if i in theirs]:
        lack = f"{len(lost)} added tokens of {other.name}, such as {lost[0]!r}"
        if not chosen:
            raise InputError(
                f"{place}: no model has all the added tokens: {own.name} lacks {lack}. Name the "
                "one to keep with tokenizer_source."
            )
        warn(f"the result lacks {lack}.")


def asked_source(recipe: Mapping[str, Any], place: str) -> Any:
    settings = recipe.get("tokenizer")
    if settings is None:
        return recipe.get("tokenizer_source")
    if recipe.get("tokenizer_source") is not None or not isinstance(settings, dict):
        raise InputError(f"{place}: give tokenizer_source, or `tokenizer` with `source` under it.")
    for key, value in settings.items():
        if key != "source" and value:
            raise InputError(
                f"{place}: tokenizer.{key} is refused: a merge keeps the models' vocabulary. "
                "Leave it out."
            )
    return settings.get("source", "union")


def require_jinja(template: str, place: str) -> None:
    from jinja2 import TemplateSyntaxError

    from burnish.data.tokenize.template_limits import compiled

    try:
        compiled(template)
    except TemplateSyntaxError as error:
        raise InputError(
            f"{place}: chat_template is not valid Jinja, at its line {error.lineno}: {error}"
        ) from error


def chosen_template(asked: Any, own: Tokens, models: list[Tokens], place: str) -> str:
    counts = Counter(model.template for model in models if model.template)
    if asked == "auto":
        return counts.most_common(1)[0][0] if counts else ""
    if asked is not None and not (isinstance(asked, str) and "{" in asked):
        raise InputError(
            f"{place}: chat_template must be auto or a template's Jinja text, but is "
            f"{asked!r:.80}. To take a model's own, name it with tokenizer_source."
        )
    if asked is not None:
        require_jinja(asked, place)
    if asked is None and counts.keys() - {own.template}:
        warn(
            f"the models' chat templates differ, and the result has that of {own.name}"
            f"{', which has none' * (not own.template)}. Choose with tokenizer_source or "
            "chat_template."
        )
    return asked or ""


def merged_tokenizer(
    recipe: Mapping[str, Any], sources: Mapping[str, ModelSource], lead: str, place: str
) -> dict[str, bytes]:
    """The result's tokenizer files and generation config."""
    models = {name: Tokens(name, source) for name, source in sources.items()}
    holders = [model for model in models.values() if model.files]
    asked = asked_source(recipe, place)
    if asked not in (None, "base", "union", *models):
        raise InputError(
            f"{place}: the tokenizer's source must be base, union or one of the merged models, but "
            f"is {asked!r:.80}."
        )
    own = models.get(asked, models[lead])
    is_chosen = asked not in (None, "union")
    if holders and not (own.files and (is_chosen or all(map(own.has_same_file, holders)))):
        own = max(holders, key=lambda model: (len(model.by_id[0]), model is own))
    for other in models.values():
        if other.files:
            compare(own, other, is_chosen, place)
        else:
            warn(f"{other.name} has no tokenizer, so its vocabulary is checked by its size alone.")
    files, generation = dict(own.files), own.source.generation_config
    # A base model may have no template, and the result needs that of its fine-tunes.
    wanted = recipe.get("chat_template") or (None if own.template or is_chosen else "auto")
    if (template := chosen_template(wanted, own, holders, place)) and template != own.template:
        files = with_templates(files, own.templates | {"default": template})
        # A template ends its turns with a stop token of the model that it comes from.
        theirs = next((model.stops for model in holders if model.template == template), [])
        if more := [i for i in theirs if i not in own.stops]:
            generation |= {"eos_token_id": own.stops + more}
    return files | generation_config_file(generation)
