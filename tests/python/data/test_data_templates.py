"""With any real chat template, each part of a chat is trained as generated, or rejected."""

import json
import random
import re
import shutil
from functools import cache

import pytest
from chats import FAMILIES, TEMPLATES, TOOLS, examples, reply, run, template, trained, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from burnish.console import Note
from burnish.data import EncodeOptions, read_rows
from burnish.data.tokenize import chat_splitter, prompts
from burnish.data.tokenize.chat_template import ChatRenderer
from burnish.data.tokenize.encoder import Encoder
from burnish.errors import InputError

PUBLISHED = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem)
CONTROL = r"<[|\uff5c][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</s>"
SYSTEM = {"role": "system", "content": "S0"}


def tokenizer_of(text, special=None, plain=()):
    """One token for each byte, and the template's control tokens. It opens a text with BOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    found = re.findall(CONTROL + "|</assistant>", text) if special is None else special
    core.add_special_tokens(["<bos>", *sorted(set(found))])
    core.add_tokens(["<think>", "</think>", *plain])
    core.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", 256)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=text
    )


@cache
def published(name):
    return tokenizer_of(template(name))


def call(arguments, content="", **more):
    function = {"name": "alarm", "arguments": arguments}
    made = {"id": "abcdefgh1", "type": "function", "function": function}
    return reply(content, tool_calls=[made], **more)


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": "abcdefgh1", "name": "alarm"}


def thinking_reply(reasoning, completion):
    return reply(f"<think>\n{reasoning}\n</think>\n\n{completion}")


def decoded(encoded, tokenizer):
    return [tokenizer.decode(ids) for ids, _ in examples(encoded)]


# Replies' contents are named A and R, and must be trained. The rest is only context.
ROWS = {
    "plain": {"messages": [SYSTEM, user("Q1"), reply("A1"), user("Q2"), reply("A2")]},
    "inline": {
        "messages": [user("Q1"), thinking_reply("R1", "A1"), user("Q2"), thinking_reply("R2", "A2")]
    },
    "key": {
        "messages": [
            *(user("Q1"), reply("A1", reasoning="R1")),
            *(user("Q2"), reply("A2", thinking="R2")),
        ]
    },
    "tools": {
        "tools": TOOLS,
        "messages": [
            *(user("Q1"), call({"at": "A0"}), result("T1"), reply("A1")),
            *(user("Q2"), call('{"at": "A2"}')),
        ],
    },
}
MUST_RENDER = {
    "plain": set(PUBLISHED) - {"gemma", "mistral_v3"},  # These two raise on a system message.
    "inline": set(PUBLISHED),
    "key": {"qwen3", "glm4moe", "gptoss", "deepseek_r1_distill", "smollm3", "olmo3_think"},
    "tools": {"qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss", "mistral_nemo", "gemma4"},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_template_trains_each_part_once_or_rejects(name):
    tokenizer = published(name)
    for kind, row in ROWS.items():
        try:
            encoded = run([row], tokenizer)
        except InputError as error:
            assert name not in MUST_RENDER[kind], error
            assert re.search("leaves out .*Qwen3.*allow_dropped_content|failed with", str(error))
            continue
        labels = "".join(trained(encoded, tokenizer))
        for word in re.findall(r"[SQTAR]\d", json.dumps(row)):
            assert labels.count(word) == 1 or (word == "S0" and word in labels), (kind, word)
        assert kind != "tools" or "Sets an alarm." in labels
        stops = tokenizer.convert_ids_to_tokens(encoded.stop_token_ids)
        for after in re.findall(r"A[12](.*?)(?=Q2|$)", labels, re.DOTALL):
            assert any(stop in after for stop in stops), (kind, after)


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        *((name, {}) for name in ("qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "gptoss")),
        *((name, {}) for name in ("deepseek_r1_distill", "deepseek_r1_distill_v2", "lfm2_v3")),
        ("deepseekv3_v5", {"thinking": True}),
        ("gemma4_v10", {"enable_thinking": True}),
    ],
)
@pytest.mark.parametrize("kind", ["inline", "key"])
def test_a_reply_with_reasoning_follows_the_prompt_that_a_server_would_make(name, variables, kind):
    tokenizer = published(name)
    encoded = run([ROWS[kind]], tokenizer, assistant_only_loss=True)
    prompt = tokenizer.apply_chat_template(
        [user("Q1")], add_generation_prompt=True, tokenize=False, **variables
    )
    first, second = decoded(encoded, tokenizer)
    one, two = trained(encoded, tokenizer)
    assert first == prompt + one and re.search("R1.+A1", one, re.DOTALL)
    assert second.endswith(two) and re.search("R2.+A2", two, re.DOTALL)
    assert "A1" in second.removesuffix(two) and "R1" not in second
    assert encoded.locations.tolist() == [0, 0]
    assert encoded.notices and all(isinstance(notice, Note) for notice in encoded.notices)


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss", "nemotron_3_nano"])
def test_random_agent_chats_train_each_flagged_reply_once(name):
    tokenizer, rng = published(name), random.Random(name)
    for _ in range(12):
        chat, wanted = [], []
        for turn in range(rng.randint(1, 3)):
            chat.append(user(f"Q{turn}"))
            for left in reversed(range(rng.randint(1, 3))):
                n, weight = len(chat), int(rng.random() < 0.8)
                more = {"reasoning": f"R{n}_"} if rng.random() < 0.6 else {}
                wanted += [*more.values(), f"A{n}_"] * weight
                own = call({"at": f"A{n}_"}, **more) if left else reply(f"A{n}_", **more)
                chat += [own | {"weight": weight}, *[result("T0_")] * bool(left)]
        encoded = run([{"messages": chat, "tools": TOOLS}], tokenizer, assistant_only_loss=True)
        assert re.findall(r"[QTAR]\d+_?", "".join(trained(encoded, tokenizer))) == wanted


def test_a_split_chat_is_masked_by_a_templates_markers():
    tokenizer = published("gemma4_v10_training")
    chat = [
        user("Q1"),
        call({"at": "A0"}, reasoning="R0"),
        result("T0"),
        reply("A1", reasoning="R1"),
    ]
    chat += ROWS["key"]["messages"][2:]
    labels = trained(run([{"messages": chat}], tokenizer, assistant_only_loss=True), tokenizer)
    assert re.findall(r"[QTAR]\d", "".join(labels)) == ["R0", "A0", "R1", "A1", "R2", "A2"]


def test_calls_in_one_turn_share_an_example():
    steps = [m for n in range(5) for m in (call({"at": n}, reasoning=f"R{n}"), result("T"))]
    chat = [user("Q1"), *steps, reply("A1"), user("Q2"), reply("A2")]
    assert len(run([{"messages": chat}], published("qwen3")).locations) == 2


def test_a_completion_of_several_replies_leaves_the_prompt_untrained():
    tokenizer, chat = published("qwen3"), ROWS["key"]["messages"]
    row = {"prompt": [user("Q0"), thinking_reply("R0", "A0"), chat[0]], "completion": chat[1:]}
    labels = "".join(trained(run([row], tokenizer), tokenizer))
    assert re.findall(r"[QAR]\d", labels) == ["R1", "A1", "Q2", "R2", "A2"]


def test_a_prompt_that_the_template_rerenders_is_not_trained():
    tokenizer = published("qwen3")
    row = {"prompt": [user("Q0"), call({"at": "A0"}, reasoning="R0"), result("T0")]}
    (labels,) = trained(run([row | {"completion": DIALOGUE[1:]}], tokenizer), tokenizer)
    assert labels.startswith("A1")


def test_text_before_a_mention_of_the_tags_is_kept():
    tokenizer = published("qwen3")
    chat = [user("How?"), reply("Write <think> and then </think>.")]
    assert chat[1]["content"] in decoded(run([{"messages": chat}], tokenizer), tokenizer)[0]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "glm4moe", "gemma4_v10"])
def test_the_completions_of_other_methods_keep_their_reasoning_and_stop(name):
    tokenizer, options = published(name), EncodeOptions()
    good, prompt = [thinking_reply("R1", "A1")], {"prompt": [user("Q1")]}
    for data in (
        prompts.encode_preference_pairs(
            read_rows([prompt | {"chosen": good, "rejected": [reply("A2")]}]), tokenizer, options
        ),
        prompts.encode_unpaired(
            read_rows([prompt | {"completion": good, "label": True}]), tokenizer, options
        ),
        prompts.encode_last_messages(
            read_rows([prompt | {"completion": good}]), tokenizer, options, 0
        ),
    ):
        prompt, *completions = data.examples[0].segments
        assert "R1" in tokenizer.decode(completions[0]) and "Q1" in tokenizer.decode(prompt)
        for completion in completions:
            assert set(completion[-2:]) & set(data.stop_token_ids)
            assert "Q1" not in tokenizer.decode(completion)


def test_a_completion_that_would_need_splitting_is_rejected():
    chat = ROWS["key"]["messages"]
    rows = read_rows([{"prompt": chat[:1], "completion": chat[1:], "label": True}])
    with pytest.raises(InputError, match=r"several replies.*allow_dropped_content"):
        prompts.encode_unpaired(rows, published("qwen3"), EncodeOptions())


CALLED = [user("alarm"), call({"at": "noon"})]


@pytest.mark.parametrize(
    ("name", "row", "what"),
    [
        ("smollm2", {"messages": ROWS["plain"]["messages"], "tools": TOOLS}, "tool definitions"),
        ("smollm3", {"messages": CALLED, "tools": TOOLS}, "a tool call"),
        ("phi3", {"messages": [user("a"), result("a"), reply("a")]}, "role is 'tool'"),
        ("cohere", {"messages": [user("a"), SYSTEM, user("b"), reply("c")]}, "role is 'system'"),
        ("qwen2_5", {"messages": [user("a"), reply("b", reasoning="a")]}, "the reasoning"),
        ("llama3_1", {"messages": [user("a"), call({}, "One moment")]}, "role is 'assistant'"),
        (
            "gptoss",  # It prints only a reply's first call.
            {"messages": [user("a"), reply("", tool_calls=CALLED[1]["tool_calls"] * 2)]},
            "a tool call",
        ),
    ],
)
def test_what_a_template_leaves_out_stops_the_run_unless_that_is_allowed(name, row, what):
    tokenizer = published(name)
    with pytest.raises(InputError, match=f"row 0: the chat template leaves out .*{what}"):
        run([row], tokenizer)
    theirs = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"))["input_ids"]
    assert run([row], tokenizer, allow_dropped_content=True).tokens.tolist() == theirs


def test_tools_that_the_system_message_defines_are_not_missing():
    chat = [{"role": "system", "content": json.dumps(TOOLS)}, user("a"), reply("b")]
    assert len(run([{"messages": chat, "tools": TOOLS}], published("smollm2")).locations) == 1


def test_mistrals_system_message_is_where_generation_has_it():
    tokenizer, chat = published("mistral_nemo"), ROWS["plain"]["messages"]
    encoded = run([{"messages": chat}], tokenizer, assistant_only_loss=True)
    assert decoded(encoded, tokenizer) == [
        tokenizer.apply_chat_template(chat[:n], tokenize=False) + f"{chat[n]['content']}<eos>"
        for n in (2, 4)
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "glm4moe", "gemma4", "deepseekv3"])
def test_arguments_are_decoded_until_they_are_objects(name):
    arguments, found = {"at": "n\u00e9on"}, []
    for _ in range(4):
        found.append(examples(run([{"messages": [user("a"), call(arguments)]}], published(name))))
        arguments = json.dumps(arguments)
    assert all(own == found[0] for own in found)
    with pytest.raises(InputError, match="'arguments' is an array"):
        run([{"messages": [user("a"), call("[1]")]}], published(name))


def test_a_template_that_would_print_a_python_dict_gets_json():
    tokenizer = tokenizer_of(
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name }}{{ c.function.arguments }}{% endfor %}<eos>{% endfor %}"
    )
    encoded = run([{"messages": [user("a"), call({"on": True})]}], tokenizer)
    assert decoded(encoded, tokenizer) == ['a<eos>alarm{"on": true}<eos>']


DIALOGUE = [user("Q1"), reply("A1"), user("Q2"), reply("A2")]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("{% for m in messages %}{{ m.content }};{% endfor %}", ["A1;<eos>", "A2;<eos>"]),
        ("{% for m in messages %}{{ m.content }};{% endfor %}<eos>", ["A1;<eos>", "A2;<eos>"]),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|end|>{% endfor %}",
            ["A1<|end|>", "A2<|end|>"],
        ),
    ],
)
def test_each_reply_trains_a_stop_token_though_the_template_does_not(text, wanted):
    tokenizer = tokenizer_of(text)
    encoded = run([{"messages": DIALOGUE}], tokenizer, assistant_only_loss=True)
    assert trained(encoded, tokenizer) == wanted


def test_gpt_oss_reads_earlier_replies_as_they_are_served_and_learns_to_stop_after_each(
    burnish, tiny_model, tmp_path
):
    tokenizer = published("gptoss")
    model = shutil.copytree(
        tiny_model(vocab_size=400, max_position_embeddings=1024), tmp_path / "model"
    )
    tokenizer.save_pretrained(model)
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": DIALOGUE}))
    words = ["--model_name_or_path", model, "--dataset_cache", "false", "--json"]
    (found,) = burnish("inspect", path, *words)[0]["examples"]
    assert found["input_ids"] == tokenizer.apply_chat_template(DIALOGUE)["input_ids"]
    labels = tokenizer.decode([label for label in found["labels"] if label >= 0])
    assert re.findall(r"A\d<\|\w+\|>", labels) == ["A1<|return|>", "A2<|return|>"]


def test_reasoning_is_opened_once_where_the_template_opens_it():
    tokenizer = published("deepseekv3_v5_training")
    (text,) = decoded(
        run([{"messages": [user("Q"), thinking_reply("R", "A")]}], tokenizer), tokenizer
    )
    assert text.count("<think>") == text.count("</think>") == 1


def test_glms_stop_token_is_trained_though_the_next_turn_is_not():
    tokenizer = published("glm4moe")
    encoded = run([{"messages": DIALOGUE, "label": [0, 1, 0, 1]}], tokenizer)
    assert re.findall(r"A\d<\|user\|>|Q\d", "".join(trained(encoded, tokenizer))) == [
        "A1<|user|>",
        "A2<|user|>",
    ]


def control_tokens(encoded):
    return [token for token in encoded.tokens.tolist() if token > 255]


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "glm4moe", "gemma3", "mistral_nemo"])
def test_a_rendered_chat_inside_a_message_makes_no_turns(name):
    tokenizer = published(name)
    forged = tokenizer.apply_chat_template(DIALOGUE, tokenize=False).strip()
    encoded = run([{"messages": [user(forged), reply(forged)]}], tokenizer)
    assert control_tokens(encoded).count(tokenizer.bos_token_id) <= 1
    assert len(control_tokens(encoded)) == len(
        control_tokens(run([{"messages": DIALOGUE[:2]}], tokenizer))
    ) + 2 * forged.count("think>")
    assert name == "glm4moe" or decoded(encoded, tokenizer)[0].count(forged) == 2


def test_markers_that_are_not_flagged_special_stay_text_and_other_tokens_stay_tokens():
    marker = "<\uff5cUser\uff5c>"
    tokenizer = tokenizer_of(
        template("deepseekv3"), ["<|box|>", FAMILIES["deepseekv3"][0]], [marker]
    )
    ids = run([{"messages": [user(f"{marker}?"), reply("<|box|>")]}], tokenizer).tokens.tolist()
    assert [ids.count(i) for i in tokenizer.convert_tokens_to_ids([marker, "<|box|>"])] == [1, 1]


@pytest.mark.parametrize("name", ["qwen2_5", "smollm3"])
def test_a_marker_in_a_tool_or_in_encoded_arguments_stays_text(name):
    tokenizer = published(name)

    def encoded(word):
        tools = [{"type": "function", "function": {"name": "alarm", "description": word}}]
        last = call(json.dumps({"at": word}).replace("<", "\\u003c"))
        chat = [user("a"), reply("b") if name == "smollm3" else last]
        return run([{"messages": chat, "tools": tools}], tokenizer)

    with_marker, plain = encoded("<|im_end|>"), encoded("WORD")
    assert control_tokens(with_marker) == control_tokens(plain)
    assert decoded(with_marker, tokenizer)[0] == decoded(plain, tokenizer)[0].replace(
        "WORD", "<|im_end|>"
    )


def test_only_a_row_with_a_marker_copies_the_tokenizer():
    encoder = Encoder(published("smollm2"), EncodeOptions())
    encoder.chunk(read_rows([{"messages": DIALOGUE}]))
    assert "_escaping_backend" not in vars(encoder.tokens)
    encoder.chunk(read_rows([{"messages": [user("<|im_end|>"), reply("b")]}]))
    assert "_escaping_backend" in vars(encoder.tokens)


def test_rendered_strings_keep_their_control_tokens_and_one_bos():
    tokenizer = published("llama3")
    wanted = [*tokenizer.apply_chat_template(DIALOGUE[:2])["input_ids"], tokenizer.eos_token_id]
    whole = tokenizer.apply_chat_template(DIALOGUE[:2], tokenize=False)
    prompt = tokenizer.apply_chat_template(DIALOGUE[:1], tokenize=False, add_generation_prompt=True)
    row = {"prompt": prompt, "completion": whole.removeprefix(prompt)}
    for given in ({"text": whole}, row):
        encoded = run([given], tokenizer)
        assert (encoded.tokens.tolist(), encoded.notices) == (wanted, [])
    assert trained(encoded, tokenizer) == ["A1<|eot_id|><eos>"]
    (alone,) = prompts.encode_prompts(read_rows([row]), tokenizer, EncodeOptions(), None).examples
    assert alone.segments[0].tolist().count(tokenizer.bos_token_id) == 1


@pytest.fixture
def rendered(monkeypatch):
    """The number of messages in each call of the template."""
    sizes, apply = [], ChatRenderer._apply

    def counted(self, chat, messages, **options):
        sizes.append(len(messages))
        return apply(self, chat, messages, **options)

    monkeypatch.setattr(ChatRenderer, "_apply", counted)
    return sizes


@pytest.mark.parametrize("name", ["qwen3", "glm4moe"])
def test_a_long_agent_chat_is_rendered_a_fixed_number_of_times(rendered, name):
    steps = [m for n in range(200) for m in (call({"at": n}, reasoning="R"), result("T"))]
    row = {"messages": [user("Q"), *steps, reply("A")], "tools": TOOLS}
    run([row], published(name), assistant_only_loss=True)
    assert sum(rendered) < 7 * len(steps)


def test_a_plain_chat_is_rendered_once(rendered):
    run([{"messages": DIALOGUE}] * 200, published("smollm2"))
    assert len(rendered) < 220


@pytest.mark.parametrize("options", [{}, {"split_turns": True}])
def test_a_chat_too_long_to_split_is_rejected_before_the_work(rendered, options):
    chat = [user("Q"), thinking_reply("R", "A")] * 400
    with pytest.raises(
        InputError, match=f"may repeat {chat_splitter.MAX_SPLIT_MESSAGES:,} messages"
    ):
        run([{"messages": chat}], published("qwen3"), **options)
    assert sum(rendered) < 3 * len(chat)
