"""`burnish report` in a real browser, and the trace of `--profile`."""

import json
import random
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from selenium import webdriver

from burnish import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from burnish.errors import InputError
from burnish.logging.report.page import write_report

MARKUP = (
    '</pre></table></title><img src=x onerror="document.title=1"><script>alert(1)</script>&amp;'
)
FIXTURE = Path(__file__).parents[2] / "fixtures/run-v1"


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    for flag in (
        "--headless=new",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("runs"), str(tiny_model("llama"))
    shared = {"max_steps": 5, "logging_steps": 1, "run_name": MARKUP}
    shared["deepspeed"] = {"comet": {"enabled": False, "api_key": "hush"}}
    rows = [{"text": "ab " * n} for n in range(2, 30)]
    args = SFTConfig(folder / "<b>sft", eval_strategy="steps", eval_steps=2, profile=True, **shared)
    SFTTrainer(model, args, train_dataset=rows, eval_dataset=rows[:2]).train()

    def length(completions, log_metric, **_):
        log_metric(MARKUP, 1)
        return [len(set(text)) for text in completions]

    args = GRPOConfig(folder / "grpo", max_completion_length=6, **shared)
    GRPOTrainer(model, length, args, [{"prompt": MARKUP}] * 2).train()
    return folder / "<b>sft", folder / "grpo"


def lines_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def open_page(browser, page):
    browser.get_log("performance")
    browser.get(Path(page).as_uri())
    browser.execute_script("document.querySelectorAll('details').forEach(d => d.open = true)")
    return lambda selector: browser.find_elements("css selector", selector)


def test_the_page_has_every_section_loads_nothing_and_escapes_text(
    burnish, browser, runs, tmp_path
):
    page = tmp_path / "both.html"
    burnish("report", *runs, "--output", page, "--prompt", MARKUP, "--max_new_tokens", 3)
    find = open_page(browser, page)
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requested = {
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    }
    assert requested == {page.as_uri()}
    assert browser.get_log("browser") == []
    assert find("script, img, link, iframe, h1 b") == []
    assert browser.title == "Burnish: <b>sft, grpo"
    text = {section.get_attribute("id"): section.text for section in find("section")}
    assert list(text) == ["Summary", "Curves", "Time", "Data", "Samples", "Options", "Versions"]
    assert text["Samples"].count(MARKUP) == 1 + 8
    assert MARKUP in text["Options"]
    assert "hush" not in (runs[0] / "burnish_run.json").read_text()
    titles = [caption.text for caption in find("#Curves > .grid figcaption")]
    assert titles == [
        "Loss",
        "Reward",
        "rewards/length/mean",
        "Learning rate",
        "Gradient norm",
        "Tokens per second",
        "Peak memory",
    ]
    assert all(word in text["Time"] for word in ("generation", "forward", "backward", "optimizer"))
    assert "rows 28 2" in text["Data"]
    assert "torch 2." in text["Versions"]
    for width in (1300, 400):
        browser.set_window_size(width, 800)
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_curves_agree_with_their_axes(burnish, browser, runs):
    find = open_page(browser, burnish("report", runs[0], "--json")[0]["output"])
    loss = "#Curves > .grid figure:first-child"
    ticks = [(float(t.text), float(t.get_attribute("y"))) for t in find(f"{loss} .value")]
    (low, bottom), (high, top) = ticks[0], ticks[-1]
    for line, key in zip(find(f"{loss} polyline"), ("loss", "eval_loss"), strict=True):
        heights = [float(point.split(",")[1]) for point in line.get_attribute("points").split()]
        read = [low + (y - bottom) / (top - bottom) * (high - low) for y in heights]
        expected = [own[key] for own in lines_of(runs[0]) if key in own]
        assert read == pytest.approx(expected, abs=(high - low) / 200)
        assert line.is_displayed()


def test_a_long_unfinished_run_keeps_its_spike_and_a_small_page(burnish, browser, tmp_path):
    lines = [{"step": i, "loss": 50 if i == 777 else 1, "odd": None} for i in range(1, 20_000)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines) + '{"st')
    err = burnish("report", tmp_path)[1]
    assert "line 20000 cannot be read" in err
    assert "has no burnish_run.json" in err
    assert (tmp_path / "report.html").stat().st_size < 40_000
    find = open_page(browser, tmp_path / "report.html")
    assert find("polygon")[0].size["height"] > 0.8 * find("svg")[0].size["height"]


