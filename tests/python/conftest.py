import json
import os

import pytest

# These tests are of the CPU path, which `device="auto"` would leave on a machine with a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def burnish(capsys):
    from burnish.cli import main

    def run(*words, status=0):
        capsys.readouterr()
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert code == status, err
        return json.loads(out) if "--json" in words and not status else out, err

    return run
