"""The options of reading, caching and mixing data."""

# ruff: noqa: RUF009 (`option` makes a dataclass field)

from dataclasses import dataclass
from typing import Any, Literal

from burnish.config.base import Options, option

MixStrategy = Literal[
    "concat", "fractions", "sample", "first_exhausted", "all_exhausted",
    "random", "interleave_under", "interleave_over",
]  # fmt: skip


@dataclass(init=False)
class ImageOptions(Options):
    processor_kwargs: dict[str, Any] | None = option(
        None, 'settings of the image processor, such as {"max_pixels": 200704}'
    )
    max_image_pixels: int = option(64_000_000, "an image with more is refused unread")
    allow_image_urls: bool = option(False, "fetch images that are given as URLs")
    video_fps: float = option(2.0, "frames a second that videos were sampled at")


@dataclass(init=False)
class DataOptions(ImageOptions):
    dataset_columns: dict[str, str] | None = option(
        None, 'which column is which, such as {"prompt": "question"}'
    )
    ignore_columns: list[str] | None = option(None, "columns that are not read, such as context")
    allow_dropped_content: bool = option(
        False, "train on a chat as its template renders it, though that leaves parts out"
    )
    dataset_encoding: str | None = option(None, "the code page of files that are not Unicode")
    text_sample_by: Literal["line", "paragraph", "document"] = option(
        "line", "what makes a row of a text file"
    )
    skip_bad_rows: bool = option(False, "count and name bad rows, and go on without them")
    max_row_size: int = option(32_000_000, "a row with more characters is a bad row")
    dataset_num_proc: int | None = option(None, "processes that tokenise; by default each core")
    dataset_cache: bool = option(True, "keep tokens for the next run")
    dataset_cache_dir: str | None = option(None, "where; BURNISH_CACHE or ~/.cache/burnish")
    test_split_size: float | None = option(
        None, "hold out this share, or this many, of the training rows"
    )
    mix_strategy: MixStrategy | None = option(None, "how several sources become one")
    mix_unit: Literal["rows", "tokens"] = option("rows", "what the sources' weights are shares of")
    num_samples_each_epoch: int | None = option(
        None, "rows that sample draws; by default as many as there are"
    )
