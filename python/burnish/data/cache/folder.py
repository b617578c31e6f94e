"""The cache folder, and keys that cover everything that the tokens depend on."""

import hashlib
import os
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import Any

import burnish
from burnish.console import note

DAY = 86_400
RETENTION_DAYS = 30
_SUFFIXES = (".tokens", ".rows", ".tokenizer", ".digest")
_MEMOIZE_FROM_BYTES = 8 << 20  # Smaller files are simply hashed again.
_SETTLE_SECONDS = 3  # After this long, any further write must change a file's timestamps.
_LIBRARIES = (
    *("burnish", "transformers", "tokenizers", "jinja2", "sentencepiece"),
    *("pyarrow", "numpy", "pillow"),
)


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:40]


def file_stamp(path: Path) -> tuple[int, ...]:
    """Changes with any write. It includes ctime, which unlike mtime cannot be set back."""
    found = path.stat()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def source_digest(package: Path) -> str:
    """Hashes every module under `package`, with its path."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        source = path.read_bytes()
        digest.update(f"{path.relative_to(package)!a} {len(source)} ".encode() + source)
    return digest.hexdigest()


@cache
def code_fingerprint() -> str:
    """Identifies the code that turns rows into tokens: Burnish's own, and its libraries'.

    The whole package is hashed, so that no list of modules can go stale when one is moved or added.
    """
    versions = []
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append((name, version(name)))
    return cache_key(versions, source_digest(Path(burnish.__file__).parent))


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def open(cls, configured: str | None) -> "Cache | None":
        """Returns None, with a note, if the folder is not writable."""
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = Path(configured or os.environ.get("BURNISH_CACHE") or f"{home}/burnish")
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

    def path(self, suffix: str, *parts: Any) -> Path:
        """The file for this key, which may not exist. It is marked as used."""
        path = self.folder / f"{cache_key(code_fingerprint(), *parts)}{suffix}"
        with suppress(OSError):
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
        return path

    def write(self, path: Path, content: bytes) -> None:
        """Writes a small file atomically. Failures are ignored, as the file is optional."""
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
        """The SHA-256 of a file. For a large one it is memoized until the file changes."""
        before = file_stamp(path)
        memo = (
            self.path(".digest", path.resolve(), before)
            if before[2] >= _MEMOIZE_FROM_BYTES
            else None
        )
        with suppress(OSError, ValueError):
            if memo and len(known := memo.read_text()) == 64:
                return known
        settled = time.time() - max(before[3:]) / 1e9 > _SETTLE_SECONDS
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        if memo and settled and file_stamp(path) == before:
            self.write(memo, digest.hexdigest().encode())
        return digest.hexdigest()

    def prune(self) -> None:
        """Removes cache files that have long been unused, and partial ones from killed runs."""
        for path in self.folder.iterdir():
            key, _, rest = path.name.lstrip(".").partition(".")
            if len(key) != 40 or not f".{rest}".startswith(_SUFFIXES):
                continue
            with suppress(OSError):
                found = path.stat()
                idle = time.time() - max(found.st_atime, found.st_mtime)
                if idle > DAY * (1 if path.suffix == ".partial" else RETENTION_DAYS):
                    path.unlink()
