import time
import tracemalloc

import pytest

from edgespec.errors import EdgespecError, UsageError
from edgespec.text import sandbox
from edgespec.text.template import ChatTemplate

MESSAGES = [
    {"role": "system", "content": " Be <brief> & kind. "},
    {"role": "user", "content": "Grüße\nan alle"},
    {"role": "assistant", "content": "<think>hm</think>\nHallo"},
    {"role": "user", "content": "{{ 7 * 7 }}"},
]
TOOLS = [{"type": "function", "function": {"name": "zählen", "description": "<b>", "a": [1, None]}}]
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}

ORDINARY = [
    "{{ bos_token }}\n  {% for m in messages %}\n  {{ m.role + ': ' + m['content'] | trim }}\n"
    "  {% endfor %}\n{% if add_generation_prompt %}assistant:{% endif %}\n",
    "{{ tools | tojson }}{{ tools[0] | tojson(indent=4) }}{{ tools | tojson(sort_keys=true) }}"
    "{{ tools | tojson(separators=(',', ':'), ensure_ascii=true) }}",
    "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ loop.revindex }}"
    "{{ loop.previtem.role }}{% if loop.index0 % 3 == 2 %}{% break %}{% endif %}{% endfor %}",
    "{% set x = 1 %}{% for m in messages %}{% generation %}\n{% set x = 2 %}{{ m.content }}"
    "{% endgeneration %}{{ x }}{{ eos_token }}{% endfor %}",
    "{{ strftime_now('%Y') }}{{ documents is none }}{{ unknown }}{{ unknown is defined }}",
    "{% set ns = namespace(text='') %}{% for m in messages[::-1] if m.role != 'system' %}"
    "{% set ns.text = ns.text ~ m.content.split('</think>')[-1].lstrip('\\n') ~ loop.length %}"
    "{% endfor %}{{ ns.text.replace('a', 'ä') }}",
    "{% macro show(v) %}{% if v is mapping %}{% for k, x in v.items() %}{{ k }}={{ show(x) }};"
    "{% endfor %}{% else %}{{ v }}{% endif %}{% endmacro %}{{ show(tools[0]) }}",
    "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join(', ') }}"
    "{{ '|'.join(messages | map(attribute='role') | map('upper')) }}{{ '=' * 2 ** 3 }}",
    "{% set a, b = 'x', 2 %}{{ '%s-%03d' % (a, b) }}{{ '{}:{:>4}'.format(a, b) }}"
    "{% set block %}a\nb{% endset %}{{ block | indent(2) }}{% filter upper %}q{% endfilter %}",
    "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}"
    "{% for x in nothing %}x{% else %}none{% endfor %}{{ messages[1:] | length }}",
]


@pytest.mark.parametrize("source", ORDINARY)
def test_rendering_matches_transformers(source):
    reference = pytest.importorskip("transformers.utils.chat_template_utils")
    [expected], _ = reference.render_jinja_template(
        [MESSAGES], tools=TOOLS, chat_template=source, add_generation_prompt=True, **SPECIAL
    )
    assert ChatTemplate(source, SPECIAL).render(MESSAGES, TOOLS) == expected


def test_a_template_can_refuse_a_conversation():
    with pytest.raises(UsageError, match="roles must alternate"):
        ChatTemplate("{{ raise_exception('roles must alternate') }}", {}).render(MESSAGES)


def test_a_syntax_error_names_its_line():
    with pytest.raises(EdgespecError, match="invalid at line 2"):
        ChatTemplate("fine\n{% if %}", {}).render(MESSAGES)


def test_a_long_conversation_fits_the_limits():
    source = (
        "{% set ns = namespace(out='') %}{% for m in messages %}"
        "{% set ns.out = ns.out + m.role + m.content %}{% endfor %}{{ ns.out }}"
    )
    messages = [{"role": "user", "content": "word " * 200} for _ in range(1000)]
    assert len(ChatTemplate(source, {}).render(messages)) == 1_004_000


def repeated(step, start="'xx'"):
    return (
        f"{{% set ns = namespace(v={start}) %}}{{% for _ in range(99) %}}"
        f"{{% set ns.v = {step} %}}{{% endfor %}}{{{{ ns.v }}}}"
    )


BIG = "{% set s = 'x' * 100000 %}"
RUNAWAY = [
    "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% for a in [1] recursive %}{% if loop.depth < 4 %}{{ loop(range(99999)) }}{% endif %}"
    "{% endfor %}",
    BIG + "{% for a in s %}{{ s }}{% endfor %}",
    BIG + "{% set kept %}{% for a in s %}{{ s }}{% endfor %}{% endset %}",
    "{{ 'x' * 10 ** 10 }}",
    "{{ 10 ** 10 * [1] }}",
    "{{ 9 ** (9 ** 9) }}",
    repeated("ns.v + ns.v"),
    repeated("ns.v ~ ns.v"),
    repeated("ns.v * ns.v", "3"),
    repeated("[ns.v, ns.v]"),
    repeated("dict(a=ns.v, b=ns.v)"),
    repeated("ns.v | tojson"),
    BIG + "{{ s.replace('x', s) }}",
    BIG + "{{ s | replace(new=s, old='') }}",
    BIG + "{{ s.join(s) }}",
    BIG + "{{ s | map('upper') | join(s) }}",
    BIG + "{{ s | map('replace', 'x', s) | list }}",
    BIG + "{{ ('{0}' * 100000).format(s) }}",
    "{{ 'x'.ljust(10 ** 10) }}",
    "{{ 'x' | center(10000000000) }}",
    "{{ 'x' | indent(10000000000) }}",
    "{{ [1] | tojson(indent=10000000000) }}",
    "{{ '%9999999999d' % 1 }}",
    "{{ '%*d' % (9999999999, 1) }}",
    "{{ '{:9999999999}'.format(1) }}",
    "{{ '{:{}}'.format(1, 9999999999) }}",
    "{{ 1 | round(999999999, 'ceil') }}",
    "{{ lipsum(10 ** 9) }}",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
    "x" * 300_000,
]


@pytest.mark.parametrize("source", RUNAWAY, ids=lambda source: source[-50:])
def test_a_runaway_template_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.1)
    start = time.thread_time()
    tracemalloc.start()
    try:
        with pytest.raises(EdgespecError, match="chat template") as caught:
            ChatTemplate(source, {}).render(MESSAGES)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert not isinstance(caught.value.__cause__, MemoryError)
    assert peak < 50e6
    assert time.thread_time() - start < 2


@pytest.mark.parametrize(
    "source",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{% include 'other.jinja' %}"],
)
def test_a_template_reaches_nothing_but_its_variables(source):
    with pytest.raises(EdgespecError, match="chat template failed"):
        ChatTemplate(source, {}).render(MESSAGES)


def test_a_long_conversation_has_more_time_but_not_without_end(monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.01)
    endless = ChatTemplate("{% for a in range(9999) %}" * 3 + "{% endfor %}" * 3, {})
    for count, seconds in ((4, "0.01"), (800, "0.04"), (8000, "0.1")):
        with pytest.raises(EdgespecError, match=f"more than {seconds} seconds"):
            endless.render(MESSAGES[:1] * count)
