"""Restores the published tokenizer.json pipeline in a tokenizer that transformers has rebuilt.

In transformers 5, a model-specific class such as GPT2Tokenizer takes only the vocabulary from that
file, and hard-codes the other stages. SmolLM2, for example, then loses its digit splitting, and
gets ids that it was not trained on.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from burnish.console import note
from burnish.tokenizer.files import (
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    parse_json,
    pipeline_stages,
)

WORDS_REGEX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
PUNCTUATION_REGEX, WHITESPACE_REGEX = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
LLAMA3_REGEX = rf"{WORDS_REGEX}\p{{N}}{{1,3}}{PUNCTUATION_REGEX}[\r\n]*{WHITESPACE_REGEX}"
TEKKEN_REGEX = rf"{_CASED}\p{{N}}{PUNCTUATION_REGEX}[\r\n/]*{WHITESPACE_REGEX}"


def _with_flags(token: Any, **flags: bool) -> Any:
    return type(token)(**token.__getstate__() | flags)


def replace_backend(tokenizer: Any, backend: Any, kept_stages: Iterable[str]) -> None:
    """Keeps the old backend's `kept_stages`, and any added tokens that `backend` lacks."""
    old = tokenizer.backend_tokenizer
    for name in kept_stages:
        setattr(backend, name, getattr(old, name))
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens(
        [
            _with_flags(known[token.content], special=True) if token.content in known else token
            for _, token in sorted(old.get_added_tokens_decoder().items())
            if token.content not in known or token.special > known[token.content].special
        ]
    )
    backend.encode_special_tokens = old.encode_special_tokens
    tokenizer._tokenizer = backend


def restore(tokenizer: Any, files: Mapping[str, bytes]) -> bool:
    """For a tokenizer loaded from `files` with no options. Returns whether it had been rebuilt."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    if TOKENIZER_FILE not in files or type(tokenizer) is PreTrainedTokenizerFast:
        return False
    backend, config = (
        Tokenizer.from_buffer(files[TOKENIZER_FILE]),
        parse_json(files, TOKENIZER_CONFIG_FILE),
    )
    # Every version of transformers lets the config override an added token's flags.
    added = backend.get_added_tokens_decoder()
    listed = tokenizer.init_kwargs.get("added_tokens_decoder") or {}
    backend.add_tokens(
        [t for i, t in listed.items() if i in added and added[i].content == t.content]
    )
    # The class keeps the file's post-processor, except where it drops a BOS or EOS on purpose.
    config_adds_tokens = config.get("add_bos_token") or config.get("add_eos_token")
    uses_file_post_processor = config_adds_tokens and backend.num_special_tokens_to_add(False)
    replace_backend(tokenizer, backend, [] if uses_file_post_processor else ["post_processor"])
    return True


def match_special_tokens_anywhere(backend: Any) -> None:
    """Early Llama files normalize `</s>` like text, so it would match only after a space."""
    if (normalizer := backend.normalizer) is not None:
        backend.add_tokens(
            [
                _with_flags(token, normalized=False)
                for token in backend.get_added_tokens_decoder().values()
                if token.special and token.normalized
                if normalizer.normalize_str(token.content) == f"\u2581{token.content}"
            ]
        )


def fix_tekken_regex(backend: Any, files: Mapping[str, bytes]) -> bool:
    """Some of Mistral's files were converted with Llama 3's regex, which their models never saw.

    This is transformers' `fix_mistral_regex`, which it leaves to the user because it cannot tell
    those files from others. Tekken's vocabulary starts with 1,000 reserved tokens.
    """
    from tokenizers import Regex, pre_tokenizers

    steps = (pipeline_stages(backend)["pre_tokenizer"] or {}).get("pretokenizers") or [{}]
    is_wrong = steps[0].get("pattern") == {"Regex": LLAMA3_REGEX}
    # Only transformers 5 writes `backend`. A model that it saved was tuned with this regex.
    is_explicit = parse_json(files, TOKENIZER_CONFIG_FILE).keys() & {"backend", "fix_mistral_regex"}
    if not is_wrong or is_explicit or backend.token_to_id("<SPECIAL_999>") != 999:
        return False
    backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(TEKKEN_REGEX), "isolated")
    note("tokenizer.json has Tekken's vocabulary with another regex, so Tekken's own is used.")
    return True
