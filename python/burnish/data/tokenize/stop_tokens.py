"""Finds the tokens at which a template's replies end, so that each reply can teach one."""

import re
from typing import NamedTuple

from burnish.data.errors import RowError
from burnish.data.formats.messages import Message
from burnish.data.tokenize.assistant_spans import Render
from burnish.data.tokenize.template_features import PROBE_REPLY

_NEXT = "BurnishNext"


class TurnEnding(NamedTuple):
    """How a template ends one kind of reply: a plain one, or a tool call."""

    stop_tokens: list[str]
    to_append: str  # after the chat's last message, where the template prints none
    ends_earlier: bool  # whether a token comes between the reply and the next message
    # What it prints for the stop token after an earlier reply, if generation cannot stop at that.
    stand_in: str = ""


def find_ending(
    render: Render,
    before: list[Message],
    reply: Message,
    control: re.Pattern[str],
    inner: str,
    eos: str | None,
) -> TurnEnding | None:
    """Tries such a reply as the last message, which is how it is generated, and before another.

    `inner` is what the template prints between reasoning and answer, where nothing may stop.
    """

    def shown(*more: Message) -> str:
        try:
            return render([*before, *more]).rstrip()
        except RowError:
            return ""  # The template refuses this part of the chat.

    plain: Message = {"role": "assistant", "content": PROBE_REPLY}
    _, is_shown, tail = shown(plain).rpartition(PROBE_REPLY)
    last = [token for token in control.findall(tail if is_shown else "") if token not in inner][:1]
    if calls := reply.get("tool_calls"):
        text = shown(reply)
        longer = shown(
            reply, {"role": "tool", "content": _NEXT, "tool_call_id": calls[0].get("id")}
        )
        between = longer[len(text) :] if longer.startswith(text) else ""
    else:
        text = is_shown
        longer = shown(plain, {"role": "user", "content": _NEXT})
        between = longer.rpartition(PROBE_REPLY)[2]
    if not text:
        return None
    following = control.findall(between.partition(_NEXT)[0])[:1]
    # Where a plain reply is left open, the tag that closes one call of several is no end either.
    if calls and (last or not following):
        last = [token for token in control.findall(text)[-1:] if text.endswith(token)]
    if calls and last:
        return TurnEnding(last, "", True)
    ends_earlier = bool(following) or not longer
    if not last:
        stops = following or [token for token in (eos,) if token]
        return TurnEnding(stops, "".join(stops), ends_earlier)
    # An earlier reply may end with another token than the last does.
    is_other = following and between.startswith(following[0])
    if not is_other or last[0] in between.partition(_NEXT)[0]:
        return TurnEnding(last, "", ends_earlier)
    if following[0] in inner:
        return TurnEnding(last, "", ends_earlier, stand_in=following[0])
    return TurnEnding(last + following, "", ends_earlier)
