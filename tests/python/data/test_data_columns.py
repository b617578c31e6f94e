"""Extra columns reach the tokens in every method, and metadata columns are ignored."""

import json

import pytest
from chats import TOOLS, examples, reply, run, tokenizer_for, trained, user

from burnish import GRPOConfig, GRPOTrainer
from burnish.console import Note
from burnish.data import EncodeOptions, ReadOptions, encode, read_rows
from burnish.data.tokenize import prompts
from burnish.errors import InputError

PROMPT, COMPLETION = [user("How is it?")], [reply("Calm")]
FORMATS = {
    "messages": {"messages": PROMPT + COMPLETION},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "How?"}, {"from": "gpt", "value": "Calm"}]
    },
    "chat pair": {"prompt": PROMPT, "completion": COMPLETION},
    "strings": {"prompt": "It is", "completion": " calm"},
    "alpaca": {"instruction": "How is it?", "output": "Calm"},
    "orca": {"question": "How is it?", "response": "Calm"},
    "erniekit": {"src": ["How is it?"], "tgt": ["Calm"]},
    "text": {"text": "It is calm"},
}
METADATA = {"id": 7, "category": "open qa", "source": "a set of mine", "score": 0, "label": "sea"}
METHODS = {
    "dpo": (
        prompts.encode_preference_pairs,
        [],
        {"chosen": COMPLETION, "rejected": [reply("Rough")]},
    ),
    "kto": (prompts.encode_unpaired, [], {"completion": COMPLETION, "label": False}),
    "grpo": (prompts.encode_prompts, [None], {}),
    "gkd": (prompts.encode_last_messages, [0], {"completion": COMPLETION}),
}


@pytest.fixture(scope="module")
def qwen():
    return tokenizer_for("qwen3")


def text(row, tokenizer, columns=None, **options):
    rows = read_rows([row], options=ReadOptions(columns=columns or {}))
    return tokenizer.decode(encode(rows, tokenizer, EncodeOptions(**options)).tokens)


def prompted(method, row, tokenizer, **options):
    read, more, _ = METHODS[method]
    return read(read_rows([row]), tokenizer, EncodeOptions(**options), *more)


def texts(data, tokenizer):
    return [tokenizer.decode(ids) for ids in data.examples[0].segments]


@pytest.mark.parametrize("row_format", FORMATS)
@pytest.mark.parametrize("column", ["system", "system_prompt", "Context", "passages", "input"])
def test_an_extra_column_is_read_once_and_can_be_ignored(qwen, row_format, column):
    row = FORMATS[row_format] | {column: ["The harbour"] if column == "passages" else "The harbour"}
    found = text(row, qwen)
    assert found.count("The harbour") == 1
    assert found.index("The harbour") < found.lower().index("calm")
    assert text(row, qwen, ignore_columns=(column.lower(),)) == text(FORMATS[row_format], qwen)


@pytest.mark.parametrize("row_format", FORMATS)
def test_metadata_changes_nothing(qwen, row_format):
    row = FORMATS[row_format] | METADATA | {"context": "", "system": None, "reasoning": "off"}
    if row_format == "erniekit":
        del row["label"]
    encoded = run([row | {"images": []}], qwen)
    assert examples(encoded) == examples(run([FORMATS[row_format]], qwen))
    assert all(isinstance(notice, Note) for notice in encoded.notices)


@pytest.mark.parametrize("row_format", ["messages", "alpaca", "orca"])
@pytest.mark.parametrize(
    ("column", "value", "name"),
    [
        ("choices", ["Calm", "Rough sea"], "context"),
        ("schema", "CREATE TABLE sea (waves INT)", "context"),
        ("Complex_CoT", "No wind, so no waves", "reasoning"),
    ],
)
def test_content_with_no_known_formatting_is_rejected_until_mapped(
    qwen, row_format, column, value, name
):
    row = FORMATS[row_format] | {column: value}
    with pytest.raises(InputError, match=f"{name}={column}.*ignore_columns"):
        text(row, qwen)
    assert (value if isinstance(value, str) else value[-1]) in text(row, qwen, {name: column})
    assert text(row, qwen, ignore_columns=(column,)) == text(FORMATS[row_format], qwen)


