"""Runs the GPU tests and benchmarks with this Python's torch, and prints one table.

It needs no network and installs nothing. Options that are not listed here go to
benchmarks/gpu_steps.py, for the part `steps`. See docs/hardware.md.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from gpu_site import GET_KIT, ROOT, Site

FIRST_PARTS = ("self-check", "sanitizer", "cpp-tests", "python-tests", "short-steps")
PARTS = (*FIRST_PARTS, "learning", "sanitizer-ops", "kernels", "context", "steps")
BENCHMARKS = ("short-steps", "kernels", "context", "steps")

SELF_CHECK = """\
import sys
from burnish import devices
from burnish._native import engine
device, home = sys.argv[1:]
assert engine.__file__.startswith(home), f"another install is in the way: {engine.__file__}"
types = ["bfloat16", "float32"] + ["float16"] * (device == "cuda")
# Some GPUs lack FP8 units, and only Hopper has blockwise scales.
optional = {"fp8", "fp8_blocks"}
failed = set()
for dtype in types:
    report = engine.kernel_report(device, dtype, every_op=True)
    print(f"> {dtype}: {report['failed'] or str(len(report['fused'])) + ' kernels pass'}")
    failed |= report["failed"].keys() - optional
devices.require_kernels(device, "bfloat16")
sys.exit(bool(failed))
"""
# Only Burnish's own kernels are checked. torch and cuBLAS provoke API errors when they probe.
SANITIZE = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", "--print-limit=20"]
SANITIZE += ["--launch-timeout=0", "--kernel-name", "kns=burnish"]
TEST_SUMMARY = r"^\[ +(PASSED|FAILED|SKIPPED) +\] \d|^(FAILED|ERROR) |^=+ \d+ \w+"


@dataclass
class Job:
    """One process. The table shows the lines of its output that match `telling`."""

    name: str
    command: list[str | Path]
    telling: str = "^$"
    variables: dict[str, str] = field(default_factory=dict)
    must_say: str = ""


class Check:
    def __init__(self, args: argparse.Namespace, for_steps: list[str]) -> None:
        self.args, self.for_steps = args, for_steps
        given = {"data": args.data, "tokenizer": args.tokenizer}
        self.inputs = [f"--{name}={path.resolve()}" for name, path in given.items() if path]
        self.deadline: float = time.monotonic() + args.seconds
        self.site = Site(args.build_dir.resolve(), args.installed)
        self.out = Path(os.environ.get("OUT") or self.site.folder / "out").resolve()
        self.out.mkdir(parents=True, exist_ok=True)
        self.failed = False
        self.lines: list[str] = []
        self.tables: list[str] = []
        # A second check into the same folder adds to these.
        self.log = self.out / "log.txt"
        table = self.out / "table.txt"
        self.earlier = table.read_text(encoding="utf-8") + "\n" if table.exists() else ""

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def environment(self) -> dict[str, str]:
        variables = {
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "BURNISH_TEST_BUILD": str(self.site.tests),
        }
        if self.args.device == "cuda":
            variables["BURNISH_TEST_DEVICE"] = "cuda"
        return os.environ | self.site.variables | variables

    def run(self, jobs: list[Job], limit: float) -> bool:
        """Runs the jobs side by side, and reports each as it ends. Says whether all succeeded."""
        start, limit = time.monotonic(), min(limit, self.left())
        running: dict[subprocess.Popen[bytes], tuple[Job, Path]] = {}
        passed = []

        def finish(process: subprocess.Popen[bytes]) -> None:
            job, log = running.pop(process)
            status, seconds = process.poll(), time.monotonic() - start
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
            process.wait()
            text = log.read_text(encoding="utf-8", errors="replace")
            if status is None or status < 0:
                text += f"\nEnded by signal {-status}." if status else "\nStopped, out of time."
            elif status == 0 and not re.search(job.must_say, text):
                status, text = 1, text + "\nIt checked nothing."
            passed.append(status == 0)
            self.note(job, f"{'ok' if status == 0 else 'FAILED'}, {seconds:.0f} s", text)

        try:
            for job in jobs:
                log = self.site.root / f"{len(running)}.log"
                with log.open("w", encoding="utf-8") as file:
                    process = subprocess.Popen(
                        job.command,
                        cwd=ROOT,
                        env=self.environment() | job.variables,
                        stdout=file,
                        stderr=file,
                        start_new_session=True,
                    )
                running[process] = job, log
            while running and time.monotonic() < start + limit:
                time.sleep(0.1)
                for process in [process for process in running if process.poll() is not None]:
                    finish(process)
        finally:
            for process in list(running):
                finish(process)
        return all(passed)

    def note(self, job: Job, outcome: str, text: str = "") -> None:
        with self.log.open("a", encoding="utf-8") as log:
            log.write(f"\n#### {job.name}: {outcome}\n{text}\n")
        lines = [line for line in text.splitlines() if line.strip()]
        shown = [line for line in lines if re.search(job.telling, line)][:5]
        if outcome.startswith("FAILED"):
            self.failed = True
            shown += [line for line in lines[-3:] if line not in shown]
        details = "".join(f"\n    {line[:200]}" for line in shown)[:600]
        self.lines.append(f"{job.name}: {outcome}{details}")
        print(self.lines[-1], flush=True)
        self.report()

    def report(self) -> str:
        text = "\n\n".join(["\n".join(self.lines), *self.tables])
        (self.out / "table.txt").write_text(self.earlier + text + "\n", encoding="utf-8")
        return text if len(text) < 9900 else text[:9800] + "\nThe rest is in table.txt."

    def provide_engine(self, architecture: str | None) -> bool:
        obstacle = self.site.use_kit()
        self.note(Job("engine", []), f"building, as {obstacle}" if obstacle else "from the kit")
        if not obstacle:
            return True

        def step(*command: str | Path) -> bool:
            telling = r"\berror\b|CMake Error|undefined reference"
            return self.run([Job("build", list(command), telling)], self.left())

        with_tests = not {"cpp-tests", "sanitizer-ops"}.isdisjoint(self.args.parts)
        return self.site.build(step, architecture, with_tests, self.args.jobs)

    def tests(self) -> list[Job]:
        """A device-side error poisons its whole process, so each file of tests has its own."""
        parts, device = self.args.parts, self.args.device
        home = "" if self.args.installed else str(self.site.root)
        self_check = [sys.executable, "-c", SELF_CHECK, device, home]
        binary = self.site.tests / "burnish_tests"
        jobs = [Job("self-check", self_check, "^> ")] * ("self-check" in parts)
        if "cpp-tests" in parts:
            passed = r"PASSED  \] [1-9]"
            jobs.append(
                Job("cpp-tests", [binary, "--gtest_filter=*Gpu*"], TEST_SUMMARY, {}, passed)
            )
        if "python-tests" in parts:
            pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
            for path in sorted(ROOT.glob("tests/device/test_*.py")):
                # A backend that hangs must not lose the other's results.
                for backend in ("gloo", "nccl") if path.stem == "test_ranks" else ("",):
                    scratch = f"--basetemp={self.site.root / path.stem}{backend}.tmp"
                    command = [*pytest, scratch, "-k", backend, path]
                    jobs.append(Job(f"{path.name} {backend}".strip(), command, TEST_SUMMARY))
        if "learning" in parts:
            script = [sys.executable, "benchmarks/gpu_learning.py", f"--device={device}"]
            script += ["--steps=4"] * (device == "cpu")
            jobs.append(Job("learning", [*script, *self.inputs], "first loss|^Relative gap"))
        op_table = [binary, "--gtest_filter=Table/GpuOps.*:Gpu.*Attention*"]
        for part, command in (("sanitizer", self_check), ("sanitizer-ops", op_table)):
            if part not in parts:
                continue
            if device == "cpu" or not shutil.which(SANITIZE[0], path=self.site.variables["PATH"]):
                self.note(Job(part, []), "not run, as it needs a GPU and compute-sanitizer")
                continue
            # Inside the allocator's large blocks, an overrun would go unseen.
            uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            for tool in ("memcheck", "racecheck", "synccheck"):
                words = [*SANITIZE, f"--tool={tool}", *command]
                telling = r"SUMMARY|Invalid|Race reported|Barrier error|Error:"
                jobs.append(Job(f"{part}, {tool}", words, telling, uncached, "SUMMARY"))
        runnable = [job for job in jobs if binary not in job.command or binary.exists()]
        for job in jobs:
            if job not in runnable:
                self.note(job, "FAILED", f"Not built. If GoogleTest is missing: {GET_KIT}")
            job.variables = job.variables | {"OMP_NUM_THREADS": "2"}  # They share the cores.
        return runnable

    def benchmark(self, name: str) -> None:
        shared = name != "steps" and "steps" in self.args.parts
        limit = self.left() / 3 if shared else self.left()
        script, more = {
            "short-steps": ("steps", ["--short"]),
            "kernels": ("kernels", []),
            "context": ("context", []),
            "steps": ("steps", [*self.inputs, *self.for_steps]),
        }[name]
        results = self.site.root / f"{name}.json"
        # It ends by itself a little before it would be stopped.
        options = [f"--device={self.args.device}", f"--seconds={limit - 12}", f"--out={results}"]
        try:
            command = [sys.executable, f"benchmarks/gpu_{script}.py", *options, *more]
            self.run([Job(name, command)], limit)
        finally:
            if results.exists():
                found = json.loads(results.read_text(encoding="utf-8"))
                self.tables.append(found.pop("table"))
                with (self.out / "profiles.txt").open("a", encoding="utf-8") as file:
                    file.write(found.pop("profiles", ""))
                with (self.out / "results.jsonl").open("a", encoding="utf-8") as file:
                    print(json.dumps({"part": name, "machine": self.lines[0], **found}), file=file)

    def everything(self) -> None:
        import torch

        machine, architecture = "A rehearsal on the CPU, whose metrics mean nothing", None
        if self.args.device == "cuda":
            gpu = torch.cuda.get_device_properties(0)
            machine = f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB"
            architecture = f"{gpu.major}{gpu.minor}"
        self.lines.append(f"{machine}; torch {torch.__version__}; {time.strftime('%F %R')}")
        print(f"{self.lines[0]}; results in {self.out}", flush=True)
        if not (self.args.installed or self.provide_engine(architecture)):
            return
        self.site.write_script()
        self.run(self.tests(), self.args.test_seconds)
        for name in BENCHMARKS:
            if name in self.args.parts:
                self.benchmark(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=FIRST_PARTS)
    parser.add_argument("--seconds", type=float, help="for everything (570; 3600 to rehearse)")
    parser.add_argument("--test-seconds", type=float, help="for the tests (110; 3600 to rehearse)")
    parser.add_argument("--data", type=Path, help="GSM8K as JSONL, for learning and steps")
    parser.add_argument("--tokenizer", type=Path, help="a folder with a tokenizer and config.json")
    parser.add_argument("--installed", action="store_true", help="use the installed Burnish")
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build/gpu")
    parser.add_argument("--jobs", type=int, default=min(16, len(os.sched_getaffinity(0))))
    args, for_steps = parser.parse_known_args()
    if for_steps and "steps" not in args.parts:
        parser.error(f"{' '.join(for_steps)} is unknown, or needs --parts steps")
    if "learning" in args.parts and not (args.data and args.tokenizer):
        parser.error("the part learning needs --data and --tokenizer")
    args.seconds = args.seconds or (570 if args.device == "cuda" else 3600)
    args.test_seconds = args.test_seconds or (110 if args.device == "cuda" else 3600)
    if not find_spec("torch"):
        raise SystemExit(f"{sys.executable} has no torch. Set PYTHON to a Python that has.")
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no CUDA GPU. --device cpu rehearses.")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped from outside."))
    check = Check(args, for_steps)
    try:
        check.everything()
    finally:
        if len(check.lines) > 1:
            print(f"\n{check.report()}", flush=True)
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
