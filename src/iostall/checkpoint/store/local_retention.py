"""Which earlier checkpoints stay on a node's disk when a new one is written."""

from iostall.checkpoint.store.local import FLUSH, SKIP, LocalCheckpoint, LocalStore
from iostall.checkpoint.store.manifest import MANIFEST


def choose_kept(store: LocalStore, base: str | None) -> set[str]:
    """Rank 0 chooses for all nodes. ``base`` is the checkpoint that was last saved or restored."""
    kept = {base} if base else {one.name for one in store.sealed()[-1:]}
    for one in store.pending():
        if one.name not in kept and (one.manifest.pinned or (not one.claim(SKIP) and not one.is_finished)):
            kept.add(one.name)
    return kept


def make_room(store: LocalStore, checkpoint: LocalCheckpoint, kept: set[str], node: int) -> None:
    # Node 0 knows nothing of what an earlier run, with its nodes in another order, has left here.
    owed = {one.name for one in store.pending() if one.manifest.pinned or one.claimed_for == FLUSH}
    for one in store.folders():
        if one.is_failed_pin:
            one.drop_data()
        elif one.name not in kept | owed or not one.has(MANIFEST):
            one.remove()
    checkpoint.begin(node)
