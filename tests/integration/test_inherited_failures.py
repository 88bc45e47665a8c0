"""A restart's first flush may remove the earlier job's unfinished one, which that job's node 0 then finds missing."""

import pytest

from iostall import CheckpointError
from iostall.checkpoint.store.local import FAILED
from tests.support import checkpointing
from tests.support.checkpointing import restored, state_of

make = checkpointing.make


@pytest.mark.parametrize("pin", [False, True])
def test_only_a_pinned_checkpoint_of_an_earlier_job_fails_one_that_has_saved(make, pin):
    earlier = make()
    earlier.save(1, state_of(1), pin=pin).wait("shared")
    earlier.close()
    restart = make()
    assert restored(restart) == 1
    restart.save(2, state_of(2)).wait("shared")
    restart._engine.store.sealed()[0].mark(FAILED, "a file is missing")
    if pin:
        with pytest.raises(CheckpointError, match="step 1 was not flushed"):
            restart.drain()
    else:
        restart.drain()


@pytest.mark.parametrize(("failed", "is_raised"), [(1, False), (2, True)])
def test_a_checkpoint_older_than_the_restored_one_does_not_fail_the_first_save(make, failed, is_raised):
    earlier = make()
    for step in (1, 2):
        earlier.save(step, state_of(step)).wait("shared")
    earlier.close()
    restart = make()
    assert restored(restart) == 2
    restart._engine.store.sealed()[failed - 1].mark(FAILED, "a file is missing")
    if is_raised:
        with pytest.raises(CheckpointError, match="step 2 was not flushed"):
            restart.save(3, state_of(3))
    else:
        restart.save(3, state_of(3)).wait("shared")