def test_prose_in_an_unknown_column_is_a_warning_unless_it_is_trained(qwen):
    prose = "The wind has dropped, and the harbour lies flat all the way out."
    (warning,) = run([FORMATS["messages"] | {"report": prose}], qwen).notices
    assert "'report' holds text that is not trained on" in warning
    assert not isinstance(warning, Note)
    assert not run([{"messages": [user(prose), *COMPLETION], "report": prose}], qwen).notices


def test_a_known_column_can_be_given_a_rewards_name():
    options = ReadOptions(columns={"solution": "completion"})
    assert read_rows([FORMATS["strings"]], options=options).rows[0]["solution"] == " calm"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("column", ["system", "context", "question"])
def test_every_method_reads_extra_columns_into_the_prompt(qwen, method, column):
    row = {"prompt": PROMPT, column: "The harbour", "id": "a1"} | METHODS[method][2]
    data = prompted(method, row, qwen)
    assert texts(data, qwen)[0].count("The harbour") == 1
    if method == "grpo":
        assert "The harbour" in str(data.rows.rows[0]["prompt"])
        hidden = prompted(method, row, qwen, ignore_columns=(column,))
        assert "harbour" not in texts(hidden, qwen)[0] + str(hidden.rows.rows[0]["prompt"])
        assert hidden.rows.rows[0][column] == "The harbour"  # The rewards still get it.


@pytest.mark.parametrize("by_key", [False, True])
def test_a_column_that_a_reward_reads_stays_out_of_the_prompt(tiny_model, tmp_path, capsys, by_key):
    seen = []

    def by_parameter(prompts, documents, **_):
        seen.extend(zip(prompts, documents, strict=True))
        return list(range(len(prompts)))

    def by_its_key(prompts, **kwargs):
        return by_parameter(prompts, kwargs["documents"])

    def train(folder, **more):
        sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2}
        args = GRPOConfig(tmp_path / folder, max_steps=1, bf16=False, **sizes)
        rows = [{"prompt": "It is", "context": "Sea", "documents": None} | more]
        trainer = GRPOTrainer(tiny_model(), by_its_key if by_key else by_parameter, args, rows)
        trainer.train()
        printed = capsys.readouterr().err
        assert ("a reward reads the column 'documents'" in printed) == bool(more)
        return next(line for line in printed.splitlines() if line.startswith("train:"))

    assert train("with", documents="The gold passage") == train("without")
    assert seen[0] == ("Sea\n\nIt is", "The gold passage")


def test_grpo_renders_a_rows_tools_and_variables(qwen):
    variables = {"enable_thinking": False}
    row = {"prompt": PROMPT, "tools": TOOLS, "chat_template_kwargs": variables}
    wanted = qwen.apply_chat_template(
        PROMPT, tools=TOOLS, add_generation_prompt=True, tokenize=False, **variables
    )
    assert texts(prompted("grpo", row, qwen), qwen) == [wanted]


@pytest.mark.parametrize(
    "row",
    [
        *(
            {name: "How is it?", "chosen": "Calm", "rejected": "Calmer"}
            for name in ("question", "input", "problem", "instruction")
        ),
        {"question": "How is it?", "chosen": COMPLETION, "rejected": [reply("Calmer")]},
        {"prompt": "How is it?", "chosen": COMPLETION, "rejected": [reply("Calmer")]},
        {"messages": PROMPT, "chosen": COMPLETION, "rejected": [reply("Calmer")]},
        {"instruction": "How is it?", "chosen_response": "Calm", "rejected_response": "Calmer"},
        {"prompt": PROMPT, "chosen_response": COMPLETION, "rejected_response": [reply("Calmer")]},
    ],
)
def test_a_pairs_prompt_is_found(qwen, row):
    same = {"prompt": PROMPT, "chosen": COMPLETION, "rejected": [reply("Calmer")]}
    assert texts(prompted("dpo", row, qwen), qwen) == texts(prompted("dpo", same, qwen), qwen)


def test_a_plain_prompt_stays_beside_chosen_and_rejected_responses(qwen):
    row = {"prompt": "How is it?", "chosen_response": " It is calm", "rejected_response": " It is"}
    assert texts(prompted("dpo", row, qwen), qwen)[0] == "How is it?"


