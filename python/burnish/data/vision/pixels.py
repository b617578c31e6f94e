"""Splits a processor's batched pixel tensors into individual images."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from burnish.errors import InputError

# Processor outputs other than the ids. The engine derives the token types itself.
PROCESSOR_INPUTS = (
    *("pixel_values", "image_grid_thw", "pixel_attention_mask"),
    *("pixel_values_videos", "video_grid_thw", "second_per_grid_ts"),
    *("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"),
)


class Pixels(NamedTuple):
    values: torch.Tensor
    frames: int
    height: int
    width: int
    seconds: float  # between video frames


def _split_by_grid(values: Any, grids: Any, patch: int, seconds: Any) -> list[Pixels]:
    sizes = torch.as_tensor([] if grids is None else grids).reshape(-1, 3).tolist()
    counts = [frames * rows * columns for frames, rows, columns in sizes]
    if sum(counts) != len(values):
        raise InputError(
            f"the pixel values have {len(values)} patches, but their grids describe {sum(counts)}. "
            "Pass all of the processor's outputs."
        )
    intervals = torch.as_tensor(seconds).expand(len(sizes)).tolist()
    return [
        Pixels(part, frames, rows * patch, columns * patch, interval)
        for part, (frames, rows, columns), interval in zip(
            values.split(counts), sizes, intervals, strict=True
        )
    ]


def _split_tiles(values: torch.Tensor, mask: Any, by_tile: bool) -> list[Pixels]:
    tiles = values.flatten(0, -4)
    if mask is not None:
        valid = torch.as_tensor(mask).flatten(0, -3).flatten(1).bool()
        if not torch.equal(valid.any(1), valid.all(1)):
            raise InputError("the processor padded a tile. Have it resize images to whole tiles.")
        tiles = tiles if valid.all() else tiles[valid.any(1)]
    elif values.ndim == 5 and by_tile:  # Examples with fewer tiles are zero-padded.
        tiles = tiles[tiles.flatten(1).any(1)]
    height, width = tiles.shape[-2:]
    return [
        Pixels(part, len(part), height, width, 0)
        for part in torch.split(tiles, 1 if by_tile else len(tiles))
    ]


def split_pixels(inputs: Mapping[str, Any], patch: int, by_tile: bool) -> list[Pixels]:
    """Returns images, then videos. Without grids, `by_tile` makes each tile its own image."""
    found: list[Pixels] = []
    if inputs.get("pixel_values") is not None:
        values, grids = torch.as_tensor(inputs["pixel_values"]), inputs.get("image_grid_thw")
        if grids is None and values.ndim >= 4:
            found = _split_tiles(values, inputs.get("pixel_attention_mask"), by_tile)
        else:
            found = _split_by_grid(values, grids, patch, 0.0)
    if inputs.get("pixel_values_videos") is not None:
        seconds = inputs.get("second_per_grid_ts")
        values = torch.as_tensor(inputs["pixel_values_videos"])
        found += _split_by_grid(
            values, inputs.get("video_grid_thw"), patch, 1.0 if seconds is None else seconds
        )
    return found
