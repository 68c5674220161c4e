"""Opens the disk tier's folder, and finds what an earlier engine left in it."""

import contextlib
import errno
import logging
import os
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from saltern.backends.runner import Runner
from saltern.contracts.errors import InvalidOption
from saltern.contracts.option_kinds import format_size
from saltern.contracts.tenancy import Namespace
from saltern.engine.disk.folder import Folder
from saltern.engine.disk.labels import unseal
from saltern.engine.disk.layout import Layout, Row
from saltern.engine.disk.ledger import Ledger, Record, Space
from saltern.engine.disk.notes import Note, inherited, unpack_note
from saltern.engine.disk.trouble import Trouble
from saltern.engine.kv.hashing import block_hash, root_hash

logger = logging.getLogger(__name__)

DEFAULT_DISK_BYTES = 16 * 2**30

_LOCK_PATIENCE_S = 1.0  # a killed engine holds the lock until its memory has been freed
_TAKEN = "another engine is using it, and each needs a folder of its own"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True, slots=True, kw_only=True)
class Store:
    """What a `DiskTier` starts from."""

    folder: Folder
    runner: Runner
    key: bytes
    trouble: Trouble
    size_bytes: int
    blocks: int  # the most that it may hold
    blocks_beside_others: int | None  # None if no other model has any here
    ledger: Ledger
    strays: set[bytes]  # files that the ledger does not have


def disk_blocks(layout: Layout, size_bytes: int) -> int:
    """Raises InvalidOption."""
    if size_bytes < layout.least_bytes:
        raise InvalidOption(
            f"A disk cache of {format_size(size_bytes)} cannot hold one block. "
            f"Raise --kv-disk-size to {layout.least_bytes} or more."
        )
    return layout.blocks_in(size_bytes)


def check_path(path: Path) -> None:
    """Raise InvalidOption if it is plain that no folder can be there. This changes nothing."""
    if "\0" in str(path):
        raise InvalidOption("--kv-disk must be a path, which has no null character.")
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise _unusable(path, f"{nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise _unusable(path, f"{nearest} is not writable")


def open_store(
    folder: Folder,
    size_bytes: int,
    runner: Runner,
    key: bytes,
    *,
    restarting: bool,
    updated: bool = False,
) -> Store:
    """Raises InvalidOption. But a full disk stops no engine, and no folder stops a restart.

    Weights that were `updated` leave no room for other blocks, such as those of the old weights.
    """
    blocks, trouble = disk_blocks(folder.layout, size_bytes), Trouble(folder.path)
    try:
        folder.open(_LOCK_PATIENCE_S)
        others_bytes = 0 if updated else folder.others_bytes()
        ledger, strays = _recover(folder, blocks, trouble)
    except OSError as error:
        folder.close()
        if not restarting and error.errno not in _FULL:
            taken = isinstance(error, BlockingIOError)
            raise _unusable(folder.path, _TAKEN if taken else error.strerror) from None
        trouble.cannot_write(error)
        others_bytes, ledger, strays = 0, Ledger([]), set()
    beside_others = 0 if updated else None
    if others_bytes:
        beside_others = folder.layout.blocks_in(size_bytes - others_bytes)
        logger.warning(
            "The KV disk cache in %s holds %s from another model, fingerprint or block size. "
            "That is not used, and is removed when its room is needed.",
            folder.path,
            format_size(others_bytes),
        )
    return Store(
        folder=folder,
        runner=runner,
        key=key,
        trouble=trouble,
        size_bytes=size_bytes,
        blocks=blocks,
        blocks_beside_others=beside_others,
        ledger=ledger,
        strays=strays,
    )


def reopen_store(closed: Store, runner: Runner) -> Store:
    """The same folder for other weights. It never fails."""
    layout = closed.folder.layout.with_fingerprint(closed.runner.fingerprint, runner.fingerprint)
    folder = Folder(closed.folder.path, layout)
    return open_store(folder, closed.size_bytes, runner, closed.key, restarting=True, updated=True)


def _unusable(path: Path, reason: str | None) -> InvalidOption:
    return InvalidOption(f"Cannot use {path} for --kv-disk: {reason}.")


def read_name(store: Store, space: Space) -> Namespace | None:
    """Find whose a space is, from the label on any of its first blocks."""
    if space.root == root_hash(Namespace()):
        return Namespace()
    for record in space.children:
        with contextlib.suppress(OSError):
            if found := unseal(store.folder.read_label(record.digest), space.root, store.key):
                return found
    return None


def _recover(folder: Folder, blocks: int, trouble: Trouble) -> tuple[Ledger, set[bytes]]:
    """Keep the blocks that have a row, a file and a parent, as far as they fit."""
    packed, files = folder.read_catalog(), folder.digests()
    filled = {slot: row for slot, row in enumerate(packed) if any(row)}
    rows = {slot: folder.layout.unpack_row(row) for slot, row in filled.items()}
    ledger = Ledger(_link(folder, {slot: row for slot, row in rows.items() if row}, files))
    damaged = len(filled) - ledger.everyone.blocks
    if damaged or len(files) > len(filled) + 1:  # a kill can leave one file without a row
        trouble.lost("has damaged or missing files")
    while ledger.everyone.blocks > blocks:
        ledger.remove(ledger.everyone.oldest())
    if damaged or len(packed) > blocks:
        ledger.renumber()
        folder.replace_catalog(record.row for record in ledger)
    return ledger, files.difference(record.digest for record in ledger)


def _read_note(folder: Folder, row: Row) -> tuple[Note, int] | None:
    try:
        return unpack_note(folder.read_note(row.parent, first=row.first))
    except OSError:
        return None


def _link(folder: Folder, rows: dict[int, Row], files: set[bytes]) -> list[Space]:
    spaces: dict[bytes, Space] = {}
    slots_under: defaultdict[bytes, list[int]] = defaultdict(list)
    notes = {slot: _read_note(folder, row) for slot, row in rows.items() if row.noted}
    for slot, row in rows.items():
        if (found := notes.get(slot)) is not None or not row.noted:
            above = row.parent if found is None else found[0].parent
            slots_under[above].append(slot)
            if row.first:
                spaces[above] = Space(above)
    unclaimed = set(files)
    parents: list[tuple[Space, Record | None]] = [(space, None) for space in spaces.values()]
    for space, parent in parents:
        above, passed = (space.root, None) if parent is None else (parent.digest, parent.extras)
        for slot in slots_under.pop(above, ()):
            row, found = rows[slot], notes.get(slot)
            extras = inherited(passed, row.packed_tokens) if found is None else found[0].extras
            digest = block_hash(above, array("i", row.packed_tokens), extras)
            if digest in unclaimed:
                unclaimed.remove(digest)
                record = Record(digest, parent, space, row.packed_tokens, slot, row.used, 0)
                record.windowed, record.extras = row.windowed, extras
                record.note_bytes = 0 if found is None else found[1]
                (parent or space).children[record] = None
                parents.append((space, record))
    return [space for space in spaces.values() if space.children]
