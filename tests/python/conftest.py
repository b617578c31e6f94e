import json
import os

import pytest
from require_hub import pytest_runtest_makereport  # noqa: F401

# These tests are of the CPU path, which `device="auto"` would leave on a machine with a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def burnish(capsys):
    from burnish.cli.main import main

    def run(*words, status=0):
        capsys.readouterr()
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert code == status, err
        return json.loads(out) if "--json" in words and not status else out, err

    return run


@pytest.fixture(scope="module")
def ranks():
    """`ranks(4)(function, ...)` runs a function of `layouts` on four ranks."""
    from cluster import Cluster

    clusters = {}

    def of_size(size):
        for other in [n for n, c in clusters.items() if c.is_spent or size != n > 4]:
            clusters.pop(other).close()
        if size not in clusters:
            clusters[size] = Cluster(size)
        return clusters[size]

    yield of_size
    for cluster in clusters.values():
        cluster.close()


@pytest.fixture(scope="session")
def folder_of(tiny_model):
    from layouts import MODELS

    return lambda name: str(tiny_model(MODELS[name][0], **MODELS[name][1]))


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """`layouts.train` in this process, once for each set of arguments."""
    from layouts import train

    found = {}

    def result(method, model, **options):
        key = json.dumps([method, model, options], sort_keys=True)
        if key not in found:
            found[key] = train(method, model, tmp_path_factory.mktemp("alone"), **options)
        return found[key]

    return result
