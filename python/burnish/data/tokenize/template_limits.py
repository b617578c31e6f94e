"""Bounds the work of a chat template, which is untrusted code that ships with a model.

Jinja's sandbox does not limit loops, so the template is compiled with a counter in each loop, macro
and string operation. Work is counted rather than timed, so the outcome is the same on any machine,
thread or process.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextvars import ContextVar
from functools import cache, lru_cache, wraps
from importlib.metadata import version
from types import BuiltinMethodType, FunctionType
from typing import Any

from burnish.errors import InputError

MAX_TEMPLATE_SIZE = 500_000  # characters
# A step is one executed template node, or CHARS_PER_STEP processed characters. The allowance per
# message is large because some published templates are quadratic in the number of messages.
MAX_STEPS, STEPS_PER_MESSAGE, STEPS_PER_CHAR = 10_000_000, 100_000, 20
MAX_TEXT, TEXT_PER_CHAR = 1_000_000, 16
CHARS_PER_STEP = 16
MAX_INT_BITS = 4096
_CALL_STEPS = 16
_SHORT_TEXT = 1024  # characters, which are copied in the time of a step
_SMALL_BRANCH = 32  # nodes, which are counted with the block around them

# Filters that take the same time on any value, and those that do not look inside its items.
_CONSTANT_TIME = {"length", "count", "default", "d", "first", "last", "attr", "items"}
_SHALLOW = {"list", "map", "select", "reject", "selectattr", "rejectattr", "reverse", "dictsort"}
# Filters and methods that make as much as a number asks for, and all that may grow their input.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes", "round"}
_GROWING = _PADDING | {"join", "format", "format_map", "replace", "indent", "expandtabs", "tojson"}
_WIDTH = re.compile(r"[%:][-+ #<>^=.]*(\d{1,20})")
_TEXT, _CONTAINER = (str, bytes), (list, tuple, dict)
_DICT_ATTRIBUTES = frozenset(dir(dict))


class TemplateLimitError(InputError):
    """Fatal even with skip_bad_rows, since every further row might cost as much."""


def _limit_error(what: str) -> TemplateLimitError:
    return TemplateLimitError(
        f"the chat template {what}. Look in it for nested loops, recursion or repeated text, and "
        "give another with chat_template_path. If the chat has thousands of turns, split it."
    )


def _chars(value: Any) -> int:
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return sum(map(_chars, value))
    return len(value) + 1 if isinstance(value, str) else 1


class _Budget:
    """The limits scale with the chat, which is measured only once the base allowance runs out."""

    def __init__(self, messages: Any, variables: Mapping[str, Any]) -> None:
        self.steps, self.text = MAX_STEPS, MAX_TEXT
        self.messages, self.variables = messages, variables
        self.chars: int | None = None
        self.more_steps = 0

    def check(self, text: int = 0) -> None:
        if self.chars is None:
            given = [value for name, value in self.variables.items() if name != "chat_template"]
            self.chars = _chars([self.messages, given])
            self.more_steps = STEPS_PER_MESSAGE * len(self.messages) + STEPS_PER_CHAR * self.chars
            self.steps += self.more_steps
            self.text += TEXT_PER_CHAR * self.chars
        chat = f"for a chat of {self.chars:,} characters"
        if self.steps < 0:
            limit = MAX_STEPS + self.more_steps
            raise _limit_error(f"takes more than its limit of {limit:,} steps {chat}")
        if text > self.text:
            raise _limit_error(f"writes more than its limit of {self.text:,} characters {chat}")


_budget: ContextVar[_Budget] = ContextVar("template budget")


def _charge(steps: int) -> None:
    budget = _budget.get()
    budget.steps -= abs(int(steps))  # A template can call this too.
    if budget.steps < 0:
        budget.check()


def _charge_scan(value: Any) -> Any:
    """Charges for copying or searching `value`."""
    if isinstance(value, _TEXT):
        if len(value) > _SHORT_TEXT:
            _charge(len(value) // CHARS_PER_STEP)
    elif isinstance(value, _CONTAINER):
        _charge(len(value) // 2)
    return value


def _charge_iteration(value: Any) -> Any:
    """Charges for iterating over the items or characters of `value`."""
    if isinstance(value, Sized):
        _charge(len(value))
    return value


def _charge_output(value: Any) -> Any:
    """Charges for printing `value`, recursively: a short list may repeat one long item."""
    if type(value) is str and len(value) <= _SHORT_TEXT:
        return value
    if not isinstance(value, _CONTAINER):
        return _charge_scan(value)
    _charge(_CALL_STEPS * (1 + len(value)))
    for item in (*value, *value.values()) if isinstance(value, dict) else value:
        _charge_output(item)
    return value


def _concat(parts: Iterable[str]) -> str:
    parts, budget = list(parts), _budget.get()
    if (size := sum(map(len, parts))) > budget.text:
        budget.check(size)
    _charge(size // CHARS_PER_STEP)
    return "".join(parts)


def _charge_growth(name: str, subject: Any, args: Sequence[Any]) -> None:
    """Charges up front for a filter or method whose output may be far larger than its input."""
    sizes = [len(a) if isinstance(a, _TEXT) else abs(a) if isinstance(a, int) else 0 for a in args]
    widest = max(sizes, default=0)
    if name in _PADDING:
        chars = widest * CHARS_PER_STEP
    elif name == "join":
        chars = widest * len(subject)
    elif name == "replace":
        chars = widest * str(subject).count(str(args[0])) if args else 0
    elif name.startswith("format"):
        text = str(subject)
        # A number is as wide as its digits, unless the format takes it for a width.
        if "*" not in text and ":{" not in text:
            widest = max(map(_chars, args), default=0)
        chars = sum(map(int, _WIDTH.findall(text))) + widest * (text.count("{") + text.count("%"))
    else:  # An indent, for each line or tab. In JSON, any character may start a line.
        text = str(subject)
        chars = widest * (len(text) if name == "tojson" else 1 + sum(map(text.count, "\n\t")))
    _charge(chars // CHARS_PER_STEP)


def _counted_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # A context comes before the value.
    charge, grows = _charge_iteration if name in _SHALLOW else _charge_output, name in _GROWING

    @wraps(function)
    def counted(*args: Any, **keywords: Any) -> Any:
        if name == "join":  # Its items may come from a generator.
            args = (*args[:first], list(_charge_iteration(args[first])), *args[first + 1 :])
        charge(args[first])
        if grows and (rest := [*args[first + 1 :], *keywords.values()]):
            _charge_growth(name, args[first], _charge_output(rest))
        return function(*args, **keywords)

    return function if name in _CONSTANT_TIME else counted


def _counted_call(call: Callable[..., Any]) -> Callable[..., Any]:
    def counted(context: Any, function: Any, /, *args: Any, **keywords: Any) -> Any:
        # The sandbox hands out str.format in a wrapper.
        method = vars(function).get("__wrapped__") if type(function) is FunctionType else function
        if type(method) is not BuiltinMethodType:
            return call(context, function, *args, **keywords)
        owner: Any = method.__self__
        if (name := method.__name__) == "join" and args:
            args = (_charge_output(list(_charge_iteration(args[0]))),)
            _charge_growth(name, args[0], [owner])
        elif name in _GROWING:
            given = [value for key, value in keywords.items() if not key.endswith("_vars")]
            _charge_growth(name, owner, _charge_output([*args, *given]))
        if type(owner) is not dict and name not in ("startswith", "endswith"):
            _charge_scan(owner)
        return call(context, function, *args, **keywords)

    return counted


def _binary(_: Any, operator: str, left: Any, right: Any) -> Any:
    if operator == "%":
        if isinstance(left, str):
            _charge_growth(
                "format", left, _charge_output(right if type(right) is tuple else [right])
            )
        return left % right
    if isinstance(left, int) and isinstance(right, int):
        size = left.bit_length()
        if (size * right if operator == "**" else size + right.bit_length()) > MAX_INT_BITS:
            raise _limit_error(f"makes a number of more than {MAX_INT_BITS} bits")
    elif operator == "*":
        items, times = (right, left) if isinstance(left, int) else (left, right)
        if isinstance(items, Sized) and isinstance(times, int):
            _charge(
                len(items) * max(times, 0) // (CHARS_PER_STEP if isinstance(items, _TEXT) else 1)
            )
    return left * right if operator == "*" else left**right


def _instrument(node: Any) -> int:
    """Adds the counters below `node`, and returns the steps that its parent must count for it."""
    from jinja2 import nodes

    def apply_filter(name: str, value: Any) -> Any:
        return nodes.Filter(value, name, [], [], None, None, lineno=node.lineno)

    def charged(name: str, value: Any) -> Any:
        is_literal = isinstance(value, nodes.Const | nodes.TemplateData)
        is_charged = name == "_charge_scan" and isinstance(value, nodes.Add)  # by its operands
        return value if is_literal or is_charged else apply_filter(name, value)

    steps = _CALL_STEPS if isinstance(node, nodes.Call) else 1
    if isinstance(node, nodes.Const) and isinstance(node.value, str):
        steps += len(node.value) // CHARS_PER_STEP
    repeats = isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block)
    for field, value in list(node.iter_fields()):
        children = value if isinstance(value, list) else [value]
        child_steps = sum(_instrument(child) for child in children if isinstance(child, nodes.Node))
        counter = apply_filter("_charge", nodes.Const(child_steps + _CALL_STEPS))
        if field in ("body", "else_") and (
            child_steps > _SMALL_BRANCH or (repeats and field == "body")
        ):
            value.insert(0, nodes.ExprStmt(counter, lineno=node.lineno))
        elif field == "test" and value is not None and isinstance(node, nodes.For):
            node.test = nodes.Or(counter, value, lineno=node.lineno)
        else:
            steps += child_steps
    if isinstance(node, nodes.Concat | nodes.Output):
        node.nodes = [charged("_charge_output", part) for part in node.nodes]
    elif isinstance(node, nodes.Add):
        node.left, node.right = (
            charged("_charge_scan", node.left),
            charged("_charge_scan", node.right),
        )
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
        node.node = charged("_charge_scan", node.node)
    elif isinstance(node, nodes.Operand) and node.op in ("in", "notin"):
        node.expr = charged("_charge_scan", node.expr)
    return steps


@cache
def _environment() -> Any:
    """Builds a metered copy of transformers' environment, which is used while a budget is set."""
    from transformers.utils import chat_template_utils

    if not hasattr(chat_template_utils, "_compile_jinja_template"):
        raise TemplateLimitError(
            f"transformers {version('transformers')} compiles chat templates in a way that Burnish "
            "cannot limit. Upgrade Burnish, or install an earlier transformers."
        )
    original = chat_template_utils._compile_jinja_template
    # Each template gets an environment of its own, so no other is affected.
    environment = original("{# Burnish's environment #}").environment
    sandboxed_getattr = environment.getattr

    def get(owner: Any, name: str) -> Any:
        """Reads `message.role` without raising internally, which offsets the counters' overhead."""
        if type(owner) is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else environment.undefined(obj=owner, name=name)
        return sandboxed_getattr(owner, name)

    filters = {name: _counted_filter(name, f) for name, f in environment.filters.items()}
    environment.filters = filters | {f.__name__: f for f in (_charge, _charge_scan, _charge_output)}
    del environment.globals["lipsum"]
    environment.optimized = False  # It would run the counters once, while compiling.
    environment.intercepted_binops, environment.call_binop = frozenset(("*", "**", "%")), _binary
    environment.call, environment.concat = _counted_call(environment.call), _concat
    environment.getattr = get

    @wraps(original)
    def compile_template(template: str) -> Any:
        return compiled(template) if _budget.get(None) else original(template)

    chat_template_utils._compile_jinja_template = compile_template
    return environment


@lru_cache
def compiled(template: str) -> Any:
    """Raises Jinja's TemplateSyntaxError."""
    if len(template) > MAX_TEMPLATE_SIZE:
        raise _limit_error(f"has more than {MAX_TEMPLATE_SIZE:,} characters")
    environment = _environment()
    token = _budget.set(_Budget([], {}))  # Compiling evaluates the constants that are printed.
    try:
        _instrument(tree := environment.parse(template))
        result = environment.from_string(tree.set_environment(environment))
    finally:
        _budget.reset(token)
    result.globals = dict(result.globals)  # Each rendering copies them, and a ChainMap is slow.
    return result


def apply_chat_template(tokenizer: Any, messages: Any, **options: Any) -> Any:
    """`tokenizer.apply_chat_template`, which raises TemplateLimitError past the limits."""
    _environment()
    token = _budget.set(_Budget(messages, options))
    try:
        return tokenizer.apply_chat_template(messages, **options)
    finally:
        _budget.reset(token)
