"""Takes a processor's tensors apart, picture by picture."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from burnish.errors import InputError

# What processors give beside the ids. The engine works out the token types itself.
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
    seconds: float  # between a clip's frames


def _by_grid(values: Any, grids: Any, patch: int, seconds: Any) -> list[Pixels]:
    sizes = torch.as_tensor([] if grids is None else grids).reshape(-1, 3).tolist()
    counts = [frames * rows * columns for frames, rows, columns in sizes]
    if sum(counts) != len(values):
        raise InputError(
            f"the pixels have {len(values)} patches, but their grids {sum(counts)}. Pass all that "
            "the processor gave."
        )
    steps = torch.as_tensor(seconds).expand(len(sizes)).tolist()
    return [
        Pixels(own, frames, rows * patch, columns * patch, step)
        for own, (frames, rows, columns), step in zip(
            values.split(counts), sizes, steps, strict=True
        )
    ]


def _tiles(values: torch.Tensor, mask: Any, by_tile: bool) -> list[Pixels]:
    tiles = values.flatten(0, -4)
    if mask is not None:
        real = torch.as_tensor(mask).flatten(0, -3).flatten(1).bool()
        if not torch.equal(real.any(1), real.all(1)):
            raise InputError("the processor padded a tile. Have it resize images to whole tiles.")
        tiles = tiles if real.all() else tiles[real.any(1)]
    elif values.ndim == 5 and by_tile:  # Rows with fewer tiles are filled with zeros.
        tiles = tiles[tiles.flatten(1).any(1)]
    height, width = tiles.shape[-2:]
    return [
        Pixels(own, len(own), height, width, 0)
        for own in torch.split(tiles, 1 if by_tile else len(tiles))
    ]


def split_pixels(given: Mapping[str, Any], patch: int, by_tile: bool) -> list[Pixels]:
    """Images, and then clips. Where there are no grids, all tiles are one, or each is its own."""
    found: list[Pixels] = []
    if given.get("pixel_values") is not None:
        values, grids = torch.as_tensor(given["pixel_values"]), given.get("image_grid_thw")
        if grids is None and values.ndim >= 4:
            found = _tiles(values, given.get("pixel_attention_mask"), by_tile)
        else:
            found = _by_grid(values, grids, patch, 0.0)
    if given.get("pixel_values_videos") is not None:
        seconds = given.get("second_per_grid_ts")
        values = torch.as_tensor(given["pixel_values_videos"])
        found += _by_grid(
            values, given.get("video_grid_thw"), patch, 1.0 if seconds is None else seconds
        )
    return found
