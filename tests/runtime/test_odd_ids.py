"""Ids and cursors that look like ours, and that we never gave out."""

import pytest

from m4trix_trio import ArgumentError
from tests.kit import Start, finisher, network_of


@pytest.mark.parametrize("place", ["4", "999", "02"])
async def test_after_refuses_a_place_that_an_ended_run_never_had(place):
    async with network_of(finisher).run() as plane:
        run = await plane.start(Start())
        token = (await run.wait()).event.meta.event_id.removesuffix("-2")
        with pytest.raises(ArgumentError, match="has no event"):
            async with run.events(after=f"{token}-{place}"):
                pass


async def test_a_cursor_with_a_padded_position_is_not_of_this_history():
    async with network_of(finisher).run() as plane:
        history = plane.history((await plane.execute(Start())).context_id)
        head = (await history.context()).head
        assert not (await history.context(after=head)).reset
        assert (await history.context(after=head.replace(":", ":0"))).reset
