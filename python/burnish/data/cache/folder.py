"""The folder where tokens are kept, and keys that change with all that the tokens depend on."""

import hashlib
import os
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import Any

from burnish.console import note

DAY = 86_400
KEPT_DAYS = 30
_ENDINGS = (".tokens", ".rows", ".tokenizer", ".digest")
_REMEMBERED_FROM = 8 << 20  # Smaller files are simply read again.
_SETTLED = 3  # seconds, after which a write could no longer leave a file's times as they were


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:40]


def file_stamp(path: Path) -> tuple[int, ...]:
    """It changes with any write. Unlike the time of modification, ctime cannot be set back."""
    found = path.stat()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


@cache
def code_fingerprint() -> str:
    """Stands for the code that turns rows into tokens: this package's own, and its libraries'."""
    package = Path(__file__).parents[2]
    sources = [*sorted(package.glob("data/**/*.py")), *sorted(package.glob("tokenizer/*.py"))]
    sources += [package / "models/processor.py"]
    versions = []
    for name in (
        "burnish",
        "transformers",
        "tokenizers",
        "jinja2",
        "sentencepiece",
        "pyarrow",
        "numpy",
        "pillow",
    ):
        with suppress(PackageNotFoundError):
            versions.append((name, version(name)))
    return cache_key(versions, [path.read_bytes() for path in sources if path.exists()])


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def open(cls, named: str | None) -> "Cache | None":
        """None, with a note, if the folder cannot be written."""
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = Path(named or os.environ.get("BURNISH_CACHE") or f"{home}/burnish")
        try:
            folder = folder.expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
        except (OSError, RuntimeError) as error:
            note(
                f"tokens are not cached, as {folder} cannot be written ({error}). Set "
                "dataset_cache_dir."
            )
            return None
        return cls(folder)

    def path(self, ending: str, *parts: Any) -> Path:
        """The file for this key, which may not exist. It is marked as used."""
        path = self.folder / f"{cache_key(code_fingerprint(), *parts)}{ending}"
        with suppress(OSError):
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
        return path

    def write(self, path: Path, content: bytes) -> None:
        """For small files that are only a help, so a failure is none."""
        with (
            suppress(OSError),
            NamedTemporaryFile(
                dir=self.folder, prefix=f".{path.name}.", suffix=".partial", delete=False
            ) as file,
        ):
            file.write(content)
            file.close()
            Path(file.name).replace(path)

    def digest(self, path: Path) -> str:
        """Of a file's bytes. That of a large one is remembered until anything touches it."""
        before = file_stamp(path)
        memo = (
            self.path(".digest", path.resolve(), before) if before[2] >= _REMEMBERED_FROM else None
        )
        with suppress(OSError, ValueError):
            if memo and len(known := memo.read_text()) == 64:
                return known
        settled = time.time() - max(before[3:]) / 1e9 > _SETTLED
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        if memo and settled and file_stamp(path) == before:
            self.write(memo, digest.hexdigest().encode())
        return digest.hexdigest()

    def prune(self) -> None:
        """Removes its own files that have long been unused, and those that killed runs left."""
        for path in self.folder.iterdir():
            key, _, rest = path.name.lstrip(".").partition(".")
            if len(key) != 40 or not f".{rest}".startswith(_ENDINGS):
                continue
            with suppress(OSError):
                found = path.stat()
                idle = time.time() - max(found.st_atime, found.st_mtime)
                if idle > DAY * (1 if path.suffix == ".partial" else KEPT_DAYS):
                    path.unlink()
