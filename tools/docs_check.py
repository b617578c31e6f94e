"""Runs the examples in the README and docs/ as they are written, on a few rows of sample data.

Every fenced block must be one of these, so that no example is left out by accident:

    ```sh or ```python          Runs in its page's own folder, in order.
    ```yaml title="run.yaml"    Is saved under that name, and an example must use it. So may Python.
    ```text or ```cpp           Is output, data or an excerpt, and may hold no command.
    ```sh skip="needs a GPU"    Is reported as skipped, with the reason.

Pages run in parallel, each on one core.

Usage: docs_check.py [PAGE ...]
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FENCE = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```$", re.M | re.S)
COMMAND = re.compile(r"^\s*(\$ )?(burnish|torchrun|make|python3?|pip|cmake) ", re.M)
# Results that pages other than the tutorial take for granted, and the commands that make them.
EARLIER_RUNS = {
    "out/pirate": "burnish sft --config run.yaml",
    "out/full": f"burnish sft --model_name_or_path {MODEL} --output_dir out/full"
    " --dataset_name examples/demo/train.jsonl --max_steps 1 --save_strategy no",
}
# These go first, so that no long page is left to run alone at the end.
SLOWEST = ["methods", "export", "vision", "tutorial"]
MAX_JOBS = 4  # A page takes up to 5 GB of memory.
TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    title: str | None
    skip_reason: str | None

    @property
    def is_run(self) -> bool:
        return self.language in ("sh", "python") and not self.title and not self.skip_reason


def read_blocks(page: Path) -> list[Block]:
    """Raises ValueError for a block that would be neither run nor reported as skipped."""
    source = page.read_text(encoding="utf-8")
    if re.search(r"```|~~~|<pre", FENCE.sub("", source)):
        raise ValueError(f"{page.name}: a code block is not between two lines of three backticks.")
    blocks = []
    for match in FENCE.finditer(source):
        indent, language, info, text = match.groups()
        line = source.count("\n", 0, match.start()) + 1
        attributes = dict(re.findall(r'(\w+)="([^"]+)"', info))
        text = re.sub(f"^{indent}", "", text, flags=re.M)
        place = f"{page.name}:{line}"
        blocks.append(Block(place, language, text, attributes.get("title"), attributes.get("skip")))
    examples = "".join(block.text for block in blocks if block.is_run)
    for block in blocks:
        is_used = block.title and block.title.removesuffix(".py") in examples
        is_excerpt = block.language in ("text", "cpp") and not COMMAND.search(block.text)
        if not (block.is_run or block.skip_reason or is_used or is_excerpt):
            raise ValueError(
                f"{block.place}: this block would not be checked. Mark it as sh or python, give it "
                'a title="FILE" that an example uses, or add skip="REASON".'
            )
    return blocks


def write_inputs(folder: Path, blocks: list[Block]) -> None:
    """Writes the data that the examples name, the tutorial's config, and the page's own files."""
    lines = (ROOT / "examples/demo/train.jsonl").read_text().splitlines()
    chats = [json.loads(line)["messages"] for line in lines[:4]]
    other = [{"role": "assistant", "content": "No."}]
    rows: dict[str, list[dict[str, object]]] = {
        "examples/demo/train": [{"messages": chat} for chat in chats],
        "examples/demo/test": [{"messages": chat} for chat in chats[:2]],
        "pairs": [{"prompt": c[:1], "chosen": c[1:], "rejected": other} for c in chats],
        "labeled": [
            {"prompt": c[:1], "completion": c[1:], "label": i % 2 == 0} for i, c in enumerate(chats)
        ],
        "questions": [{"prompt": "2 + 2 =", "solution": 4}],
        "images": [{"messages": chat, "images": ["page.png"]} for chat in chats[:2]],
    }
    files = {f"{name}.jsonl": "\n".join(map(json.dumps, own)) for name, own in rows.items()}
    files["sums.csv"] = "question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(12))
    files["books/a.txt"] = "\n".join(chat[1]["content"] for chat in chats)
    for block in read_blocks(PAGES["tutorial"]) + blocks:
        if block.title:
            files[block.title] = block.text
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    Image.new("RGB", (96, 64), "white").save(folder / "page.png")
    corpus = ROOT / "tests/fixtures/megatron/uint16.idx"
    shutil.copy(corpus, folder / "corpus_text_document.idx")
    small_ids = bytes(byte % 64 for byte in corpus.with_suffix(".bin").read_bytes())
    (folder / "corpus_text_document.bin").write_bytes(small_ids)


def with_free_port(script: str) -> str:
    """Another program may be listening on the port that the docs show."""
    if "8080" not in script:
        return script
    with socket.create_server(("127.0.0.1", 0)) as server:
        return script.replace("8080", str(server.getsockname()[1]))


class Checker:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.failures: list[str] = []
        self.locks = {name: threading.Lock() for name in EARLIER_RUNS}
        path = [str(Path(sys.executable).parent), os.environ["PATH"], f"{ROOT}/build/llama.cpp/bin"]
        self.env = os.environ | {
            "PATH": os.pathsep.join(path),
            "OMP_NUM_THREADS": "1",
            "BURNISH_CACHE": str(scratch / "cache"),
            "no_proxy": "127.0.0.1," + os.environ.get("no_proxy", ""),
        }
        write_inputs(scratch / "earlier", [])

    def run(self, place: str, command: list[str], folder: Path) -> None:
        start = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                command, cwd=folder, env=self.env, start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=output, stderr=output,
            )  # fmt: skip
            with suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_SECONDS)
            with suppress(ProcessLookupError):  # A block that fails may leave its server running.
                os.killpg(process.pid, signal.SIGKILL)
            status = process.wait()
            output.seek(0)
            details = f"\n{command[-1]}\n{output.read()[-2000:]}" if status else ""
        verdict = "FAILED" if status else "passed"
        print(f"{verdict} in {time.monotonic() - start:3.0f} s: {place}{details}", flush=True)
        if status:
            self.failures.append(place)

    def provide(self, name: str, folder: Path) -> None:
        """Copies an earlier run's output into a page's folder, making it at first use."""
        made = self.scratch / "earlier" / name
        with self.locks[name]:
            if not made.exists():
                self.run(name, ["bash", "-ec", EARLIER_RUNS[name]], self.scratch / "earlier")
        if made.exists():
            shutil.copytree(made, folder / name)

    def reset_earlier_runs(self, block: Block, blocks: list[Block], folder: Path) -> None:
        """Provides the earlier runs that an example names, and clears the others' folders."""
        files = [other.text for other in blocks if other.title and other.title in block.text]
        for name in EARLIER_RUNS:
            shutil.rmtree(folder / name, ignore_errors=True)
            if name in "".join([block.text, *files]):
                self.provide(name, folder)

    def check(self, page: str) -> None:
        blocks, folder = read_blocks(PAGES[page]), self.scratch / page
        write_inputs(folder, blocks)
        for block in blocks:
            if block.skip_reason:
                print(f"skipped: {block.place} {block.skip_reason}", flush=True)
            elif block.is_run:
                if page != "tutorial":
                    self.reset_earlier_runs(block, blocks, folder)
                program = ["bash", "-ec"] if block.language == "sh" else [sys.executable, "-c"]
                self.run(block.place, [*program, with_free_port(block.text)], folder)
        shutil.rmtree(folder)


def main() -> int:
    pages = sys.argv[1:] or list(dict.fromkeys([*SLOWEST, *PAGES]))
    if unknown := [page for page in pages if page not in PAGES]:
        sys.exit(f"There is no page {unknown[0]}. The pages are {', '.join(PAGES)}.")
    jobs = min(len(os.sched_getaffinity(0)), MAX_JOBS)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(jobs) as pool:
        checker = Checker(Path(scratch))
        list(pool.map(checker.check, pages))
    if checker.failures:
        print(f"Failed: {', '.join(checker.failures)}")
    return int(bool(checker.failures))


if __name__ == "__main__":
    sys.exit(main())
