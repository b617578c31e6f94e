"""Loads and decodes images as they would be displayed: upright, in 8-bit RGB."""

import base64
import io
import os
import struct
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from burnish.data.errors import Notify, RowError, short_repr

# Restricted, since Pillow decodes some other formats by running external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_URL_TIMEOUT_SECONDS = 60
_PHOTOMETRIC = 262  # TIFF's PhotometricInterpretation tag


class ImageLimits(NamedTuple):
    pixels: int
    urls: bool

    @property
    def bytes(self) -> int:
        return 8 * self.pixels + (1 << 24)


class ImageBytes(NamedTuple):
    name: str  # for messages
    content: bytes
    path: Path | None = None
    reference: str | None = None  # the path as written in the row; for a frame, its folder
    is_frame: bool = False


class FramePath(NamedTuple):
    """A video frame that was found by listing a folder."""

    path: Path
    reference: str


def resolve_path(given: Any, folder: Path | None, notify: Notify) -> Path:
    """Resolves a path against the data file's folder, or else the working directory."""
    text = os.fspath(given)
    path = Path(unquote(urlsplit(text).path) if text.startswith("file://") else text)
    with suppress(RuntimeError):
        path = path.expanduser()
    near_data = (folder or Path()) / path
    if not os.path.exists(near_data) and os.path.exists(path):  # noqa: PTH110 (these never raise)
        notify(
            "an image was not found next to the data file, and was read from the working directory."
        )
        return path.absolute()
    return near_data.absolute()


def read_file(path: Path, limits: ImageLimits) -> ImageBytes:
    name = repr(str(path))
    try:
        if not path.is_file():
            raise RowError(f"the image {name} is missing. Put it there, or fix the path.")
        if path.stat().st_size > limits.bytes:
            raise RowError(f"{name} is too large for an image. Raise max_image_pixels.")
        return ImageBytes(name, path.read_bytes(), path)
    except OSError as error:
        raise RowError(f"the image {name:.300} cannot be read: {error.strerror}.") from None


def _download(url: str, limits: ImageLimits) -> ImageBytes:
    from http.client import HTTPException
    from urllib.request import urlopen

    name = repr(url[:200])
    if not limits.urls:
        raise RowError(f"the image {name} is a URL. Download it, or set allow_image_urls.")
    try:
        with urlopen(url, timeout=_URL_TIMEOUT_SECONDS) as response:
            content = response.read(limits.bytes + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise RowError(f"the image {name} cannot be fetched ({error}). Fix the URL.") from None
    if len(content) > limits.bytes:
        raise RowError(f"{name} is too large for an image. Raise max_image_pixels.")
    return ImageBytes(name, content)


def load_bytes(given: Any, folder: Path | None, limits: ImageLimits, notify: Notify) -> ImageBytes:
    """Accepts a path, a URL, bytes, a PIL image, or a dict that holds one of these."""
    from PIL import Image

    if isinstance(given, FramePath):
        return read_file(given.path, limits)._replace(reference=given.reference, is_frame=True)
    if isinstance(given, Mapping):
        keys = ("bytes", "path", "url", "image", "image_url")
        return load_bytes(next(filter(None, map(given.get, keys)), None), folder, limits, notify)
    if isinstance(given, bytes | bytearray):
        return ImageBytes("in the row", bytes(given))
    if isinstance(given, Image.Image):
        content = io.BytesIO()
        _decode_checked(lambda: given, "in the row", limits).save(content, "PNG", compress_level=1)
        return ImageBytes("in the row", content.getvalue())
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise RowError(f"an image is {short_repr(given)}. Give a path, bytes, or a PIL image.")
    if str(given).lower().startswith(("http://", "https://")):
        return _download(str(given), limits)
    if not str(given).startswith("data:"):
        return read_file(resolve_path(given, folder, notify), limits)._replace(reference=str(given))
    try:
        return ImageBytes("in the row", base64.b64decode(str(given).partition(",")[2]))
    except ValueError as error:
        raise RowError(f"an image's data: URL is not base64 ({error}). Fix it.") from None


def decode(found: ImageBytes, limits: ImageLimits) -> Any:
    """Returns a PIL image in 8-bit RGB, with its EXIF orientation applied."""
    from PIL import Image

    def open_image() -> Any:
        Image.init()
        image = Image.open(
            io.BytesIO(found.content), formats=[f for f in FORMATS if f in Image.OPEN]
        )
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise RowError(
                f"the image {found.name} has several frames or pages, but a model reads only one. "
                "Save them as separate images, or as the frames of a video."
            )
        return image

    return _decode_checked(open_image, found.name, limits)


def _decode_checked(open_image: Any, name: str, limits: ImageLimits) -> Any:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = open_image()
        if image.width * image.height <= limits.pixels:
            return _to_rgb(_apply_exif_orientation(_to_8_bits(image)))
        size = f"has {image.width} x {image.height} pixels, more than {limits.pixels:,}"
        raise RowError(f"the image {name} {size}. Shrink it, or raise max_image_pixels.")
    except RowError:
        raise
    except Image.DecompressionBombError:
        raise RowError(f"the image {name} has more pixels than can be read. Shrink it.") from None
    except Exception as error:  # Decoders raise many exception types.
        known = not isinstance(error, UnidentifiedImageError)
        why = f"is corrupt ({error})" if known else f"is corrupt, or none of {', '.join(FORMATS)}"
        raise RowError(f"the image {name} {why}. Replace it, or remove the row.") from None


def _apply_exif_orientation(image: Any) -> Any:
    from PIL import ImageOps

    image.load()
    try:
        return ImageOps.exif_transpose(image)
    except (SyntaxError, ValueError, struct.error):  # Browsers ignore corrupt EXIF too.
        return image


def _to_8_bits(image: Any) -> Any:
    """Rescales high-bit-depth grayscale, which Pillow would clip at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    import numpy as np
    from PIL import Image

    is_16_bits = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
    white_is_zero = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0
    values = np.asarray(_apply_exif_orientation(image), np.float64)
    transparent = image.info.get("transparency")
    finite = values[np.isfinite(values)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    # Use the first standard range that the values fill reasonably, or else their own maximum.
    ranges = [1] * (image.mode == "F") + [255, 65535]
    top = next(
        (top for top in ranges if high <= top and (top == ranges[0] or high > top / 8)), high
    )
    top = 65535 if is_16_bits else finite.max() if low < 0 else top
    gray = (np.nan_to_num(values, posinf=top, neginf=low) - low) * (255 / (top - low or 1))
    gray = (255 - gray if white_is_zero else gray).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(
        gray if transparent is None else np.where(values == transparent, 255, gray)
    )


def _to_rgb(image: Any) -> Any:
    from PIL import Image, ImageCms

    if image.mode in ("CMYK", "LAB"):
        profile = image.info.get("icc_profile")
        with suppress(ImageCms.PyCMSError):
            if profile:
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(
                    image, io.BytesIO(profile), srgb, outputMode="RGB"
                )
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, "white"), straight.convert("RGBA")
        )
    image = image.convert("RGB")
    image.info = {}
    return image
