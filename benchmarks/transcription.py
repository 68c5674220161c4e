"""Times Whisper on generated speech, against transformers and faster-whisper."""

import argparse
import difflib
import re
import subprocess
import sys
import tempfile
import time
import wave
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx

from benchmarks.peers.installing import environment_with
from benchmarks.peers.piped import script_command, worker
from benchmarks.shared.arguments import DEFAULT, count, exit_with, model_parser
from benchmarks.shared.process import running
from benchmarks.shared.tables import print_header, print_row
from saltern.formats.hub import find_model
from saltern.formats.media.reader import MediaReader
from saltern.launch.commands.bench.timing import BenchError

_PACKAGES = ("torch==2.13.0", "transformers==5.27.1", "faster-whisper==1.2.1")
_REFERENCE = "transformers, float32"
_PEERS = (_REFERENCE, "faster-whisper, float32", "faster-whisper, int8")
_OURS = {"saltern, 16-bit": "none", "saltern, int8": "int8"}
_SENTENCES = (
    "The morning train was late again, so we walked along the river to the old market.",
    "She bought bread, apples and a small bag of coffee, and paid for all of it in coins.",
    "By the time we reached the bridge, the rain had stopped and the sun was coming out.",
    "A man in a green coat asked us the way to the station, and we told him what we knew.",
    "Most of the shops were still closed, but the library had already opened its doors.",
    "We found a table near the window and read the newspaper for about half an hour.",
    "Later that day my brother called to say that he would be home before dinner.",
    "Nobody believed him, because he has never once been on time in his whole life.",
)
# The sentences in each of the recordings that are sent at once.
_WORKLOADS = {"1 short": [1], "1 long": [5], "8 at once": [1, 2, 3, 4, 5, 2, 3, 4]}
_RATE = 16_000
_LEAST_AGREEMENT = 0.8

Timed = Callable[[list[Path]], tuple[float, list[str]]]


def main() -> None:
    parser = model_parser("transcription", __doc__, model="openai/whisper-tiny", threads=True)
    option = partial(parser.add_argument, help=DEFAULT)
    option("--rounds", type=count, default=3)
    option("--workloads", nargs="+", choices=list(_WORKLOADS), default=list(_WORKLOADS))
    option("--peer-python", type=Path, help="an interpreter with both peers; default: install one")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(_peer(name, arguments)) for name in _PEERS}
        contenders |= {name: stack.enter_context(_ours(name, arguments)) for name in _OURS}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _take_turns(contenders, arguments, folder)


def _take_turns(
    contenders: Mapping[str, Timed], arguments: argparse.Namespace, folder: Path
) -> None:
    speech = {name: _spoken(_WORKLOADS[name]) for name in arguments.workloads}
    for name, clips in speech.items():
        print(f"{name}: {sum(map(len, clips)) / 2 / _RATE:.1f} s of speech")
    warm_up = _written(_spoken([1]), folder, 0)
    for timed in contenders.values():
        timed(warm_up)
    walls_s: dict[tuple[str, str], list[float]] = defaultdict(list)
    agreement = dict.fromkeys(contenders, 1.0)
    for number in range(1, arguments.rounds + 1):
        for place, (workload, clips) in enumerate(speech.items()):
            files, reference = _written(clips, folder, number * len(speech) + place), None
            for name, timed in contenders.items():
                time.sleep(0.05)  # for the last one's threads to stop spinning
                wall_s, texts = timed(files)
                print(f"round {number}, {workload}: {name}, {wall_s:.3f} s", file=sys.stderr)
                walls_s[name, workload].append(wall_s)
                words = re.findall(r"\w+", " ".join(texts).lower())
                reference = reference or words
                ratio = difflib.SequenceMatcher(None, reference, words, autojunk=False).ratio()
                if ratio < _LEAST_AGREEMENT:
                    raise BenchError(f"{name} heard something else than {_REFERENCE}: {texts}")
                agreement[name] = min(agreement[name], ratio)
    print_header("", *speech, "Same words")
    for name in contenders:
        best_s = [(min(walls_s[name, each]), min(walls_s[_REFERENCE, each])) for each in speech]
        cells = (f"{own:.2f} s, {peer / own:.2f}x" for own, peer in best_s)
        print_row(name, *cells, f"{agreement[name]:.0%}")


def _spoken(lengths: list[int]) -> list[bytes]:
    """16-bit samples of so many sentences each, by espeak-ng."""
    clips, reader = [], MediaReader(allowed_domains=())
    try:
        for first, length in enumerate(lengths):
            text = " ".join((_SENTENCES * 2)[first : first + length])
            command = ["espeak-ng", "--stdout", "-v", "en-us", "-s", "160", text]
            file = subprocess.run(command, capture_output=True, check=True).stdout
            samples = reader.audio(file, part="speech")
            clips.append((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    except FileNotFoundError:
        raise BenchError("espeak-ng makes the speech. Install it.") from None
    finally:
        reader.close()
    return clips


def _written(clips: list[bytes], folder: Path, delay: int) -> list[Path]:
    """Each turn's speech begins `delay` hundredths of a second later, so no cache has it."""
    files = [folder / f"{number}.wav" for number in range(len(clips))]
    for path, clip in zip(files, clips, strict=True):
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, _RATE, 0, "NONE", ""))
            file.writeframes(bytes(2 * delay * _RATE // 100) + clip)
    return files


@contextmanager
def _ours(name: str, arguments: argparse.Namespace) -> Iterator[Timed]:
    options = ["--threads", str(arguments.threads), "--quantization", _OURS[name]]
    with (
        running([sys.executable, "-m", "saltern", "serve", arguments.model, *options]) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
    ):

        def transcribe(path: Path) -> str:
            form = {"language": "en", "temperature": "0", "response_format": "text"}
            reply = client.post(
                "/v1/audio/transcriptions", data=form, files={"file": path.read_bytes()}
            )
            if reply.is_error:
                raise BenchError(f"{name} answered {reply.status_code}: {reply.text}")
            return reply.text

        def timed(files: list[Path]) -> tuple[float, list[str]]:
            started_s = time.perf_counter()
            with ThreadPoolExecutor(len(files)) as callers:
                texts = list(callers.map(transcribe, files))
            return time.perf_counter() - started_s, texts

        yield timed


@contextmanager
def _peer(name: str, arguments: argparse.Namespace) -> Iterator[Timed]:
    python = arguments.peer_python or environment_with("transcription", _PACKAGES)
    peer, precision = name.split(", ")
    settings = peer, find_model(arguments.model), precision, arguments.threads
    with worker(name, script_command(python, "transcription_worker.py", *settings)) as ask:
        yield lambda files: tuple(ask(list(map(str, files))))


if __name__ == "__main__":
    exit_with(main)
