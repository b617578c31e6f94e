"""Ranks that stay up between tests, and run a test's function together."""

import multiprocessing
import os
import tempfile
import traceback

SECONDS = 120
PRELOADED = """burnish.cli.commands pytest transformers.models.auto.tokenization_auto
    transformers.tokenization_utils_tokenizers"""


def _serve(rank, size, folder, cache, pipe):
    from burnish.distributed import launch

    os.environ.update(launch._rank_environment(rank, size, folder), BURNISH_CACHE=cache)
    import torch

    torch.set_num_threads(1)
    while True:
        function, arguments, keywords = pipe.recv()
        try:
            pipe.send((True, function(*arguments, **keywords)))
        except Exception as error:
            pipe.send((False, f"{type(error).__name__}: {error}\n{traceback.format_exc()}"))


class Failed(Exception):
    pass


class Cluster:
    def __init__(self, size):
        # Forked from one process that has done the imports, which take seconds each.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED.split())
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            given = rank, size, self.folder.name, os.environ["BURNISH_CACHE"], theirs
            self.processes.append(context.Process(target=_serve, args=given, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)
        self.whole, self.calls = True, 0

    @property
    def is_spent(self):
        """Each layout leaves Gloo's threads behind, which wake a hundred times a second."""
        return not self.whole or self.calls * len(self.pipes) >= 32

    def __call__(self, function, *arguments, **keywords):
        """Each rank's result. An error on all ranks leaves them fit for more work."""
        self.whole, self.calls, answers = False, self.calls + 1, []
        for pipe in self.pipes:
            pipe.send((function, arguments, keywords))
        for rank, pipe in enumerate(self.pipes):
            errors = [text for done, text in answers if not done]
            assert pipe.poll(20 if errors else SECONDS), f"rank {rank} hangs. {errors}"
            answers.append(pipe.recv())
        errors = [text for done, text in answers if not done]
        self.whole = len(errors) in (0, len(answers))
        assert self.whole, errors
        if errors:
            raise Failed(errors[0])
        return [result for _, result in answers]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()
