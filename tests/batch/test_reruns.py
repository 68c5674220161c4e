"""What a rerun makes of the output that it finds."""

import os
from contextlib import closing

import pytest

from saltern.contracts.errors import SalternError
from saltern.frontends.batch_files.output_file import OutputFile
from tests.batch.files import bodies, errors, line, opened, records, run, write

LINES = [line("a"), "oops", line("é"), line("a"), "oops", line("c", top_p=7), line("d")]
ERRORS = [
    (2, None, "invalid_json"),
    (4, "a", "duplicate_custom_id"),
    (5, None, "invalid_json"),
    (6, "c", "invalid_request_error"),
]


@pytest.fixture
def finished(served, source, target):
    run(served, write(source, LINES), target)
    return target.read_bytes()


def test_an_output_cut_anywhere_is_completed(served, source, target, finished):
    ends = [at + 1 for at, byte in enumerate(finished) if byte == ord("\n")]
    cuts = {0, finished.index("é".encode()) + 1} | {end + by for end in ends for by in (-1, 0, 5)}
    for size, zeros in [*((size, 0) for size in sorted(cuts)), (ends[3], 9000), (ends[3] + 3, 9)]:
        target.write_bytes(finished[:size] + bytes(zeros))
        run(served, source, target)
        assert target.read_bytes().startswith(finished[: finished.rfind(b"\n", 0, size + 1) + 1])
        assert bodies(target).keys() == {"a", "é", "d"}
        assert errors(target) == ERRORS


def test_a_finished_batch_needs_no_model_however_its_input_is_saved(source, target, finished):
    source.write_bytes("\r\n".join(LINES).replace('": ', '":').encode("utf-16"))
    tally = run(None, source, target, threads=3)
    assert (tally.earlier, tally.errors) == (len(LINES), len(ERRORS))
    assert target.read_bytes() == finished


def test_mended_and_added_lines_run_and_their_old_errors_go(served, source, target, finished):
    before = bodies(target)
    target.chmod(0o600)
    write(source, [line("new"), *LINES[:3], line("a2"), line("c"), LINES[6], line("end")])
    run(served, source, target)
    assert bodies(target).keys() == {"new", "a", "é", "a2", "c", "d", "end"}
    assert {name: bodies(target)[name] for name in before} == before
    assert errors(target) == [(3, None, "invalid_json")]
    assert target.stat().st_mode & 0o777 == 0o600
    assert sorted(target.parent.iterdir()) == [source, target]


def test_other_options_try_refused_lines_again_and_keep_the_results(
    served, source, target, finished
):
    before = bodies(target)
    assert run(served, source, target, max_model_len=400).earlier == len(LINES) - 1
    assert (bodies(target), errors(target)) == (before, ERRORS)


@pytest.mark.parametrize(
    ("lines", "settings", "says"),
    [
        (LINES[1:3], {}, "answers the custom_id|another request"),
        ([line("a", seed=1), *LINES[1:]], {}, "another request with the custom_id 'a'"),
        (LINES, {"model": "other"}, r"another model \('tiny'\)"),
        (LINES, {"quantization": "int8"}, "options that change answers"),
    ],
)
def test_another_batchs_output_is_left_alone(source, target, finished, lines, settings, says):
    target.write_bytes(finished + b'{"id"')
    with pytest.raises(SalternError, match=says):
        run(None, write(source, lines), target, **settings)
    assert target.read_bytes() == finished + b'{"id"'


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"My notes", "not a result"),
        (b'{"id": 1}', "not a result"),
        (bytes(100), "not a result"),
        (line("a").encode() + b"\n", "not a result"),
        (b'{"id":"batch_req_123","custom_id":"a","response":null,"error":null}', "not a result"),
        (b'{"id":"batch_req_v2_0","custom_id":"a","response":null,"error":null}\n', "newer"),
        (b'{"id":"batch_req_v1_\n\n', "not a result"),
    ],
)
def test_a_file_that_is_no_output_is_left_alone(source, target, content, says):
    target.write_bytes(content)
    with pytest.raises(SalternError, match=f"Line 1 of .*{says}"):
        run(None, write(source, LINES), target)
    assert target.read_bytes() == content


def test_ids_of_the_first_format_keep_their_meaning(source, target):
    stored = "batch_req_v1_60644378f5c8_3ce502653db4e2ee6b1cce0ecbe9f24c"
    write(target, [f'{{"id":"{stored}","custom_id":"a","response":null,"error":null}}'])
    assert run(None, write(source, [line("a")]), target).earlier == 1
    assert len(records(target)) == 1


def test_one_run_at_a_time_even_once_the_output_is_rewritten(source, target):
    write(source, LINES)
    with closing(OutputFile(str(target))) as other:
        for _ in range(2):
            with pytest.raises(SalternError, match="Another `saltern batch` is writing"):
                run(None, source, target)
            other.replace([])


def test_an_output_that_cannot_be_read_back_is_refused(source, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target in ("-", tmp_path / "pipe", tmp_path):
        with pytest.raises(SalternError, match="must be a regular file"):
            run(None, write(source, LINES), target)


def test_a_template_is_known_by_its_text(served, source, target, tmp_path):
    template = write(tmp_path / "chat.jinja", ["{{ messages }}"])
    run(served, write(source, [line("a")]), target, chat_template=str(template))
    moved = template.rename(tmp_path / "moved.jinja")
    assert run(None, source, target, chat_template=str(moved)).earlier == 1
    with pytest.raises(SalternError, match="options that change answers"):
        run(None, source, target, chat_template=str(write(template, ["{{ tools }}"])))


@pytest.mark.parametrize("changed", ["base", "adapted"])
def test_new_weights_at_an_old_path_are_noticed(served, adapters, source, target, changed):
    def others():
        with opened(source, target, lora_modules=adapters) as (_, results):
            return results.other_fingerprints(served)

    lines = [line("base"), line("adapted", model="pirate")]
    run(served, write(source, lines), target, lora_modules=adapters)
    hello = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    write(source, [*lines, line("without one", "/v1/messages", **hello)])
    run(served, source, target, lora_modules=adapters)
    assert others() == []

    now = bodies(target)[changed]["system_fingerprint"]
    target.write_text(target.read_text().replace(f'"{now}"', f'"{now[:-1]}z"'))
    assert others() == [f"{now[:-1]}z"]
