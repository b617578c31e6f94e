"""The same conversations give the same ids in every dataset format."""

import json

import pytest
from chats import TOOLS, examples, reply, run, stopped_ids, tokenizer_for, trained, user
from conversations import CONVERSATIONS, FORMATS, messages, rows_in, write_file

from burnish.data import EncodeOptions, ReadOptions, encode, read_rows
from burnish.errors import InputError

FAMILIES = ["llama3", "qwen2_5", "qwen3", "gemma3", "phi3", "glm4moe", "gptoss", "deepseekv3"]


@pytest.fixture(scope="module")
def qwen():
    return tokenizer_for("qwen2_5")


@pytest.mark.parametrize("row_format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_format_gives_the_ids_of_transformers_and_trains_the_replies(family, row_format):
    tokenizer = tokenizer_for(family)
    encoded = run(rows_in(row_format), tokenizer, assistant_only_loss=True)
    theirs = [stopped_ids(tokenizer, messages(*chat)) for chat in CONVERSATIONS]
    assert [ids for ids, _ in examples(encoded)] == theirs
    assert examples(encoded) == examples(
        run(rows_in("messages"), tokenizer, assistant_only_loss=True)
    )
    replies = [completion for _, pairs in CONVERSATIONS for _, completion in pairs]
    spans = trained(encoded, tokenizer)
    assert len(spans) == len(replies) and all(map(str.__contains__, spans, replies))
    assert not any(prompt in "".join(spans) for prompt in ("twice", "café", "2 + 2", "Be brief"))


CALL = {"name": "alarm", "arguments": {"at": "noon"}}

AS_TEXT = {"name": "alarm", "arguments": json.dumps(CALL["arguments"])}

RESULT = '[{"set": true}]'

CALL_MESSAGE = reply("", tool_calls=[{"type": "function", "function": CALL}])

CANONICAL = [user("Wake me"), CALL_MESSAGE, {"role": "tool", "content": RESULT}, reply("Done")]

FUNCTIONS = [tool["function"] for tool in TOOLS]

TOOL_ROWS = {
    "openai": {
        "tools": TOOLS,
        "messages": [
            CANONICAL[0],
            reply(None, tool_calls=[{"id": "1", "type": "function", "function": AS_TEXT}]),
            {"role": "tool", "tool_call_id": "1", "content": RESULT},
            reply("Done", tool_calls=[]),
        ],
    },
    "openai functions": {
        "functions": FUNCTIONS,
        "messages": [
            CANONICAL[0],
            reply(None, function_call=AS_TEXT),
            {"role": "function", "name": "alarm", "content": RESULT},
            CANONICAL[3],
        ],
    },
    "sharegpt": {
        "tools": json.dumps(FUNCTIONS),
        "conversations": [
            {"from": "human", "value": "Wake me"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": RESULT},
            {"from": "gpt", "value": "Done"},
        ],
    },
    "paddle": {
        "tools": TOOLS,
        "messages": [
            CANONICAL[0],
            {"role": "function", "content": json.dumps([{"type": "function", "function": CALL}])},
            {"role": "tool_response", "content": json.loads(RESULT)},
            CANONICAL[3],
        ],
    },
}


@pytest.mark.parametrize("row_format", TOOL_ROWS)
@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss"])
def test_tool_calls_in_any_convention_give_the_ids_of_transformers(family, row_format):
    tokenizer = tokenizer_for(family)
    encoded = run([TOOL_ROWS[row_format]], tokenizer, assistant_only_loss=True)
    assert encoded.tokens.tolist() == stopped_ids(tokenizer, CANONICAL, tools=TOOLS)
    first, second = trained(encoded, tokenizer)
    assert "noon" in first and "Done" in second and '"set"' not in first + second


@pytest.mark.parametrize(
    ("family", "key"),
    [("qwen3", "reasoning_content"), ("glm4moe", "reasoning_content"), ("gptoss", "thinking")],
)
def test_reasoning_goes_where_the_template_reads_it(family, key):
    tokenizer = tokenizer_for(family)
    theirs = stopped_ids(tokenizer, [user("Why?"), reply("So", **{key: "Hmm"})])
    parts = [{"type": "thinking", "thinking": "Hmm"}, {"type": "text", "text": "So"}]
    forms = [
        reply("So", **{name: "Hmm"}) for name in ("reasoning_content", "reasoning", "thinking")
    ]
    for form in (*forms, reply(parts)):
        encoded = run([{"messages": [user("Why?"), form]}], tokenizer, assistant_only_loss=True)
        assert encoded.tokens.tolist() == theirs
        assert "Hmm" in trained(encoded, tokenizer)[0]


def test_split_turns_trains_each_turns_reasoning_once():
    tokenizer = tokenizer_for("qwen3")
    chat = [
        user("a"),
        reply("b", reasoning="B"),
        user("c"),
        reply("x", weight=0),
        user("e"),
        reply("d", reasoning="D"),
    ]
    encoded = run([{"messages": chat}], tokenizer, split_turns=True)
    assert trained(encoded, tokenizer) == [
        f"<think>\n{t.upper()}\n</think>\n\n{t}<|im_end|>\n" for t in "bd"
    ]
    assert encoded.locations.tolist() == [0, 0]


FOUR = [user("one"), reply("two"), user("three"), reply("four")]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "row",
    [
        *(
            {"messages": [FOUR[0], FOUR[1] | flag, *FOUR[2:]]}
            for flag in ({"weight": 0}, {"train": False}, {"loss": "false"}, {"masked": True})
        ),
        {"messages": FOUR, "label": [0, 1]},
        {"messages": FOUR, "label": [1, 0, 1, 1]},
        {"src": ["one", "three"], "tgt": ["two", "four"], "label": [0, 1]},
    ],
)
def test_a_turn_whose_flag_is_off_is_read_but_not_trained(family, row):
    tokenizer = tokenizer_for(family)
    whole = run([{"messages": FOUR}], tokenizer, assistant_only_loss=True)
    encoded = run([row], tokenizer, assistant_only_loss=True)
    assert encoded.tokens.tolist() == whole.tokens.tolist()
    assert trained(encoded, tokenizer) == trained(whole, tokenizer)[1:]
    rest = "".join(trained(run([row], tokenizer), tokenizer))
    assert "two" not in rest and all(word in rest for word in ("one", "three", "four"))


def test_flags_work_with_markers_and_on_other_roles():
    from chats import template

    marked = tokenizer_for("qwen2_5", template("qwen2_5_training"))
    row = {"messages": FOUR, "label": [0, 1]}
    assert trained(run([row], marked, assistant_only_loss=True), marked) == ["four<|im_end|>\n"]
    hidden = [
        {"role": "system", "content": "zero", "train": False},
        FOUR[0] | {"train": False},
        *FOUR[1:],
    ]
    rest = "".join(trained(run([{"messages": hidden}], marked), marked))
    assert "zero" not in rest and "one" not in rest and "three" in rest


@pytest.mark.parametrize(
    ("columns", "same_as"),
    [
        ({"instruction": "Question", "output": "answer"}, {"messages": [user("2+2"), reply("4")]}),
        ({"Question": "instruction", "answer": "output"}, {"messages": [user("2+2"), reply("4")]}),
        ({"prompt": "question", "completion": "answer"}, {"prompt": "2+2", "completion": "4"}),
        ({"text": "answer"}, {"text": "4"}),
    ],
)
def test_a_column_mapping_covers_the_rest(tmp_path, qwen, columns, same_as):
    path = write_file(tmp_path, "a.csv", "Sums\nQuestion;answer;text\n2+2;4;unused\n")
    rows = read_rows(path, options=ReadOptions(columns=columns))
    assert examples(encode(rows, qwen, EncodeOptions())) == examples(run([same_as], qwen))


def test_an_unknown_format_lists_its_columns_and_the_option(tmp_path, qwen):
    path = write_file(tmp_path, "a.csv", "Sums\n\nquestion;answer\n2+2;4\n1,5+1;2,5\n")
    with pytest.raises(
        InputError, match=r"a.csv, line 4: .*found 'question', 'answer'.*dataset_columns"
    ):
        run(path, qwen)
    with pytest.raises(InputError, match=r"line 4: there is no column 'q'; found 'question'"):
        read_rows(path, options=ReadOptions(columns={"text": "q"}))


def test_alpaca_without_a_template_has_headings():
    tokenizer = tokenizer_for("smollm2")
    tokenizer.chat_template = None
    encoded = run([{"instruction": "Add", "input": "1 2", "output": 3}], tokenizer)
    assert (
        tokenizer.decode(encoded.tokens)
        == "### Instruction:\nAdd\n1 2\n\n### Response:\n3<|im_end|>"
    )
    assert trained(encoded, tokenizer) == ["3<|im_end|>"]


def test_a_mapped_question_wins_over_a_text_column(qwen):
    def ids(row, **columns):
        rows = read_rows([row], options=ReadOptions(columns=columns))
        return encode(rows, qwen, EncodeOptions()).tokens.tolist()

    row = {"question": "Why?", "output": "So.", "text": "other"}
    assert ids(row, instruction="question") == ids({"instruction": "Why?", "output": "So."})


@pytest.mark.parametrize(("theirs", "ours"), [("context", "input"), ("system_prompt", "system")])
def test_a_column_beside_alpacas_is_read_once_whether_or_not_it_is_mapped(qwen, theirs, ours):
    def ids(name, **columns):
        row = {"instruction": "Who?", name: "Emma wrote.", "response": "Emma"}
        rows = read_rows([row], options=ReadOptions(columns=columns))
        return encode(rows, qwen, EncodeOptions()).tokens.tolist()

    assert ids(theirs) == ids(theirs, **{ours: theirs}) == ids(ours)


def test_a_separate_call_message_keeps_its_flag(qwen):
    call = {"role": "function_call", "content": '{"name": "wrong", "arguments": {}}', "weight": 0}
    rows = read_rows([{"messages": [user("Go"), reply("Looking"), call]}])
    labels = encode(rows, qwen, EncodeOptions(assistant_only_loss=True)).labels
    replies = qwen.decode(labels[labels != -100].tolist())
    assert "Looking" in replies and "wrong" not in replies


def test_a_dropped_tool_call_is_rejected_though_its_name_is_in_the_text():
    call = {"type": "function", "function": {"name": "a", "arguments": {}}}
    row = {"messages": [user("a"), reply("", tool_calls=[call])]}
    with pytest.raises(InputError, match="leaves out a tool call"):
        run([row], tokenizer_for("smollm2"))
