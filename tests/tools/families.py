"""Small templates with the habits of each family's real one, and replies as its models write them.

One tokenizer serves all: SmolLM2's, with its spare special tokens renamed. As in Qwen, the tags
`<tool_call>` and `<think>` are not special.
"""

import json
import re
from dataclasses import dataclass

SPECIAL = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"]
SPECIAL += ["<|python_tag|>", "<|eom_id|>", "<|start|>", "<|channel|>", "<|constrain|>"]
SPECIAL += ["<|message|>", "<|end|>", "<|call|>", "<|return|>"]
FIRST_SPARE, EOS = 3, 2


def function(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    fields = {"name": name, "description": f"Runs {name}", "parameters": parameters}
    return {"type": "function", "function": {**fields, "strict": strict}}


TIDE = function("tide", port={"enum": ["Ré", "Brest"]})
TIDES = function("tides", deep={"type": "boolean"})  # one name begins the other
TOOLS = [TIDE, TIDES]
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
ARGUMENTS = {
    "tide": [{"port": "Ré"}, {"port": "Brest"}],
    "tides": [{"deep": True}, {"deep": False}],
}
RE, DEEP = '{"port": "Ré"}', '{"deep": true}'
ASK = [{"role": "user", "content": "When is high water?"}]


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    choice = {"mode": mode, "tools": [named(name) for name in names]}
    return {"type": "allowed_tools", "allowed_tools": choice}


def is_valid(name, arguments):
    return json.loads(arguments) in ARGUMENTS[name]


def split_special(text):
    return [piece for piece in re.split(f"({'|'.join(map(re.escape, SPECIAL))})", text) if piece]


QWEN = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

OPENS_THINKING = """
{%- for tool in tools or [] %}{{ tool | tojson }} in <tool_call>{% endfor %}
{%- for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}assistant: <think>
{% endif %}"""

LLAMA = """
{%- if tools is not none %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{%- if 'tool_calls' in m %}
{%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{%- set call = m.tool_calls[0].function -%}
assistant: {"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{%- else %}{{ 'ipython' if m.role == 'tool' else m.role }}: {{ m.content }}{% endif -%}
<|im_end|>{% endfor %}assistant:"""

_MISTRAL = """
{%- macro short(id) %}{{ id if id | length == 9 else raise_exception('bad id') }}{% endmacro %}
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set turn = namespace(user=true) %}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages if m.role != 'system' %}
{%- if m.role == 'tool' %}({{ short(m.tool_call_id) }}: {{ m.content }})
{%- elif m.tool_calls %}{% for call in m.tool_calls %}[TOOL_CALLS]CALL{% endfor %}
{%- else %}
{%- if (m.role == 'user') != turn.user %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- set turn.user = not turn.user %}({{ system if loop.last }} {{ m.content }})
{%- endif %}{% endfor %}"""
MISTRAL_LIST = _MISTRAL.replace("]CALL", "][{{ call.function | tojson }} {{ short(call.id) }}]")
MISTRAL_NAMED = "Think between [THINK] and [/THINK]." + _MISTRAL.replace(
    "]CALL",
    "]{{ call.function.name }}[CALL_ID]{{ short(call.id) }}[ARGS]{{ call.function.arguments }}",
)

HARMONY = """<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}
{%- for tool in tools or [] %}{{ ' // ' + tool.function.description }}{% endfor %}<|end|>
{%- for m in messages %}<|start|>{{ m.role }}
{%- if 'tool_calls' in m %}{% set call = m.tool_calls[0].function %}
{%- if m.content and m.thinking %}{{ raise_exception('content or thinking') }}{% endif %}
{{- ' to=functions.' + call.name }}<|channel|>commentary<|message|>{{ call.arguments }}<|call|>
{%- else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""


@dataclass(frozen=True)
class Family:
    template: str | None  # None is SmolLM2's, which ignores tools
    one: str  # calls tide(RE)
    two: str | None  # calls tide(RE) and tides(DEEP)
    text_first: str  # what "Wait" looks like before a call
    thought: str = ""  # what "Hmm" looks like as reasoning
    answer: str = ""  # what precedes an answer


def _hermes(template, thought=""):
    one = f'<tool_call>\n{{"name": "tide", "arguments": {RE}}}\n</tool_call>'
    two = f'{one}\n<tool_call>\n{{"name": "tides", "arguments": {DEEP}}}\n</tool_call>'
    return Family(template, one, two, "Wait\n", thought)


_LISTED = f'{{"name": "tide", "arguments": {RE}, "id": "a1B2c3D4e"}}'
_LLAMA_CALL = f'{{"name": "tide", "parameters": {RE}}}'
_NEXT = "<|end|><|start|>assistant"
FAMILIES = {
    "built-in": _hermes(None),
    "qwen": _hermes(QWEN, "<think>\nHmm\n</think>\n\n"),
    "opens-thinking": _hermes(OPENS_THINKING, "Hmm\n</think>\n\n"),
    "llama": Family(
        LLAMA,
        _LLAMA_CALL,
        f'{_LLAMA_CALL}; {{"name": "tides", "parameters": {DEEP}}}',
        "Wait<|python_tag|>",
    ),
    "mistral-list": Family(
        MISTRAL_LIST,
        f"[TOOL_CALLS] [{_LISTED}]",
        f'[TOOL_CALLS][{_LISTED}, {{"name": "tides", "arguments": {DEEP}}}]',
        "Wait",
    ),
    "mistral-named": Family(
        MISTRAL_NAMED,
        f"[TOOL_CALLS]tide[ARGS]{RE}",
        f"[TOOL_CALLS]tide[CALL_ID]a1B2c3D4e[ARGS]{RE}[TOOL_CALLS]tides[ARGS]{DEEP}",
        "Wait",
        "[THINK]Hmm[/THINK]",
    ),
    "harmony": Family(
        HARMONY,
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{RE}",
        None,
        f"<|channel|>commentary<|message|>Wait{_NEXT}",
        f"<|channel|>analysis<|message|>Hmm{_NEXT}",
        "<|channel|>final<|message|>",
    ),
}
