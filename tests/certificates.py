"""A self-signed certificate for 127.0.0.1."""

import shutil
import subprocess
from pathlib import Path

import pytest

CURVE = "-pkeyopt ec_paramgen_curve:P-256"

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


def openssl(folder: Path, arguments: str) -> None:
    subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True)


def make_certificate(folder: Path) -> None:
    """Write the files `cert` and `key`."""
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    openssl(folder, f"req -x509 -newkey ec {CURVE} -nodes -keyout key -out cert {names}")
