from dataclasses import replace
from types import SimpleNamespace

import pytest

from callwarden.events.accesses import Access
from callwarden.events.batch import EVENT, BatchBuilder
from callwarden.sources.capture import BUSY_EVENT_COUNT, read_next_batch
from callwarden.sources.files import TICK_SECONDS


def create_batch(*records):
    builder = BatchBuilder()
    for record in records:
        (builder.add_call if isinstance(record, int) else builder.add_event)(1, record)
    return builder.build()


def create_capture(*batches):
    remaining = iter(batches)
    return SimpleNamespace(read_batch=lambda timeout: next(remaining))


@pytest.mark.parametrize("batch", [create_batch(5, Access("read", "/a")), replace(create_batch(5), dropped=1)])
def test_access_or_loss_is_delivered_after_one_read(batch):
    assert read_next_batch(create_capture(batch)) is batch


def test_batch_that_follows_many_events_waits_for_a_whole_tick():
    timeouts = []
    batch = create_batch(Access("read", "/a"))
    capture = SimpleNamespace(read_batch=lambda timeout: timeouts.append(timeout) or batch)

    read_next_batch(capture, BUSY_EVENT_COUNT - 1)
    read_next_batch(capture, BUSY_EVENT_COUNT)

    assert timeouts == [TICK_SECONDS / 2, TICK_SECONDS]


def test_calls_alone_are_joined_with_the_next_read():
    access = Access("read", "/a")

    capture = create_capture(create_batch(5, 6), replace(create_batch(access, 7), dropped=2))

    batch = read_next_batch(capture)

    assert (batch.calls.tolist(), len(batch.threads)) == ([5, 6, EVENT, 7], 4)
    assert (list(batch.events), batch.dropped) == ([access], 2)
