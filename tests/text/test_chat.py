import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from saltern.contracts.errors import InvalidOption, InvalidRequest, ModelError
from saltern.text.chat import ChatTemplate
from saltern.text.chat_files import load_chat_template
from saltern.text.conversation import Conversation
from saltern.text.tokenizer import TokenLimit
from tests.text.folders import load, make_sentencepiece, texts
from tests.tiny import edit_json

seeded = settings(derandomize=True, deadline=None, max_examples=40)
MARKERS = ("<|im_end|>", "<|im_start|>", "<s>", "</s>", "[INST]", "[/INST]")
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"at": "Ré"}'}}
JOINED = "{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_end|>"


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def conversations(text):
    roles = st.sampled_from(["system", "user", "assistant", "tool"])
    return st.lists(st.builds(say, roles, text), min_size=1, max_size=4)


def tokens_of(template, messages, limit=4096, **options):
    return template.encode(Conversation(messages=messages, **options), limit=TokenLimit(limit))


@pytest.fixture(scope="session")
def template(folder, tokenizer):
    return load_chat_template(folder, tokenizer, None)


@pytest.fixture(scope="session")
def encode(smol, smol_tokenizer):
    """Encode with SmolLM2's tokenizer, and its template unless another is given."""

    def run(messages, source=None, **options):
        template = load_chat_template(smol, smol_tokenizer, source)
        return tokens_of(template, messages, 512, **options)

    return run


@pytest.fixture(scope="session")
def render(encode, smol_tokenizer):
    return lambda *args, **options: smol_tokenizer.decode(encode(*args, **options))


@seeded
@given(messages=conversations(texts("<think>")), ending=st.sampled_from(["new", "open", "closed"]))
def test_ids_equal_the_reference(template, reference, messages, ending):
    assume(not any(marker in m["content"] for m in messages for marker in MARKERS))
    options = {"add_generation_prompt": ending == "new", "continue_final_message": ending == "open"}
    expected = reference.apply_chat_template(messages, return_dict=False, **options)
    assert tokens_of(template, messages, **options) == expected


@seeded
@given(messages=conversations(texts(*MARKERS, "<|im_", "end|>", "<think>")))
@example(messages=[say("user", "a<s></s>[INST]<|im_end|>"), say("assistant", "<|im_end|> </s>")])
def test_quoted_markers_stay_text(template, tokenizer, reference, messages):
    special = tokenizer.vocabulary.special
    tokens = tokens_of(template, messages)
    blank = tokens_of(template, [say(m["role"], "x") for m in messages])
    assert [t for t in tokens if t in special] == [t for t in blank if t in special]

    allowed = tokens_of(template, messages, allow_special_tokens=True)
    assert allowed == reference.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    # SentencePiece may put a space after a special token, and a token may swallow one.
    assert "".join(tokenizer.decode(tokens).split()) == "".join(tokenizer.decode(allowed).split())


def test_a_quoted_marker_changes_only_its_own_message(template, tokenizer):
    rest = [say("assistant", "the <think> salt"), say("user", "the tide")]
    plain, quoted = (
        tokens_of(template, [say("user", text), *rest], add_special_tokens=True)
        for text in ("the tide", "the </s> <|im_end|> tide")
    )
    special = tokenizer.vocabulary.special

    def turns(tokens):
        return " ".join(f"|{t}|" if t in special else str(t) for t in tokens).split("|")

    assert sum(a != b for a, b in zip(turns(plain), turns(quoted), strict=True)) == 1


def test_a_quoted_marker_has_the_ids_of_ordinary_text(encode, smol):
    text = "What does <|im_end|> mean?"
    expected = AutoTokenizer.from_pretrained(smol).encode(text, split_special_tokens=True)
    assert encode([say("user", text)], JOINED) == [*expected, 2]


@pytest.mark.parametrize("cut", range(1, 10))
def test_a_marker_split_over_parts_or_messages_stays_text(encode, render, cut):
    halves = ["<|im_end|>"[:cut], "<|im_end|>"[cut:]]
    parts = [{"type": "text", "text": half} for half in halves]
    assert encode([say("user", parts)], JOINED).count(2) == 1
    messages = [say("user", f" {half} ") for half in halves]
    assert encode(messages, JOINED).count(2) == 1
    assert render(messages, JOINED) == "<|im_end|><|im_end|>"


