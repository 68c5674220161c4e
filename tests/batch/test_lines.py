"""What a batch makes of its input."""

import codecs
import gzip
import json

import pytest

from saltern.contracts.errors import SalternError
from saltern.contracts.limits import MAX_BODY_BYTES
from saltern.frontends.batch_files.source import read_lines
from tests.batch.files import bodies, errors, line, records, run, write

# To str.splitlines, the first three characters end a line. In UTF-16, the next two hold a 0x0A.
PROMPT = "a\u2028b\u2029c\x85d \u010a\u0a0a é \U0001f9c2"
LINES = [line("a", prompt=PROMPT), line("b").replace(", ", ",\t"), line("c")]
TEXT = "".join(f"{each}\n" for each in LINES)
ITEMS = [json.loads(each) for each in LINES]


def read(path, data):
    path.write_bytes(data)
    with path.open("rb") as stream:
        return list(read_lines(stream, path.name))


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        ("\n \n" + TEXT.replace("\n", "\n\n\f\n")).encode(),
        TEXT.rstrip().encode(),
        b"".join(f"{each}\n".encode("utf-8-sig") for each in LINES),
        codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
    ],
    ids=range(10),
)
def test_how_a_file_was_saved_makes_no_difference(source, data):
    calls = [(each.custom_id, each.body) for each in read(source, data)]
    assert calls == [(each["custom_id"], each["body"]) for each in ITEMS]


def test_damaged_utf16_spoils_only_its_line(source):
    data = f"{line('a', prompt='@')}\n{line('b')}\n{line('c')}".encode("utf-16")
    first, second, third = read(source, data.replace(b"@\0", b"\0\xd8")[:-1])
    assert (first.custom_id, first.code) == ("a", "invalid_encoding")
    assert second.body["prompt"] == "Line b"
    assert third.code == "invalid_encoding"


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (json.dumps(ITEMS).encode(), "is a JSON array"),
        (json.dumps(ITEMS, indent=2).encode("utf-16"), "is a JSON array"),
        (("[\n" + ",\n".join(LINES) + "\n]\n").encode(), "is a JSON array"),
        ("\n".join(json.dumps(each, indent=2) for each in ITEMS).encode(), "is indented JSON"),
        (gzip.compress(TEXT.encode()), "is compressed"),
        (b"id,prompt\n1,Hello\n", "No line of in.jsonl is a batch request"),
        (b'{"messages": []}\n', "line 1: custom_id must be"),
        (b"PK\x03\x04\xff\x00", "No line of in.jsonl is a batch request"),
    ],
    ids=range(8),
)
def test_a_file_of_another_form_gets_one_message(source, target, data, says):
    source.write_bytes(data)
    with pytest.raises(SalternError, match=says):
        run(None, source, target)
    assert not target.exists()


def test_each_bad_line_gets_its_number_while_the_rest_run(served, source, target):
    def changed(custom_id, **fields):
        return json.dumps(json.loads(line("")) | {"custom_id": custom_id} | fields)

    bad = [
        ("[1, 2]", None, "invalid_json"),
        (line("cut")[:-9], None, "invalid_json"),
        (line("x") + "\f" + line("y"), None, "invalid_json"),
        ("[" * 100_000, None, "invalid_json"),
        ("9" * 5000, None, "invalid_json"),
        (line("latin", prompt="caf\udce9"), "latin", "invalid_encoding"),
        ('{"url": "/v1/completions", "body": {}}', None, "invalid_custom_id"),
        (changed(7), None, "invalid_custom_id"),
        (changed("\ud800"), None, "invalid_custom_id"),
        (line("first", prompt="Another"), "first", "duplicate_custom_id"),
        (changed("get", method="GET"), "get", "invalid_method"),
        (changed("sleep", url="/sleep"), "sleep", "invalid_url"),
        (changed("list", url=["\ud800"]), "list", "invalid_url"),
        (changed("text", body="Hi"), "text", "invalid_body"),
        (line("stream", stream=True), "stream", "invalid_body"),
        ("x" * (MAX_BODY_BYTES + 5), None, "line_too_large"),
        (line("hot", temperature=float("nan")), "hot", "invalid_request_error"),
        (line("long", max_tokens=9999), "long", "invalid_request_error"),
        (line("kind", "/v1/embeddings", input="Hi"), "kind", "invalid_request_error"),
        (line("claude", "/v1/messages", messages=3), "claude", "invalid_request_error"),
    ]
    half_a_pair = changed("last", body={"prompt": "\ud83e", "max_tokens": 1})
    write(source, [line("first"), "", *(text for text, _, _ in bad), half_a_pair])

    tally = run(served, source, target)

    assert errors(target) == [(number, *each[1:]) for number, each in enumerate(bad, 3)]
    assert bodies(target).keys() == {"first", "last"}
    assert (tally.done, tally.errors) == (len(bad) + 2, len(bad))
    for each in records(target):
        assert list(each) == ["id", "custom_id", "response", "error"]
        if error := each["error"]:
            assert error["message"].startswith(f"line {error['line']}: ")
            assert (each["response"] is None) == (error["code"] != "invalid_request_error")
    assert len({each["id"] for each in records(target)}) == tally.done


def test_a_first_line_that_is_an_array_is_only_a_bad_line(source):
    first, second, _ = read(source, f"[1]\n{line('a')}\n[2]".encode())
    assert (first.code, second.custom_id) == ("invalid_json", "a")
