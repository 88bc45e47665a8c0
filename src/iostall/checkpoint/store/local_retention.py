"""Which earlier checkpoints stay on a node's disk when a new one is written."""

from iostall.checkpoint.store.local import FLUSH, SKIP, LocalCheckpoint, LocalStore
from iostall.checkpoint.store.manifest import MANIFEST


def choose_kept(store: LocalStore, base: str | None) -> set[str]:
    """Rank 0 chooses for all nodes. ``base`` is the checkpoint that was last saved or restored.

    An unpinned checkpoint whose flush has not begun is claimed here to be skipped.
    """
    kept = {base} if base else {checkpoint.name for checkpoint in store.sealed()[-1:]}
    for checkpoint in store.pending():
        if checkpoint.name in kept:
            continue
        if checkpoint.manifest.pinned:
            kept.add(checkpoint.name)
            continue
        is_skipped = checkpoint.claim(SKIP)
        if not is_skipped and not checkpoint.is_finished:
            kept.add(checkpoint.name)
    return kept


def make_room(store: LocalStore, checkpoint: LocalCheckpoint, kept: set[str], node: int) -> None:
    """Removes the checkpoints that are neither kept nor still to be flushed, and begins the new one."""
    # Node 0 knows nothing of what an earlier run, with its nodes in another order, has left here.
    to_flush = {queued.name for queued in store.pending() if queued.manifest.pinned or queued.claimed_for == FLUSH}
    for earlier in store.folders():
        if earlier.is_failed_pin:
            earlier.drop_data()
        elif earlier.name not in kept | to_flush or not earlier.has(MANIFEST):
            earlier.remove()
    checkpoint.begin(node)
