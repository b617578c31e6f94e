"""The same conversations in each dataset format, and ways to store them."""

import json

from chats import reply, user

CONVERSATIONS = [
    (
        "Be brief; be kind.",
        [('Say "red", twice', "red, red"), ("naïve\tcafé", "line one\nline two")],
    ),
    (None, [("2 + 2?", "4")]),
    (None, [("red sky", "red sky"), ("[1, 2]", "{'a': 1}"), ("€5", "½")]),
]


def messages(system, pairs):
    turns = [{"role": "system", "content": system}] if system else []
    return turns + [
        turn for prompt, completion in pairs for turn in (user(prompt), reply(completion))
    ]


def sharegpt(turns, roles):
    return [{"from": roles.get(m["role"], m["role"]), "value": m["content"]} for m in turns]


def present(**columns):
    return {name: value for name, value in columns.items() if value}


FORMATS = {
    "messages": lambda s, p: {"messages": messages(s, p)},
    "other case": lambda s, p: {
        " Messages": [{"ROLE": m["role"].title(), "Content": m["content"]} for m in messages(s, p)]
    },
    "parts": lambda s, p: {
        "messages": [
            {**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages(s, p)
        ]
    },
    "flags": lambda s, p: {
        "messages": [{**m, "weight": 1} for m in messages(s, p)],
        "label": [1] * len(p),
    },
    "sharegpt": lambda s, p: {
        "conversations": sharegpt(messages(s, p), {"user": "human", "assistant": "gpt"})
    },
    "sharegpt system": lambda s, p: present(
        conversations=sharegpt(messages(None, p), {"user": "Human", "assistant": "chatgpt"}),
        system=s,
    ),
    "alpaca": lambda s, p: (
        present(instruction=p[-1][0], output=p[-1][1], system=s, history=p[:-1]) | {"input": ""}
    ),
    "query": lambda s, p: present(query=p[-1][0], response=p[-1][1], system=s, history=p[:-1]),
    "erniekit": lambda s, p: present(src=[a for a, _ in p], tgt=[b for _, b in p], system=s),
    "erniekit is_system": lambda s, p: {
        "src": [s] * bool(s) + [a for a, _ in p],
        "tgt": [""] * bool(s) + [b for _, b in p],
        "is_system": int(bool(s)),
    },
}


def rows_in(row_format):
    return json.loads(json.dumps([FORMATS[row_format](*chat) for chat in CONVERSATIONS]))


def write_file(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name
