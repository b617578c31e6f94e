"""The docs point only at things that exist. `make test-docs` runs their examples."""

import re
import runpy
import subprocess
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).parents[2]
docs_check = runpy.run_path(str(ROOT / "tools/docs_check.py"))
read_blocks = docs_check["read_blocks"]
PAGES = [*docs_check["PAGES"].values(), ROOT / "CHANGELOG.md"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

# The architecture page and the contributor's guide give paths relative to these.
SOURCE_ROOTS = ["", "src/burnish", "python/burnish"]
# Names with a slash that are not paths in the repository.
NOT_SOURCES = ("burnish/burnish.h", "data/**", "rewards/", "train/loss", "eval/loss")


def prose(page):
    return docs_check["FENCE"].sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (anchor != "" and anchor not in anchors(target))


@pytest.fixture(scope="module")
def files():
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return [name for name in names if (ROOT / name).is_file()]


@each_page
def test_links_and_anchors_exist(page):
    links = re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))
    assert [link for link in links if is_broken(link, page)] == []


@each_page
def test_source_paths_exist(page, files):
    """A C++ or Python module may be named without its extension, and `NAME` stands for any."""
    known = {str(folder) for name in files for folder in PurePosixPath(name).parents}
    known |= {*files, *(str(PurePosixPath(name).with_suffix("")) for name in files)}
    quoted = " ".join(re.findall(r"`([^`\n]+)`", prose(page)))
    code = " ".join(match[4] for match in docs_check["FENCE"].finditer(page.read_text()))
    missing = []
    for path in re.findall(r"(?<![\w./$-])[\w.]+/[\w./*-]*", f"{quoted} {code}"):
        roots = [root for root in SOURCE_ROOTS if str(Path(root, path.split("/")[0])) in known]
        patterns = [str(Path(root, path.replace("NAME", "*"))) for root in roots]
        exists = any(fnmatch(name, pattern) for pattern in patterns for name in known)
        if roots and not exists and not path.startswith((*NOT_SOURCES, "../", "./")):
            missing.append(path)
    assert missing == []


def test_sources_and_messages_name_pages_that_exist(files):
    sources = [name for name in files if not name.startswith(("docs/", "tests/fixtures/"))]
    broken = [
        (name, link)
        for name in sources
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", (ROOT / name).read_text())
        if is_broken(link, ROOT / "README.md")
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+)\.md", prose(ROOT / "README.md")))
    assert linked == docs_check["PAGES"].keys() - {"README"}


@each_page
def test_every_example_is_run_or_says_why_not(page):
    blocks = read_blocks(page)
    assert len(blocks) * 2 == page.read_text().count("```")
    assert page.stem != "tutorial" or not any(block.skip_reason for block in blocks)


@pytest.mark.parametrize(
    "text",
    [
        "```bash\nburnish models\n```\n",
        "```\nburnish models\n```\n",
        "```text\nburnish models\n```\n",
        "```yaml\nmax_steps: 1\n```\n",
        '```yaml title="unused.yaml"\nmax_steps: 1\n```\n',
        "~~~sh\nburnish models\n~~~\n",
        "```sh\nburnish models\n",
    ],
)
def test_an_example_that_would_be_left_out_fails_the_check(tmp_path, text):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(ValueError, match=r"page\.md"):
        read_blocks(tmp_path / "page.md")
