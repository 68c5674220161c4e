"""Folders that earlier code wrote still open. Never write `stored/` anew: add a version to it."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from saltern.contracts.adapters import Adapter
from saltern.contracts.block_extras import Extras, mark_of
from saltern.contracts.operating.cache_commands import GetUsage
from saltern.contracts.tenancy import Tenant
from saltern.launch.assembly import wiring
from tests.engine.onlooker import SHAPE, SeeingRig, showing
from tests.engine.test_media_cache import cached, stored
from tests.engine.test_mirror import call

STORED = Path(__file__).with_name("stored")
TEXT = replace(showing(50), tenant=Tenant("t"), cache_salt="s")
ADAPTER = Adapter(name="sql", id=1, digest="1" * 64)
MEDIA = replace(
    showing(16, "a", 13, uuid="mine"), tenant=Tenant("t"), cache_salt="s", adapter=ADAPTER
)


@pytest.mark.parametrize(
    ("version", "window", "asked"), [(1, None, TEXT), (2, 24, TEXT), (3, None, MEDIA)]
)
def test_a_stored_folder_opens(version, window, asked, tmp_path, monkeypatch, caplog):
    folder = shutil.copytree(STORED / str(version), tmp_path / "kv")
    assert max(path.read_bytes()[8] for path in folder.rglob("*.kv")) == version
    (tmp_path / "kv-disk.key").write_bytes(b"k" * 32)
    monkeypatch.setenv("SALTERN_CACHE", str(tmp_path))
    monkeypatch.setattr(wiring, "__version__", "0")  # each release has blocks of its own
    rig = SeeingRig(window=window, kv_disk=folder)
    try:
        (usage,), extras = call(rig, GetUsage()), set(stored(rig).values())
        assert usage.namespace == asked.namespace  # from its label alone
        assert cached(rig, asked) == 48
    finally:
        rig.engine.close()
    if asked.media:
        mark = mark_of(asked.media[0], SHAPE.tile_tokens)
        first = Extras(ADAPTER, (structs.replace(mark, start=0),))
        assert extras == {Extras(ADAPTER, ()), first, first.following(16)}
    assert not caplog.records
