"""A model that thinks, with an engine that says what each test tells it to."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import pytest

from saltern import LLM
from saltern.frontends.served import ServedModel
from tests.http.dialects.script import Script
from tests.http.serving import NAME, Server, serve

THINKING_TEMPLATE = """\
{%- for message in messages -%}
{{ '<|im_start|>' + message.role + '\\n' }}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif -%}
{{ message.content + '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
{%- if enable_thinking is false %}{{ '<think></think>' }}{% endif %}{% endif %}"""


@pytest.fixture(scope="session")
def thinker(tiny_model: Path) -> Iterator[ServedModel]:
    with LLM(tiny_model, served_model_name=NAME, chat_template=THINKING_TEMPLATE, threads=1) as llm:
        yield llm.served


@pytest.fixture(scope="module")
def thinker_server(thinker: ServedModel) -> Iterator[Server]:
    with serve(thinker) as server:
        yield server


@pytest.fixture(scope="module")
def scripted(thinker: ServedModel) -> Iterator[tuple[Server, Script]]:
    script = Script(thinker.tokenizer)
    with serve(dataclasses.replace(thinker, engine=script), keep_alive_s=0.1) as server:
        yield server, script
