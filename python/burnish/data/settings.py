"""Converts a run's options to the settings of the readers, the cache and the tokenizer."""

from typing import Any

from burnish.config.data import DataOptions
from burnish.data import ReadOptions
from burnish.data.cache.folder import Cache
from burnish.data.cache.lazy_tokenizer import LazyTokenizer
from burnish.errors import InputError


def check_max_length(max_length: int | None) -> int:
    """Validates max_length, and returns 0 for no limit."""
    if max_length is not None and max_length < 2:
        raise InputError(f"max_length must be 2 or more, or null, but is {max_length}.")
    return max_length or 0


def read_options(args: DataOptions) -> ReadOptions:
    if args.dataset_num_proc is not None and args.dataset_num_proc < 0:
        raise InputError(f"dataset_num_proc must be 1 or more, but is {args.dataset_num_proc}.")
    return ReadOptions(
        args.dataset_encoding,
        args.dataset_columns or {},
        getattr(args, "dataset_text_field", "text"),
        args.text_sample_by,
        args.max_row_size,
    )


def order_seed(args: Any) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)


def open_cache(args: DataOptions) -> Cache | None:
    return Cache.open(args.dataset_cache_dir) if args.dataset_cache else None


def lazy_tokenizer(given: Any, args: Any, cache: Cache | None) -> LazyTokenizer:
    return LazyTokenizer(
        given,
        cache,
        template=args.chat_template_path,
        eos_token=args.eos_token,
        new_tokens=getattr(args, "new_tokens", None) or (),
        new_special_tokens=getattr(args, "new_special_tokens", None) or (),
    )