def test_a_label_that_is_mapped_to_the_completion_is_not_a_kto_label(qwen):
    found = text({"text": "Dull", "label": 0}, qwen, {"instruction": "text", "output": "label"})
    assert found == text({"instruction": "Dull", "output": "0"}, qwen)


def test_content_in_a_variable_that_the_template_lacks_is_rejected(qwen):
    row = FORMATS["messages"] | {
        "chat_template_kwargs": {"custom_instructions": "", "xml_tools": []}
    }
    plain = text(row, qwen)
    row["chat_template_kwargs"]["custom_instructions"] = "Talk like a sailor."
    with pytest.raises(InputError, match=r"'custom_instructions'.*allow_dropped_content"):
        text(row, qwen)
    assert text(row, qwen, allow_dropped_content=True) == plain
    reads_it = tokenizer_for("qwen3", "{{ custom_instructions }}" + qwen.chat_template)
    assert text(row, reads_it) == "Talk like a sailor." + plain


def test_a_question_that_both_completions_start_with_is_not_repeated(qwen):
    turns = "\n\nHuman: How is it?\n\nAssistant:"
    row = {"chosen": f"{turns} Calm", "rejected": f"{turns} Rough"}
    more = {"question": "How is it?", "note": "one of the longer notes that a rater left"}
    assert texts(prompted("dpo", row | more, qwen), qwen)[0] == turns


def test_a_pair_whose_prompt_has_an_unknown_name_is_rejected(qwen):
    row = {"task": "When does the ferry leave?", "chosen": "At nine", "rejected": "At ten"}
    with pytest.raises(InputError, match="dataset_columns to question=task"):
        prompted("dpo", row, qwen)
    assert texts(prompted("dpo", row, qwen, ignore_columns=("task",)), qwen)[0] == "At"


def test_a_question_without_a_template_goes_under_headings():
    base = tokenizer_for("smollm2")
    base.chat_template = None
    row = {"question": "How?", "context": "Sea", "chosen": "Calm", "rejected": "Rough"}
    wanted = "### Instruction:\nHow?\nSea\n\n### Response:\n"
    assert texts(prompted("dpo", row, base), base) == [wanted, "Calm<|im_end|>", "Rough<|im_end|>"]


def test_columns_that_the_messages_were_made_from_add_nothing(qwen):
    chat = [user("Be brief.\n\nThe  harbour\n\nHow is it?"), reply("Calm")]
    sources = {"system": "Be brief.", "context": "The harbour", "question": "How is it?"}
    assert text({"messages": chat} | sources, qwen) == text({"messages": chat}, qwen)
    alpaca = {"instruction": "Add", "input": "1 2", "output": "3", "text": "# Add\n# 1 2\n# 3"}
    assert text(alpaca, qwen) == "# Add\n# 1 2\n# 3<|im_end|>"


def test_a_context_that_only_the_completion_quotes_is_still_read(qwen):
    row = {"instruction": "Quote it", "context": "The harbour", "response": "The harbour"}
    assert text(row, qwen).count("The harbour") == 2


def test_a_column_that_is_mapped_to_the_completion_stays_out_of_the_prompt(qwen):
    row = {"question": "How is it?", "answer": "Calm"}
    found = text(row, qwen, {"instruction": "answer", "output": "question"})
    assert found == text({"instruction": "Calm", "output": "How is it?"}, qwen)


def test_flags_stay_on_their_turns_when_a_system_message_is_added(qwen):
    row = {"system": "Rule", "messages": [*PROMPT, reply("Rough"), *PROMPT, *COMPLETION]}
    (trained_text,) = trained(
        run([row | {"label": [1, 0, 1, 1]}], qwen, assistant_only_loss=True), qwen
    )
    assert "Calm" in trained_text