def test_a_stored_record_opens_and_a_newer_version_is_rejected(burnish, tmp_path):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    assert burnish("report", run)[1] == ""
    assert "<td>sft</td>" in (run / "report.html").read_text()
    record = json.loads((run / "burnish_run.json").read_text())
    for key in record.keys() - {"format_version"}:
        for value in (
            None,
            3,
            "text",
            [1, {"rows": []}],
            {"histogram": 2, "name": [], "config": 1},
        ):
            (run / "burnish_run.json").write_text(json.dumps(record | {key: value}))
            burnish("report", run)
    (run / "burnish_run.json").write_text('{"format_version": 2}')
    assert "later release" in burnish("report", run, status=2)[1]


def test_invalid_runs_are_rejected_and_no_other_file_is_replaced(burnish, runs, tmp_path):
    (own := tmp_path / "notes.html").write_text("mine")
    for argv, message in (
        ((), "needs RUN_DIR"),
        ((tmp_path / "none",), "is not a folder"),
        ((runs[0] / "checkpoint-5",), "has no metrics.jsonl"),
        ((runs[0], runs[0]), "named twice"),
        ((runs[0], "--output", own), "is not a report"),
    ):
        assert message in burnish("report", *argv, status=2)[1]
    assert own.read_text() == "mine"


ODD_VALUES = [
    *(None, True, 0, -1, 0.5, 5e-324, 1e-310, 9e299, -9e299, 1.7e308, 10**400, float("nan")),
    *("", MARKUP, "\0\x1b", "\ud800", "{{ 1 / 0 }}", [], {}, [MARKUP], {MARKUP: MARKUP}),
    [{"role": MARKUP, "content": [1]}, {"rows": 9e299}, {"rows": -1}],
    json.loads("[" * 100 + "]" * 100),
]
PAGE_TAGS = """html meta style title body h1 h2 h3 nav a p section div table tr th td span details
    summary figure figcaption svg line text g circle polygon polyline rect i pre b em"""


def mutate_json(value, rng, rate):
    if rng.random() < rate:
        return rng.choice(ODD_VALUES)
    if isinstance(value, list):
        return [mutate_json(item, rng, rate) for item in value]
    if isinstance(value, dict):
        return {
            MARKUP if rng.random() < rate / 4 else key: mutate_json(item, rng, rate)
            for key, item in value.items()
        }
    return value


def mutate_bytes(content, rng):
    start = rng.randrange(len(content))
    return content[:start] + rng.randbytes(rng.randrange(3)) + content[start + rng.randrange(99) :]


class StartTags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


@pytest.mark.filterwarnings("error")
def test_damaged_run_files_give_a_safe_page_or_an_input_error(runs, tmp_path):
    rng, page, pages = random.Random(0), tmp_path / "report.html", 0
    files = {name: (runs[1] / name).read_text() for name in ("metrics.jsonl", "completions.jsonl")}
    files = {name: list(map(json.loads, text.splitlines())) for name, text in files.items()}
    files["burnish_run.json"] = [json.loads((runs[1] / "burnish_run.json").read_text())]
    for _ in range(100):
        rate = rng.choice([0.003, 0.03, 0.3])
        for name, values in files.items():
            lines = (json.dumps(mutate_json(value, rng, rate)) for value in values)
            content = "\n".join(lines).encode()
            damaged = mutate_bytes(content, rng) if rng.random() < 0.2 else content
            (tmp_path / name).write_bytes(damaged)
        try:
            write_report([tmp_path, FIXTURE][: rng.randint(1, 2)], [], page)
        except InputError as error:
            assert str(tmp_path) in str(error)
            continue
        pages += 1
        html = page.read_text(encoding="utf-8")
        assert not re.search(r"[\x00-\x08\x0e-\x1f]", html)
        for tag, attributes in StartTags(html).found:
            assert tag in PAGE_TAGS.split()
            assert not re.search("nan|inf", attributes.get("points", ""))
    assert 25 < pages < 100


def test_the_phases_fit_in_the_step_and_in_the_trace(runs):
    for line in (own for run in runs for own in lines_of(run) if "loss" in own):
        phases = [value for key, value in line.items() if key.endswith("_seconds")]
        assert 0 < sum(phases) - line["step_seconds"] <= line["step_seconds"]
    events = json.loads((runs[0] / "burnish_trace.json").read_text())["traceEvents"]
    spans = [(e["name"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X"]
    assert sorted(name for name, _, _ in spans if name.startswith("step ")) == [
        f"step {n}" for n in (2, 3, 4)
    ]
    for outer, inner in (
        ("step 2", "forward"),
        ("forward", "layer 1"),
        ("backward", "gemm_into"),
    ):
        _, start, end = next(span for span in spans if span[0] == outer)
        assert any(name == inner and start <= a and b <= end for name, a, b in spans)
    assert not list(runs[1].glob("*trace*"))
