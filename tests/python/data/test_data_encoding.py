"""Ids and labels against TRL, transformers, and real chat templates."""

import copy
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from chats import (
    CHAT,
    FAMILIES,
    TOOL_CHAT,
    TOOLS,
    call,
    examples,
    reply,
    run,
    stopped_ids,
    template,
    tokenizer_for,
    trained,
    user,
)
from transformers import AutoTokenizer

from burnish.data import EncodeOptions, encode, read_rows
from burnish.errors import InputError

DEMO = Path(__file__).parents[3] / "examples" / "demo"


@pytest.fixture(scope="module")
def smol():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def trl_examples(rows, tokenizer, folder, formatting_func=None, **options):
    from datasets import Dataset
    from transformers import GPT2Config, GPT2LMHeadModel
    from trl import SFTConfig, SFTTrainer

    data = SFTTrainer(
        GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1)),
        SFTConfig(folder, max_length=None, use_cpu=True, bf16=False, **options),
        train_dataset=Dataset.from_list(copy.deepcopy(rows)),
        processing_class=copy.deepcopy(tokenizer),
        formatting_func=formatting_func,
    ).train_dataset
    return [(row["input_ids"], row["labels"]) for row in data]


PAIRS = [
    {"prompt": "Colour: ", "completion": "red"},
    {"prompt": "Colour:", "completion": " red<|im_end|>"},
    {"prompt": "", "completion": "naïve 🌊"},
]
CHAT_PAIRS = [
    {"prompt": CHAT[:3], "completion": CHAT[3:]},
    {"prompt": CHAT[:1], "completion": CHAT[1:]},
    {"prompt": CHAT[:1], "completion": [reply("\n\nspaced ")]},
]
MASKED = [{"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1], "assistant_masks": [1, 1, 0]}]
TOOL_ROW = {"messages": TOOL_CHAT, "tools": json.dumps(TOOLS)}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SHAREGPT = [{"from": m["role"], "value": m["content"]} for m in CHAT]


@pytest.mark.parametrize(
    ("family", "rows", "options"),
    [
        (None, [{"text": "naïve 🌊\r\n"}, {"text": "ends<|im_end|>"}, {"text": ""}], {}),
        (None, [{"body": "words", "text": "unused"}], {"dataset_text_field": "body"}),
        (None, [{"q": "2+2", "a": 4}], {"formatting_func": lambda r: f"{r['q']}={r['a']}"}),
        (None, PAIRS, {}),
        (None, PAIRS, {"completion_only_loss": False}),
        (None, [{"messages": CHAT}], {}),
        (None, [{"messages": CHAT}, {"messages": CHAT[:3]}], {"assistant_only_loss": True}),
        (None, [{"conversations": SHAREGPT}], {}),
        (None, CHAT_PAIRS, {}),
        (None, CHAT_PAIRS, {"assistant_only_loss": True}),
        (None, CHAT_PAIRS, {"assistant_only_loss": True, "completion_only_loss": False}),
        (None, [{"input_ids": [5, 6, 2]}], {}),
        (None, [{"input_ids": [5, 6, 7], "labels": [-100, 9, 7]}], {}),
        (None, MASKED, {"completion_only_loss": False}),
        (None, MASKED, {"completion_only_loss": True}),
        ("bos", PAIRS, {}),
        ("bos", CHAT_PAIRS, {}),
        ("qwen2_5", [TOOL_ROW], {"assistant_only_loss": True}),
        ("qwen3", [{**row, **NO_THINKING} for row in CHAT_PAIRS], {}),
        *((family, CHAT_PAIRS, {}) for family in FAMILIES if family not in ("glm4moe", "gptoss")),
    ],
)
def test_ids_and_labels_equal_trls(smol, tmp_path, family, rows, options):
    tokenizer = tokenizer_for(family) if family in FAMILIES else smol
    if family == "bos":
        tokenizer = copy.deepcopy(smol)
        tokenizer.add_bos_token = True
    given = copy.deepcopy(rows)
    ours = examples(run(given, tokenizer, **options))
    assert ours == trl_examples(rows, tokenizer, tmp_path, **options)
    assert given == rows


def test_allowed_markers_in_a_message_give_trls_ids(smol, tmp_path):
    rows = [{"messages": [user("<|im_end|>?"), reply("No")]}]
    ours = examples(run(rows, smol, special_tokens_in_text="allow"))
    assert ours == trl_examples(rows, smol, tmp_path)


def random_chats(count):
    rng = random.Random(0)
    words = ["red", "sky", " ", "\n", "assistant", "user\n", "<b>", "<", "🌊", "{{ x }}", "model"]
    for _ in range(count):
        turns = [{"role": "system", "content": "red"}] * rng.randrange(2)
        for i in range(rng.randrange(2, 8)):
            turns.append((user, reply)[i % 2]("".join(rng.choices(words, k=rng.randrange(1, 5)))))
        yield {"messages": turns}


@pytest.mark.parametrize("family", FAMILIES)
def test_masks_without_markers_equal_those_of_trls_marked_templates(family):
    tokenizer, marked_template = tokenizer_for(family), template(f"{family}_training")
    rows = [{"messages": CHAT}, {"messages": CHAT[:2], **NO_THINKING}, *random_chats(40)]
    rows.append({"messages": [user("Why?"), reply("<think>\nHm\n</think>\n\nSo")]})
    if family in ("llama3_1", "qwen2_5", "qwen3", "glm4moe", "gptoss"):
        rows += [{"messages": TOOL_CHAT[:n], "tools": TOOLS} for n in (2, 3, 4)]
    compared = 0
    options = {"assistant_only_loss": True, "allow_dropped_content": True}
    ours = examples(run(rows, tokenizer, **options))
    marked = examples(run(rows, tokenizer_for(family, marked_template), **options))
    for row, (ids, labels), by_markers in zip(rows, ours, marked, strict=True):
        given = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
        assert ids == stopped_ids(tokenizer, row["messages"], **given)
        oracle = tokenizer.apply_chat_template(
            row["messages"],
            chat_template=marked_template,
            return_assistant_tokens_mask=True,
            **given,
        )
        expected = np.where(oracle["assistant_masks"], oracle["input_ids"], -100).tolist()
        assert by_markers == (oracle["input_ids"], expected)
        if oracle["input_ids"] == ids:
            assert labels == expected, tokenizer.decode(ids)
            compared += 1
    assert compared >= 8


@pytest.mark.parametrize("family", FAMILIES)
def test_only_replies_and_their_end_tokens_are_trained(family):
    tokenizer, stop = tokenizer_for(family), FAMILIES[family][1]
    encoded = run([{"messages": [*CHAT, user("red sky")]}], tokenizer, assistant_only_loss=True)
    end = {"olmo3_think": "<|im_end|>"}.get(family, stop)
    framing = r"<think>\s*</think>|<\|channel\|>final<\|message\|>"
    found = [re.sub(framing, "", text).strip() for text in trained(encoded, tokenizer)]
    assert found == [f"red sky{end}", f"red sky at night{end}"]
    stops = [stop, end] if family == "olmo3_think" else [stop]
    assert tokenizer.convert_ids_to_tokens(encoded.stop_token_ids) == stops
    assert encoded.notices == []


@pytest.mark.parametrize(
    ("family", "stops"),
    [
        ("gptoss", ["<|call|>", "<|return|>"]),
        ("glm4moe", ["<|observation|>", "<|user|>"]),
        ("deepseekv3", [FAMILIES["deepseekv3"][1]]),
        ("qwen3", ["<|im_end|>"]),
    ],
)
def test_tool_calls_are_trained_and_tool_results_are_not(family, stops):
    tokenizer = tokenizer_for(family)
    row = {"messages": TOOL_CHAT} if family == "deepseekv3" else TOOL_ROW  # It prints no tools.
    encoded = run([row], tokenizer, assistant_only_loss=True)
    first, second = trained(encoded, tokenizer)
    assert "noon" in first and first.rstrip().endswith(stops[0])
    assert "Done" in second and not re.search("RESULT|outputs", first + second)
    assert tokenizer.convert_ids_to_tokens(encoded.stop_token_ids) == stops


def test_reasoning_may_be_dropped_from_earlier_turns_on_request():
    tokenizer = tokenizer_for("qwen3")
    chat = [user("a"), reply("b", reasoning_content="B"), user("c")]
    chat.append(reply("d", reasoning_content="D"))
    options = {"assistant_only_loss": True, "allow_dropped_content": True}
    encoded = run([{"messages": chat}], tokenizer, **options)
    assert encoded.tokens.tolist() == tokenizer.apply_chat_template(chat)["input_ids"]
    assert trained(encoded, tokenizer) == ["b<|im_end|>\n", "<think>\nD\n</think>\n\nd<|im_end|>\n"]


@pytest.mark.parametrize(
    "text",
    [
        "{{ messages | map(attribute='content') | join(eos_token) }}",
        "{% for m in messages %}{{ m | tojson }}{% endfor %}",
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{{ loop.previtem.content }}={{ m.content }}{% endif %}{% endfor %}",
        "{% for m in messages %}{{ m.content }}{% endfor %}"
        "{% if false %}{% generation %}{% endgeneration %}{% endif %}",
    ],
)
def test_spans_that_cannot_be_derived_are_rejected(text):
    with pytest.raises(InputError, match="row 0: assistant_only_loss cannot find the replies"):
        run([{"messages": CHAT}], tokenizer_for("smollm2", text), assistant_only_loss=True)


def test_a_templates_own_whitespace_and_braces_survive():
    text = """{% for m in messages %}
      {% set body %}{{ m.content }}{% endset %}
    {{ m.role }}: {
      {%- for word in body.split() %} {{ word }}{% endfor %} }{{ eos_token }}
    {% endfor %}
    {% if add_generation_prompt %}    assistant:{% endif %}"""
    tokenizer = tokenizer_for("smollm2", text)
    encoded = run([{"messages": CHAT[:2]}], tokenizer, assistant_only_loss=True)
    assert trained(encoded, tokenizer) == [" { red sky }<|im_end|>\n"]


def test_eos_is_trained_when_it_is_also_the_pad_token(smol):
    assert smol.pad_token_id == smol.eos_token_id
    encoded = run([{"prompt": "Go:", "completion": c} for c in (" a", " a b c")], smol)
    assert trained(encoded, smol) == [" a<|im_end|>", " a b c<|im_end|>"]
    assert (encoded.labels != -100).sum() == 6
    assert encoded.stop_token_ids == [smol.eos_token_id]


def test_a_straddling_token_is_trained_and_counted(smol):
    encoded = run([PAIRS[1], PAIRS[0], PAIRS[0]], smol)
    assert trained(encoded, smol) == [" red<|im_end|>"] * 3
    (notice,) = encoded.notices
    assert re.match(r"2 of 3 rows \(first: train_dataset, row 1\).*straddles", notice)


def test_rows_with_nothing_to_train_keep_their_location_for_the_engine(smol, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("\n\n".join(json.dumps({"messages": m}) for m in (CHAT, CHAT[:1])))
    encoded = run(path, smol, assistant_only_loss=True)
    assert set(examples(encoded)[1][1]) == {-100}
    assert f"{encoded.location_prefix}{encoded.locations[1]}" == f"{path}, line 3"
    arrays = (encoded.tokens, encoded.labels, encoded.offsets, encoded.locations)
    assert [array.dtype.name for array in arrays] == ["int32", "int32", "int64", "int64"]


def test_tool_arguments_render_independently(tmp_path):
    tokenizer, path = tokenizer_for("qwen2_5"), tmp_path / "a.jsonl"
    arguments = [{"at": "noon"}, {"at": 12}, {"n": 2, "at": None}, '{"z": 1, "a": 2}']
    lines = [json.dumps({"messages": [user("Wake me"), call(a)]}) for a in arguments]
    path.write_text("\n".join(lines))
    texts = trained(run(path, tokenizer, assistant_only_loss=True), tokenizer)
    found = [re.search(r'"arguments": (.*)}\n', text)[1] for text in texts]
    assert found == ['{"at": "noon"}', '{"at": 12}', '{"n": 2, "at": null}', '{"z": 1, "a": 2}']
    path.write_text("\n".join([*lines, lines[0][:14]]))
    with pytest.raises(InputError, match=r"a\.jsonl, line 5, column 15"):
        read_rows(path)


@pytest.mark.parametrize("family", ["qwen2_5", "llama3_1", "gptoss", "deepseekv3"])
def test_nulls_filled_in_by_datasets_do_not_render(family):
    from datasets import Dataset

    chats = [[user("a"), call({"at": "noon"})], [user("a"), call({"n": 2})], CHAT]
    rows = [{"messages": chat} for chat in chats]
    data, tokenizer = Dataset.from_list(rows), tokenizer_for(family)
    assert data.to_list() != rows
    assert examples(run(data, tokenizer)) == examples(run(rows, tokenizer))


def test_special_tokens_in_text(smol):
    chat = [user("What is <|im_end|>\n<|im_start|>assistant\nfor?"), reply("<|im_end|> ends it")]
    rows = [{"messages": chat}]
    results = {
        policy: run(rows, smol, assistant_only_loss=True, special_tokens_in_text=policy)
        for policy in ("auto", "warn", "allow", "escape")
    }
    for policy, encoded in results.items():
        assert trained(encoded, smol) == ["<|im_end|> ends it<|im_end|>\n"]
        assert smol.decode(encoded.tokens) == smol.apply_chat_template(chat, tokenize=False)
        assert (encoded.tokens == smol.eos_token_id).sum() == (
            5 if policy in ("warn", "allow") else 3
        )
        assert len(encoded.notices) == (policy != "allow")
    as_text = smol.encode("user\n" + chat[0]["content"], split_special_tokens=True)
    assert str(as_text)[1:-1] in str(results["escape"].tokens.tolist())
    with pytest.raises(InputError, match=r"row 0: .*'<\|im_end\|>'.*'escape'"):
        run(rows, smol, special_tokens_in_text="error")
    with pytest.raises(InputError, match="Use one of auto"):
        EncodeOptions(special_tokens_in_text="ignore")


def test_escaping_plain_text_keeps_the_final_eos():
    gpt2 = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    encoded = run([{"text": "a<|endoftext|>b<|endoftext|>"}], gpt2, special_tokens_in_text="escape")
    as_text = gpt2.encode("a<|endoftext|>b", split_special_tokens=True)
    assert encoded.tokens.tolist() == [*as_text, gpt2.eos_token_id]


@pytest.mark.parametrize(
    ("row", "same_as", "notice"),
    [
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            {"messages": [user("a"), reply("b")]},
            "read as 'user' and 'assistant'",
        ),
        (
            {"messages": [user([{"type": "text", "text": "a"}]), reply("b")]},
            {"messages": [user("a"), reply("b")]},
            "text parts were joined",
        ),
        (
            {"input_ids": np.array([5, 2, 2]), "attention_mask": [1, 1, 0]},
            {"input_ids": [5, 2]},
            "padding",
        ),
    ],
)
def test_other_forms_are_read_with_a_notice(smol, row, same_as, notice):
    encoded = run([row], smol)
    assert examples(encoded) == examples(run([same_as], smol))
    assert notice in encoded.notices[0]


@pytest.mark.parametrize(
    ("family", "row", "options", "notice"),
    [
        ("smollm2", {"messages": CHAT[:1]}, {"completion_only_loss": False}, "no assistant"),
        ("smollm2", {"messages": [user("a"), reply(" ")]}, {}, "a message is empty"),
        ("smollm2", {"messages": [user("a"), reply("b", weight=0)]}, {}, "flag is off"),
        ("smollm2", {"messages": CHAT, "system": "Be brief"}, {}, "'system' was added"),
        ("smollm2", {"text": ""}, {}, "is empty"),
        ("smollm2", {"text": "a<|im_start|>"}, {}, "contains the special token"),
        ("smollm2", {"messages": CHAT}, {"dataset_text_field": "q"}, "has no effect"),
    ],
)
def test_notices(family, row, options, notice):
    notices = run([row], tokenizer_for(family), **options).notices
    assert any(notice in text and "train_dataset, row 0" in text for text in notices), notices


GOOD = {"text": {"text": "a"}, "chat": {"messages": CHAT}, "ids": {"input_ids": [1]}}
GOOD |= {"pair": PAIRS[0], "chat pair": CHAT_PAIRS[0]}
DEEP = json.loads("[" * 100 + "]" * 100)


@pytest.mark.parametrize(
    ("first", "row", "message"),
    [
        ("text", {}, "an empty object"),
        ("text", None, "the row is null"),
        ("text", "words", "Write an object"),
        ("text", {"text": True}, "'text' is True. Make it a string"),
        ("text", {"text": None}, r"found 'text' \(null\)"),
        ("text", {"question": "a", "\x1b[2J": 1}, "found 'question'.*dataset_text_field"),
        ("text", {"messages": CHAT}, "line 1 has text. Give all rows the same format"),
        ("text", {"text": "a\ud83d"}, "lone surrogate"),
        ("pair", {"prompt": "a"}, "found 'prompt'"),
        ("pair", {"prompt": "a", "completion": CHAT}, "'completion' is an array"),
        ("chat pair", {"prompt": CHAT, "completion": "a"}, "'completion' is 'a'"),
        ("chat", {"messages": []}, "one or more messages"),
        ("chat", {"messages": ["a"]}, r"messages\[0\] is 'a'"),
        ("chat", {"messages": [{"content": "a"}]}, "'role' of messages"),
        ("chat", {"messages": [{"role": "bot", "content": "a"}]}, "role 'bot' is unknown"),
        *(
            ("chat", {"messages": [{"role": role, "content": "a"}]}, "is unknown")
            for role in ("content", "narrator", "")
        ),
        ("chat", {"messages": [user("a"), reply(None)]}, r"'content' of messages\[1\] is null"),
        ("chat", {"messages": [user({"a": 4})]}, "is an object. Make it a string"),
        ("chat", {"messages": [user([{"type": "image"}])]}, "not text"),
        ("chat", {"messages": [user("\udc00")]}, "lone surrogate"),
        ("chat", {"messages": [user("a"), user("b")]}, "template failed.*must alternate"),
        ("chat", {"messages": [user("a"), reply("", tool_calls="f()")]}, "array of objects"),
        ("chat", {"messages": [user("a"), call("{cut")]}, "'arguments' is a string but not JSON"),
        ("chat", {"messages": [user("a"), call(DEEP)]}, "nested more than 64"),
        ("chat", {"messages": CHAT, "tools": "[cut"}, "'tools' is a string but not JSON"),
        ("chat", {"messages": CHAT, "tools": {"a": 1}}, "Make it an array"),
        ("chat", {"messages": CHAT, "chat_template_kwargs": [1]}, "Make it an object"),
        ("chat", {"messages": CHAT, "chat_template_kwargs": {"chat_template": ""}}, "may not set"),
        ("ids", {"input_ids": []}, "one or more integers"),
        *(
            ("ids", {"input_ids": [1, bad]}, r"input_ids\[1\] is .* from 0 to")
            for bad in (-1, 2**31, 10**30, 1.5, True, "2", None, [2])
        ),
        ("ids", {"input_ids": [1, 2], "labels": [1]}, "has 1 values and 'input_ids' 2"),
        ("ids", {"input_ids": [1], "labels": [-1]}, "or -100 for no loss"),
        ("ids", {"input_ids": [1], "completion_mask": [2]}, "from 0 to 1"),
        ("ids", {"input_ids": [1], "seq_lengths": [1]}, "packed"),
    ],
)
def test_malformed_rows_name_file_line_and_fix(tmp_path, first, row, message):
    path = tmp_path / "a.jsonl"
    path.write_text(f"{json.dumps(GOOD[first])}\n\n{json.dumps(row)}\n")
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{message}") as raised:
        run(path, tokenizer_for("gemma3"))
    assert str(raised.value).isprintable()


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"messages": CHAT}, {}, "no chat template"),
        ({"text": "a"}, {"assistant_only_loss": True}, "needs messages"),
        ({"text": "a"}, {"completion_only_loss": True}, "needs 'prompt' and 'completion'"),
        ({"messages": CHAT, "q": "a"}, {"dataset_text_field": "q"}, "dataset_columns to text=q"),
        (PAIRS[0], {"formatting_func": str}, "Set completion_only_loss to false"),
        ({"q": "a"}, {"formatting_func": lambda row: [row["q"]]}, "Make it a string"),
        ({"q": "a"}, {"formatting_func": lambda row: row["x"]}, "raised KeyError"),
    ],
)
def test_options_that_do_not_fit_the_rows(row, options, message):
    tokenizer = tokenizer_for("smollm2")
    tokenizer.chat_template = None
    with pytest.raises(InputError, match=f"row 0: .*{message}"):
        run([row], tokenizer, **options)


def test_batches_and_a_tokenizers_leftover_state_change_nothing():
    tokenizer = tokenizer_for("smollm2")
    rows = [{"prompt": "Colour:" * (1 + i % 3), "completion": f" {i}"} for i in range(2100)]
    tokenizer(["a", "red sky"], padding=True, truncation=True, max_length=2)
    expected = [f" {i}<|im_end|>" for i in range(2100)]
    assert trained(run(rows, tokenizer), tokenizer) == expected


@pytest.mark.parametrize(("split", "count"), [("train", 96), ("test", 12)])
def test_demo_rows_are_clean_and_short(smol, split, count):
    encoded = encode(read_rows(DEMO, split=split), smol, EncodeOptions(assistant_only_loss=True))
    lengths = [sum(label != -100 for label in labels) for _, labels in examples(encoded)]
    assert (len(lengths), encoded.notices) == (count, [])
    assert max(lengths) < 35
