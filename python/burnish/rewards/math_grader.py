"""Compares mathematical answers with math-verify, in a subprocess.

SymPy can hang on an answer such as 9^{9^{9^9}}, inside C code where no signal handler runs.
math-verify's own timeouts use SIGALRM, which needs the main thread and fires early on a busy
machine. Here a CPU timer kills the subprocess instead, and the next answer starts a new one.
"""

import atexit
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from functools import cache
from importlib import import_module
from typing import Any

from burnish.errors import RunError

CPU_SECONDS = 5.0  # per answer

_DELIMITED = re.compile(r"\\boxed|\\fbox|\\[(\[]|(?<!\\)\$[^$]*[^$\\]\$")
_FINAL_LINE = re.compile(r"####[ \t]*([^\n#]+?)\s*\Z")  # as in GSM8K
_STATED = re.compile(r"(?:answer is:?|answer:|<answer>)\s*([^\n<]*)", re.IGNORECASE)
_FUNCTION = re.compile(r"(?<![\\a-z])(sqrt|sin|cos|tan|log|ln|exp|pi)(?![a-z])")
# These words change an adjacent value, so they stay in its formula: "not 12" is not 12.
_OPERATORS = (
    "and|or|not|than|least|most|minus|negative|mod|half|twice|squared|cubed"
    "|hundred|thousand|million|billion|trillion"
)
# Matches a LaTeX command with its text argument, or captures a word of prose.
_WORD = re.compile(
    r"\\(?:text\w*|math\w*|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+"
    rf"|(?<![^\s(*])(?<!\+ )(?!(?i:{_OPERATORS})\b)"
    r"([A-Za-z]{3,}|is|so|of)(?![^\s.,:;!?)*])(?! \+)"
)


def _has_words(text: str) -> bool:
    return any(word[1] for word in _WORD.finditer(_FUNCTION.sub("", text)))


def _formulas(text: str, punctuation: str = ",:;!") -> list[str]:
    """The spans of undelimited math between the words of `text`."""
    text = _FUNCTION.sub(r"\\\1", re.sub(r"sqrt\(([^()]*)\)", r"sqrt{\1}", text))
    marked = _WORD.sub(lambda word: "\n" if word[1] else word[0], text)
    parts = [
        part.strip(f" \t\r*${punctuation}").rstrip(".").strip("*") for part in marked.split("\n")
    ]
    needed = r"[\d\\]" if _has_words(text) else r"\S"
    return [part for part in parts if re.search(needed, part)]


class _MathVerify:
    def __init__(self) -> None:
        self.library = import_module("math_verify")
        units = import_module("latex2sympy2_extended").NormalizationConfig(units=True)
        self.stated_latex = self.library.LatexExtractionConfig(
            try_extract_without_anchor=False, boxed_match_priority=0, normalization_config=units
        )

    def parse(self, text: str, **options: Any) -> Any:
        return self.library.parse(text, parsing_timeout=None, **options)

    def formula(self, text: str) -> Any:
        """Without delimiters, math-verify would read 2 from `2\\sqrt{3}`."""
        return self.parse(f"\\boxed{{{text}}}")

    def solution(self, text: str) -> Any:
        if final := _FINAL_LINE.search(text):
            text = final[1]
        if _DELIMITED.search(text):
            return self.parse(text)
        if _has_words(text):
            found = _formulas(text)
        else:  # Here `!` is a factorial, and a matrix may take several lines.
            found = _formulas(text.replace("\n", " ") if "\\begin" in text else text, ",:;")
        return self.formula(found[-1]) if found else []

    def answer(self, text: str) -> Any:
        """Extracts LaTeX as TRL does, or else the only formula that is marked or stands alone."""
        options = {"extraction_config": [self.stated_latex], "extraction_mode": "first_match"}
        final = _FINAL_LINE.search(text)
        if (not final or "\\boxed" in text) and (latex := self.parse(text, **options)):
            return latex
        marked = [final[1]] if final else _STATED.findall(text)
        if not marked and _has_words(text):
            return []
        found = _formulas(marked[-1] if marked else text)
        return self.formula(found[0]) if len(found) == 1 else []

    def grade(self, solution: str, completion: str) -> float | None:
        if not (expected := self.solution(solution)):
            return None
        return float(self.library.verify(expected, self.answer(completion), timeout_seconds=None))


def serve() -> None:
    """The subprocess: grades one request per line of stdin, until that is closed."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # An interrupted run still finishes its step.
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    grader = _MathVerify()
    grader.grade("$x+1$", "\\boxed{1+x}")  # The parser's first use is slow.
    for line in sys.stdin:
        solution, completion, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        reward = grader.grade(solution, completion)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reward), file=replies, flush=True)


class _Client:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[str] | None = None
        atexit.register(self.stop)

    def stop(self) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        process.kill()
        process.communicate()
        return process.returncode

    def grade(self, solution: str, completion: str) -> float | None:
        # It inherits this process's sys.path, so that it imports nothing from the working folder.
        program = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
        with self.lock:
            process = self.process = self.process or subprocess.Popen(
                [sys.executable, "-c", program, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            reply = ""
            try:
                print(
                    json.dumps([solution, completion, CPU_SECONDS]), file=process.stdin, flush=True
                )
                reply = process.stdout.readline()
            except BrokenPipeError:
                pass
            finally:  # After an interrupt, a late reply would be matched to the next request.
                status = None if reply else self.stop()
        if reply:
            reward: float | None = json.loads(reply)
            return reward
        if status == -signal.SIGPROF:
            return 0.0
        raise RunError("the math-verify subprocess died. Check that `import math_verify` works.")


@cache
def _client(_process_id: int) -> _Client:
    """A forked process must not share its parent's pipes."""
    return _Client()


def grade(solution: str, completion: str) -> float | None:
    """1 if the completion's answer equals the solution's, and None if the solution has none."""
    return _client(os.getpid()).grade(solution, completion)
