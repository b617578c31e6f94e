"""Reads one image as a person would see it."""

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

# Pillow reads some others by running programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_URL_SECONDS = 60
_PHOTOMETRIC = 262  # a tag of TIFF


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
    asked: str | None = None  # the row's own words for that path, or for the folder that has it
    is_listed: bool = False


class FramePath(NamedTuple):
    """A frame that was found in a folder."""

    path: Path
    asked: str


def resolve_path(given: Any, folder: Path | None, notify: Notify) -> Path:
    """Beside the data file, or else under the working folder."""
    text = os.fspath(given)
    path = Path(unquote(urlsplit(text).path) if text.startswith("file://") else text)
    with suppress(RuntimeError):
        path = path.expanduser()
    beside = (folder or Path()) / path
    if not os.path.exists(beside) and os.path.exists(path):  # noqa: PTH110 (these never raise)
        notify("an image is not beside the data file, and was taken from the working folder.")
        return path.absolute()
    return beside.absolute()


def read_file(path: Path, limits: ImageLimits) -> ImageBytes:
    name = repr(str(path))
    try:
        if not path.is_file():
            raise RowError(f"the image {name} is missing. Put it there, or mend the path.")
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
        with urlopen(url, timeout=_URL_SECONDS) as response:
            content = response.read(limits.bytes + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise RowError(f"the image {name} cannot be fetched ({error}). Mend the URL.") from None
    if len(content) > limits.bytes:
        raise RowError(f"{name} is too large for an image. Raise max_image_pixels.")
    return ImageBytes(name, content)


def load_bytes(given: Any, folder: Path | None, limits: ImageLimits, notify: Notify) -> ImageBytes:
    """From a path, a URL, bytes, an image of Pillow's, or an object that holds one of these."""
    from PIL import Image

    if isinstance(given, FramePath):
        return read_file(given.path, limits)._replace(asked=given.asked, is_listed=True)
    if isinstance(given, Mapping):
        keys = ("bytes", "path", "url", "image", "image_url")
        return load_bytes(next(filter(None, map(given.get, keys)), None), folder, limits, notify)
    if isinstance(given, bytes | bytearray):
        return ImageBytes("in the row", bytes(given))
    if isinstance(given, Image.Image):
        content = io.BytesIO()
        _checked(lambda: given, "in the row", limits).save(content, "PNG", compress_level=1)
        return ImageBytes("in the row", content.getvalue())
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise RowError(
            f"an image is {short_repr(given)}. Give a path, bytes, or an image of Pillow's."
        )
    if str(given).lower().startswith(("http://", "https://")):
        return _download(str(given), limits)
    if not str(given).startswith("data:"):
        return read_file(resolve_path(given, folder, notify), limits)._replace(asked=str(given))
    try:
        return ImageBytes("in the row", base64.b64decode(str(given).partition(",")[2]))
    except ValueError as error:
        raise RowError(f"an image's data: URL is not base64 ({error}). Mend it.") from None


def decode(found: ImageBytes, limits: ImageLimits) -> Any:
    """Upright, in 8-bit RGB."""
    from PIL import Image

    def opened() -> Any:
        Image.init()
        image = Image.open(
            io.BytesIO(found.content), formats=[f for f in FORMATS if f in Image.OPEN]
        )
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise RowError(
                f"the image {found.name} has several frames or pages, and a model reads one. Save "
                "those that it should see as images of their own, or as the frames of a video."
            )
        return image

    return _checked(opened, found.name, limits)


def _checked(opened: Any, name: str, limits: ImageLimits) -> Any:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = opened()
        if image.width * image.height <= limits.pixels:
            return _in_rgb(_upright(_in_8_bits(image)))
        size = f"has {image.width} x {image.height} pixels, more than {limits.pixels:,}"
        raise RowError(f"the image {name} {size}. Shrink it, or raise max_image_pixels.")
    except RowError:
        raise
    except Image.DecompressionBombError:
        raise RowError(f"the image {name} has more pixels than can be read. Shrink it.") from None
    except Exception as error:  # Decoders raise all kinds.
        known = not isinstance(error, UnidentifiedImageError)
        why = f"is corrupt ({error})" if known else f"is corrupt, or none of {', '.join(FORMATS)}"
        raise RowError(f"the image {name} {why}. Replace it, or remove the row.") from None


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    image.load()
    try:
        return ImageOps.exif_transpose(image)
    except (SyntaxError, ValueError, struct.error):  # Viewers pass over damaged EXIF too.
        return image


def _in_8_bits(image: Any) -> Any:
    """Scales wide grey values, which Pillow would clip at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    import numpy as np
    from PIL import Image

    is_16_bits = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
    white_is_zero = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0
    values, clear = np.asarray(_upright(image), np.float64), image.info.get("transparency")
    finite = values[np.isfinite(values)]
    least, most = finite.min(initial=0), finite.max(initial=0)
    # The range is the first usual one that the values fill a fair part of, or else their own.
    usual = [1] * (image.mode == "F") + [255, 65535]
    top = next((top for top in usual if most <= top and (top == usual[0] or most > top / 8)), most)
    top = 65535 if is_16_bits else finite.max() if least < 0 else top
    grey = (np.nan_to_num(values, posinf=top, neginf=least) - least) * (255 / (top - least or 1))
    grey = (255 - grey if white_is_zero else grey).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(grey if clear is None else np.where(values == clear, 255, grey))


def _in_rgb(image: Any) -> Any:
    from PIL import Image, ImageCms

    if image.mode in ("CMYK", "LAB"):
        profile = image.info.get("icc_profile")
        with suppress(ImageCms.PyCMSError):
            if profile:
                screen = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(
                    image, io.BytesIO(profile), screen, outputMode="RGB"
                )
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, "white"), straight.convert("RGBA")
        )
    image = image.convert("RGB")
    image.info = {}
    return image
