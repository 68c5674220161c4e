"""`saltern batch` as a process: what it says, how it ends, and how it is stopped."""

import os
import pty
import resource
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.batch.files import bodies, errors, line, run, write
from tests.launch.commands import SALTERN, Serving, saltern, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "batch.jsonl"


def test_the_example_runs_from_a_pipe_with_a_bar_and_then_has_nothing_to_do(tiny_model, target):
    text = EXAMPLE.read_text() + line("moved", model="gpt-4o\x1b") + "\noops\n"
    ours, theirs = pty.openpty()
    command = [*SALTERN, "batch", tiny_model, "-", target, "--threads", "1"]
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=theirs, env=variables) as process:
        os.close(theirs)
        process.stdin.write(text.encode("utf-16"))
        process.stdin.close()
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # its end is EIO
            while data := terminal.read(4096):
                shown += data
    said = shown.decode()
    assert process.returncode == 0, said
    assert bodies(target).keys() == {"capital", "salt", "story", "moved"}
    for expected in (
        r"other models ('gpt-4o\x1b')",
        "━",
        "1/5, 1 error, ",
        "Ran 4 requests in ",
        "has 4 results and 1 error.",
        "The first error is at line 5: not valid JSON",
    ):
        assert expected in said

    finished = target.read_bytes()
    again = saltern("batch", f"{tiny_model}/", "-", target, input=text)
    assert (again.returncode, again.stdout, target.read_bytes()) == (0, "", finished)
    assert again.stderr.startswith("Nothing was left to run.")


def test_the_files_are_checked_before_the_model_is_looked_for(source, target, tmp_path):
    missing = tmp_path / "no-model"
    write(source, [line("a", stream=True)])
    target.symlink_to(source)
    same = saltern("batch", missing, source, target)
    assert same.returncode == 1
    assert "INPUT and OUTPUT are the same file" in same.stderr

    target.unlink()
    assert saltern("batch", missing, source, target, "--fail-on-error").returncode == 3
    assert errors(target) == [(1, "a", "invalid_body")]


def test_nothing_is_lost_or_repeated_however_runs_end(tiny_model, served, source, target, tmp_path):
    count, log = 300, tmp_path / "log"
    settings = {"max_tokens": 12, "ignore_eos": True, "temperature": 1}
    write(source, ["oops", *(line(str(at), seed=at, **settings) for at in range(count))])
    target.touch()
    (tmp_path / "temporary").mkdir()

    def done():
        return target.read_bytes().count(b"\n")

    @contextmanager
    def running():
        """From when it has written a result."""
        before = max(done(), 1)
        command = [*SALTERN, "batch", tiny_model, source, target, "--threads=1", "--max-num-seqs=1"]
        variables = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
        with (
            log.open("wb") as stderr,
            subprocess.Popen(command, stderr=stderr, env=variables) as process,
        ):
            batch = Serving(process, log, tmp_path / "temporary")
            try:
                wait_for(lambda: done() > before or process.poll() is not None)
                pids = batch.pids()
                yield batch
                batch.assert_nothing_is_left(pids[1:])
            finally:
                process.kill()
                print(batch.log)

    with running() as batch:
        os.kill(batch.child("processes.worker"), signal.SIGKILL)
        wait_for(lambda: "The engine is back" in batch.log)
        at_restart = done()
        wait_for(lambda: done() > at_restart + 2)
        batch.process.kill()
    with running() as batch:  # as on a full disk
        size_bytes = target.stat().st_size + 2000
        resource.prlimit(batch.process.pid, resource.RLIMIT_FSIZE, (size_bytes, size_bytes))
        assert batch.process.wait(60) == 1
        assert "Cannot write" in batch.log
    with running() as batch:
        batch.process.terminate()
        assert batch.process.wait(60) == 143
        assert batch.log.endswith("The same command continues from here.\n")

    assert errors(target) == [(1, None, "invalid_json")]
    assert run(served, source, target, str(tiny_model)).earlier > 4
    run(served, source, tmp_path / "unbroken.jsonl")
    choices, expected = (
        {name: body["choices"] for name, body in bodies(path).items()}
        for path in (target, tmp_path / "unbroken.jsonl")
    )
    assert len(choices) == count
    assert choices == expected
    assert done() == count + 1
