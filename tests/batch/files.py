"""Writes batch files, and runs them in this process as the command does."""

import asyncio
import json
from contextlib import closing, contextmanager
from pathlib import Path

from saltern.contracts.options import EngineOptions, ModelOptions
from saltern.frontends.batch_files.index import Index
from saltern.frontends.batch_files.models import Models
from saltern.frontends.batch_files.output_file import OutputFile
from saltern.frontends.batch_files.results import Results
from saltern.frontends.batch_files.sending import Sender
from saltern.frontends.batch_files.source import read_lines

NAME = "tiny"  # under which the tests serve a model


def line(custom_id, url="/v1/completions", **body):
    if url == "/v1/completions":
        body = {"prompt": f"Line {custom_id}", "max_tokens": 2, "temperature": 0} | body
    fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False)


def write(path: Path, lines) -> Path:
    path.write_bytes("".join(f"{each}\n" for each in lines).encode(errors="surrogateescape"))
    return path


def records(path: Path) -> list[dict]:
    return [json.loads(each) for each in path.read_bytes().splitlines()]


def bodies(path: Path) -> dict[str, dict]:
    """Of the results, none of which may be there twice."""
    results = [each for each in records(path) if each["error"] is None]
    found = {each["custom_id"]: each["response"]["body"] for each in results}
    assert len(found) == len(results)
    return found


def errors(path: Path) -> list[tuple]:
    failed = [each for each in records(path) if each["error"]]
    return sorted(
        (each["error"]["line"], each["custom_id"], each["error"]["code"]) for each in failed
    )


@contextmanager
def opened(source: Path, target: Path, model=NAME, **options):
    options = {"served_model_name": NAME} | options
    models = Models(model, ModelOptions.pick(options), EngineOptions.pick(options))
    with closing(Index(models)) as index, source.open("rb") as stream:
        index.fill(read_lines(stream, source.name))
        with closing(OutputFile(str(target))) as file:
            yield index, Results(file, index, models)


def run(served, source: Path, target: Path, model=NAME, **options):
    """`served` is None where no request may be left to run."""
    with opened(source, target, model, **options) as (index, results):
        results.begin()
        if index.needs_model():
            asyncio.run(Sender(served, index, results).run())
    return results.tally