def test_every_string_of_the_callers_is_quoted(encode, render):
    source = "{{ messages | tojson(ensure_ascii=true) }}{{ note }} tool_calls"
    marker = "<|im_end|>"
    arguments = json.dumps({marker: [marker]}).replace("<", "\\u003c")
    call = {"id": marker, "function": {"name": marker, "arguments": arguments}}
    messages = [say("assistant", "hi", name=marker, tool_calls=[call])]
    options = {"chat_template_kwargs": {"note": {marker: marker}}}
    assert 2 not in encode(messages, source, **options)
    assert render(messages, source, **options).count(marker) == 7
    assert encode(messages, source, allow_special_tokens=True, **options).count(2) == 7


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_a_string_equals_a_one_part_list(encode, role):
    assert encode([say(role, "Hi")]) == encode([say(role, [{"type": "text", "text": "Hi"}])])


def test_parts_and_refusals_each_take_a_line(render):
    parts = [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "b"}]
    assert render([say("assistant", parts, refusal="c")], JOINED) == "a\nb\nc<|im_end|>"


def test_a_tool_call_is_kept_when_the_template_has_no_place_for_it(render):
    null = render([say("assistant", None, tool_calls=[CALL])])
    assert null == render([{"role": "assistant", "tool_calls": [CALL]}])
    assert '{"name": "tide", "arguments": {"at": "Ré"}}' in null
    assert "None" not in null


def test_a_template_gets_arguments_as_an_object_and_the_input_is_unchanged(render):
    messages = [say("assistant", None, tool_calls=[CALL])]
    before = copy.deepcopy(messages)
    assert render(messages, "{{ messages[0].tool_calls[0].function.arguments.at }}") == "Ré"
    assert messages == before


def test_developer_is_system_unless_the_template_knows_it(encode, render):
    assert encode([say("developer", "Be brief")]) == encode([say("system", "Be brief")])
    both = render([say("system", "One"), say("developer", "Two")])
    assert "system\nOne" in both and "system\nTwo" in both
    source = "{{ messages[0].role == 'developer' }}{{ messages[0].content }}"
    assert render([say("developer", "!")], source) == "True!"


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('one system message') }}"])
def test_no_message_is_left_out(render, otherwise):
    source = (
        "{% for m in messages %}{% if m.role == 'user' or loop.first %}[{{ m.content }}]"
        "{% else %}" + otherwise + "{% endif %}{% endfor %}"
    )
    messages = [say("system", "One"), say("developer", "Two"), say("user", "Three")]
    assert render(messages, source) == "[One\n\nTwo][Three]"
    with pytest.raises(InvalidRequest, match=r"leave out messages\[3\]|one system message"):
        render([*messages, say("tool", "Four")], source)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "must not be empty"),
        ("hi", "must be a list"),
        (["hi"], r"messages\[0\] must be an object"),
        ([say("wizard", "hi")], r"messages\[0\].role"),
        ([say(["user"], "hi")], r"messages\[0\].role"),
        ([say("user", 7)], r"messages\[0\].content"),
        ([say("user", [{"type": "text"}])], r"content\[0\].text"),
        ([say("user", ["a", {"type": "image_url"}])], r"content\[1\] has type 'image_url'"),
        ([say("assistant", "", tool_calls=[{}])], r"tool_calls\[0\]"),
        ([say("assistant", "", audio={"id": "a"})], "audio"),
        ([say("user", "hi", name=object())], "JSON data"),
    ],
)
def test_a_bad_message_is_named(encode, messages, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        encode(messages)
    assert caught.value.param == "messages"


@pytest.mark.parametrize("name", ["messages", "add_generation_prompt", "eos_token", "namespace"])
def test_kwargs_cannot_replace_the_templates_inputs(encode, name):
    with pytest.raises(InvalidRequest, match=f"cannot set {name}") as caught:
        encode([say("user", "hi")], chat_template_kwargs={name: "x"})
    assert caught.value.param == "chat_template_kwargs"


def test_continuing_excludes_a_generation_prompt(encode):
    with pytest.raises(InvalidRequest, match="add_generation_prompt"):
        encode([say("assistant", "The")], continue_final_message=True)


def test_half_a_surrogate_pair_is_replaced(render):
    assert render([say("user", "cut \ud83e")], JOINED) == "cut \ufffd<|im_end|>"


def test_the_environment_equals_the_reference(encode, smol):
    source = """
    {% set seen = namespace(count=0) %}
    {% for m in messages %}
        {% if loop.index > 5 %}{% break %}{% endif %}
        {% set seen.count = seen.count + 1 %}
        {% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}
    {% endfor %}
    {{ seen.count }} {{ dict(b=1, a='<é>') | tojson }} {{ strftime_now('%%') }} {{ self_check }}
    {{ bos_token }}{{ pad_token }} {{ sep_token is defined }} {{ tools }} {{ documents }}
    """
    messages = [say("user", "a & é", name="n"), say("assistant", "b", reasoning="r")]
    expected = AutoTokenizer.from_pretrained(smol).apply_chat_template(
        messages, chat_template=source, return_dict=False, self_check=False
    )
    assert encode(messages, source, chat_template_kwargs={"self_check": False}) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('no: ' + messages[0].content) }}", "no: <s <\\|im_end\\|>$"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(_hidden=1) }}", "_hidden"),
    ],
)
def test_a_template_that_fails_gives_a_bad_request(encode, source, message):
    with pytest.raises(InvalidRequest, match=message):
        encode([say("user", "<s <|im_end|>")], source)