def test_history_reasoning_and_a_reply_may_have_columns_of_their_own(qwen):
    row = {
        "messages": PROMPT,
        "history": [["Hi", "Yes"]],
        "thinking": "No wind",
        "response": "Calm",
    }
    whole = [user("Hi"), reply("Yes"), *PROMPT, reply("Calm", reasoning_content="No wind")]
    assert text(row, qwen) == qwen.apply_chat_template(whole, tokenize=False)


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (FORMATS["strings"] | {"tools": json.dumps(TOOLS)}, "tools"),
        (FORMATS["strings"] | {"history": [["Hi", "Yes"]]}, "history"),
        (FORMATS["strings"] | {"reasoning": "There is no wind"}, "reasoning"),
        (FORMATS["strings"] | {"image": "a.png"}, "image"),
        (FORMATS["messages"] | {"images": ["a.png"]}, "images"),
        (FORMATS["messages"] | {"audios": ["a.wav"]}, "audios"),
        (FORMATS["messages"] | {"context": {"sea": ["The harbour"]}}, "context"),
        ({"text": "<|im_start|>user\nHow?<|im_end|>", "system": "Rule"}, "system"),
        ({"text": "Calm", "question": "How is it?"}, "question"),
        ({"text": "How is it?", "response": "Calm"}, "response"),
        (FORMATS["strings"] | {"label": False}, "label"),
        (FORMATS["messages"] | {"label": 0}, "label"),
        (FORMATS["alpaca"] | {"kto_tag": "false"}, "kto_tag"),
    ],
)
def test_a_column_that_cannot_be_honored_stops_until_it_is_ignored(qwen, row, column):
    with pytest.raises(InputError, match=f"row 0: .*'{column}'.*ignore_columns"):
        run([row], qwen)
    bare = {name: value for name, value in row.items() if name != column}
    assert text(row, qwen, ignore_columns=(column,)) == text(bare, qwen)


def test_bad_completions_can_be_skipped_and_a_texts_class_is_not_a_kto_label(qwen):
    rows = [FORMATS["strings"] | {"label": label} for label in (False, True, False)]
    assert run(rows, qwen, skip_bad_rows=True).locations.tolist() == [1]
    assert text({"text": "Dull", "label": 0}, qwen) == "Dull<|im_end|>"


@pytest.mark.parametrize(
    "more", [{"label": False}, {"label": [0]}, {"completion": [reply("Calm", weight=0)]}]
)
def test_gkd_does_not_train_on_a_bad_completion(qwen, more):
    with pytest.raises(InputError, match=r"marks .* skip_bad_rows"):
        prompted("gkd", {"prompt": PROMPT, "completion": COMPLETION} | more, qwen)


@pytest.mark.parametrize(
    ("row", "method"),
    [
        ({"instruction": "How is it?", "chosen": "Calm", "rejected": "Rough"}, "dpo"),
        ({"messages": PROMPT, "chosen": COMPLETION[0], "rejected": reply("Rough")}, "dpo"),
        ({"messages": PROMPT, "answer": "Calm"}, "grpo"),
    ],
)
def test_sft_rejects_the_data_of_another_method(qwen, row, method):
    with pytest.raises(InputError, match=f"`burnish {method}`"):
        run([row], qwen)
    advised = {"completion": "chosen"} if method == "dpo" else {"response": "answer"}
    assert text(row, qwen, advised) == text(FORMATS["messages"], qwen)


def test_a_few_chats_with_no_reply_stop_nothing(qwen):
    assert len(run([{"messages": PROMPT}, FORMATS["messages"]], qwen).locations) == 2


def test_masks_beside_token_ids_apply(qwen):
    row = {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]}
    assert run([row], qwen).labels.tolist() == [-100, 6, 7]
    assert run([row | {"labels": [5, 6, -100]}], qwen).labels.tolist() == [-100, 6, -100]


@pytest.mark.parametrize(
    "part", [{"type": "text", "value": "Calm"}, {"type": "output_text", "text": "Calm"}, "Calm"]
)
@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_text_parts_are_read_in_any_spelling(family, part):
    tokenizer = tokenizer_for(family)
    found = text({"messages": [*PROMPT, reply([part])]}, tokenizer)
    assert found == text(FORMATS["messages"], tokenizer)


def test_the_options_reach_the_encoder_from_a_command(burnish, tiny_model, tmp_path):
    row = FORMATS["messages"] | {"tools": TOOLS, "label": False}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    words = ["inspect", path, "--model_name_or_path", tiny_model(), "--dataset_cache", "false"]
    assert "'label'" in burnish(*words, status=2)[1]
    words += ["--ignore_columns", "label"]
    assert "allow_dropped_content" in burnish(*words, status=2)[1]
    assert burnish(*words, "--allow_dropped_content", "--json")[0]["rows"] == 1
