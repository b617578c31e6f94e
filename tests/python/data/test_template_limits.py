"""Chat templates that loop or explode are rejected. Published ones render as in transformers."""

import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny

from burnish.data.tokenize import template_limits
from burnish.data.tokenize.template_limits import TemplateLimitError, apply_chat_template

PUBLISHED = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
HELLO = [{"role": "user", "content": "hello"}]
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TIDE = {"name": "tide", "description": "The water's height", "parameters": PORT}
TOOLS = [{"type": "function", "function": TIDE}]
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def doubling(start, step):
    return (
        f"{{% set n = namespace(x={start}) %}}{{% for i in range(60) %}}{{% set n.x = {step} %}}"
        "{% endfor %}{{ n.x }}"
    )


EXPLODING = {
    "ranges": LOOPS,
    "filtered ranges": LOOPS.replace("b in range(99999)", "b in range(99999) if false"),
    "macro": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
    "{{ f(60) }}",
    "recursive loop": "{% for i in [1, 2] recursive %}{% if loop.depth < 60 %}{{ loop([1, 2]) }}"
    "{% endif %}{% endfor %}",
    "text times": "{{ 'a' * 10 ** 12 }}",
    "times text": "{% set x = 1000000000000 * messages[0].content %}",
    "list times": "{{ ([0] * 10 ** 12) | length }}",
    "power": "{{ 9 ** (9 ** 9) }}",
    "squares": doubling(3, "n.x * n.x"),
    "plus": doubling("'a'", "n.x + n.x"),
    "tilde": doubling("'a'", "n.x ~ n.x"),
    "lists": doubling("[]", "[n.x, n.x]"),
    "replace": doubling("'aa'", "n.x.replace('a', n.x)"),
    "replace filter": doubling("'aa'", "n.x | replace('a', n.x)"),
    "join": doubling("'aaa'", "n.x.join(n.x)"),
    "join filter": doubling("'aaa'", "n.x | join(n.x)"),
    "center": "{{ 'a' | center(1000000000000) }}",
    "mapped center": "{{ ['a'] | map('center', 1000000000000) | list }}",
    "ljust": "{{ 'a'.ljust(1000000000000) }}",
    "indent": "{{ 'a\nb' | indent(1000000000000) }}",
    "json indent": "{{ messages | tojson(indent=1000000000000) }}",
    "percent": "{{ '%1000000000000s' % 'a' }}",
    "format": "{{ '{:>1000000000000}'.format('a') }}",
    "output": "{% set x = 'a' * 99999 %}{% for i in range(999) %}{{ x }}{% endfor %}",
    "size": "a" * 500_001,
}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.tokenizer()


def render(tokenizer, template, messages=HELLO, **options):
    return apply_chat_template(
        tokenizer, messages, chat_template=template, tokenize=False, **options
    )


def tool_chat(calls):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    for n in range(calls):
        call = {"type": "function", "function": {"name": "tide", "arguments": {"port": str(n)}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "tide", "content": f"{n} m"})
    return [*messages, {"role": "assistant", "content": "High.", "reasoning_content": "Hm."}]


@pytest.mark.parametrize("name", EXPLODING)
def test_an_exploding_template_is_rejected(tokenizer, monkeypatch, name):
    monkeypatch.setattr(template_limits, "MAX_STEPS", 200_000 if name != "output" else 10**7)
    with pytest.raises(TemplateLimitError, match="chat_template_path"):
        render(tokenizer, EXPLODING[name])


@pytest.mark.parametrize("path", PUBLISHED[::12], ids=lambda path: path.stem)
def test_published_templates_render_as_in_transformers(tokenizer, path):
    def result_of(apply, *args, **options):
        try:
            return apply(*args, chat_template=path.read_text(), tokenize=False, **options)
        except Exception as error:
            return repr(error)

    for messages, options in [
        (HELLO, {"add_generation_prompt": True}),
        ([*HELLO, {"role": "assistant", "content": "Good day"}], {}),
        (tool_chat(3), {"tools": TOOLS}),
    ]:
        ours = result_of(apply_chat_template, tokenizer, messages, **options)
        assert ours == result_of(tokenizer.apply_chat_template, messages, **options)


def test_the_limits_grow_with_the_chat(tokenizer, monkeypatch):
    monkeypatch.setattr(template_limits, "MAX_STEPS", 100)
    long = [{"role": "user", "content": "a" * 3_000_000}, *HELLO * 500]
    assert len(render(tokenizer, tiny.CHATML, long)) > 3_000_000


def limit_error(tokenizer):
    with pytest.raises(TemplateLimitError) as caught:
        render(tokenizer, LOOPS)
    return str(caught.value)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_the_error_is_the_same_in_a_thread_and_a_forked_worker(tokenizer):
    forking = multiprocessing.get_context("fork")
    for pool in (ProcessPoolExecutor(1, forking), ThreadPoolExecutor(1)):
        with pool:
            assert pool.submit(limit_error, tokenizer).result() == limit_error(tokenizer)


@pytest.mark.parametrize(
    "line",
    [
        "sft --dataset_name rows.jsonl --skip_bad_rows",
        "inspect rows.jsonl",
        "chat --prompt hello",
        "grpo --dataset_name rows.jsonl --reward_funcs think_format_reward",
        "export --output_dir out --dataset_name rows.jsonl --quantization int8",
    ],
)
def test_each_command_rejects_a_looping_template(burnish, tiny_model, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(template_limits, "MAX_STEPS", 200_000)
    shutil.copytree(tiny_model(), "model")
    Path("model/chat_template.jinja").write_text(LOOPS + tiny.CHATML)
    row = {"messages": [*HELLO, {"role": "assistant", "content": "Good day"}]}
    Path("rows.jsonl").write_text(f"{json.dumps(row)}\n" * 8)
    _, err = burnish(*line.split(), "--model_name_or_path", "model", status=2)
    assert "error: the chat template takes more than its limit" in err


def test_a_transformers_that_cannot_be_limited_is_named(monkeypatch):
    monkeypatch.delattr("transformers.utils.chat_template_utils._compile_jinja_template")
    with pytest.raises(TemplateLimitError, match="install an earlier transformers"):
        template_limits._environment.__wrapped__()