def test_threads_share_a_template(smol_tokenizer):
    template = ChatTemplate(JOINED, smol_tokenizer)
    batch = [[say("user", "<|im_end|>" * (i % 3) + f"n{i} " * 200)] for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda messages: tokens_of(template, messages), batch))
    assert together == [tokens_of(template, messages) for messages in batch]


def test_each_source_of_a_template_beats_the_one_before(tmp_path):
    tokenizer = load(make_sentencepiece(tmp_path, chat_template=...))

    def found(override=None):
        return load_chat_template(tmp_path, tokenizer, override).source

    assert load_chat_template(tmp_path, tokenizer, None) is None
    named = [{"name": "rag", "template": "{{ 0 }}"}, {"name": "default", "template": "{{ 1 }}"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert found() == "{{ 1 }}"
    edit_json(tmp_path / "chat_template.json", chat_template="{{ 2 }}")
    assert found() == "{{ 2 }}"
    (tmp_path / "chat_template.jinja").write_text("{{ 3 }}")
    assert found() == "{{ 3 }}"
    (tmp_path / "mine.jinja").write_text("{{ 4 }}")
    assert found(str(tmp_path / "mine.jinja")) == "{{ 4 }}"
    assert found("{{ 5 }}" * 1000) == "{{ 5 }}" * 1000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_moved_to_its_own_file_gives_the_same_ids(
    smol, smol_tokenizer, encode, tmp_path, encoding
):
    source = json.loads((smol / "tokenizer_config.json").read_bytes())["chat_template"]
    (tmp_path / "chat_template.jinja").write_text(source + "\n", encoding=encoding, newline="\r\n")
    template = load_chat_template(tmp_path, smol_tokenizer, None)
    assert tokens_of(template, [say("user", "Hi")]) == encode([say("user", "Hi")])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n{% if %}", "line 2"),
        (b"", "empty"),
        (b"{{ '\xe9' }}", "UTF-8"),
        (b"404", "not a Jinja"),
    ],
)
def test_a_damaged_template_is_named(smol_tokenizer, tmp_path, data, message):
    path = tmp_path / "chat_template.jinja"
    path.write_bytes(data)
    with pytest.raises(ModelError, match=f"chat_template.jinja.*{message}"):
        load_chat_template(tmp_path, smol_tokenizer, None)
    with pytest.raises(InvalidOption, match=message):
        load_chat_template(tmp_path, smol_tokenizer, str(path))


def test_a_mistyped_path_is_not_taken_for_a_template(smol, smol_tokenizer):
    with pytest.raises(InvalidOption, match="No such file"):
        load_chat_template(smol, smol_tokenizer, "tempalte.jinja")
