"""A faulty store that holds each write to the model's deadlines."""

import trio

from m4trix_trio.testing import FaultyStore

from .common import is_end

#: The model and the plane add the same times in different orders.
ROUNDING = 1e-6


class WatchedStore(FaultyStore):
    """Knows what was acknowledged, and tells the model when a write has failed for good.

    An acknowledgement takes `ack_latency` seconds, so a deadline can also cut off a write that is stored.
    """

    def __init__(self, world, ack_latency, **faults):
        super().__init__(**faults)
        self.world, self.ack_latency = world, ack_latency
        self.acknowledged, self.given_up, self.writing = set(), set(), set()

    async def append(self, key, events, **conditions):
        play = self.world.plays[events[0].meta.run_id]
        self.begin(play, events)
        try:
            cursor = await super().append(key, events, **conditions)
            if self.ack_latency:
                await trio.sleep(self.ack_latency)
        except BaseException as error:
            self.finish(play, cut_off=isinstance(error, trio.Cancelled))
            if play.writing_end and play.scope.cancel_called:  # perhaps before the holder has left its stream
                play.writes.cancel_holder_in_end_write(trio.current_time())
            if play.writes.fail(trio.current_time()):
                self.given_up.add(events[0].meta)
                play.write_failed(events)
            raise
        self.finish(play, cut_off=False)
        play.writes.succeed(trio.current_time())
        self.acknowledged.update(each.meta for each in events)
        return cursor

    def begin(self, play, events):
        now = trio.current_time()
        self.world.expect(play.id not in self.writing, "G4: two writes of one run at once")
        play.expect(events[0].meta not in self.given_up, "G4: an attempt after the last one")
        self.writing.add(play.id)
        play.writing_end = is_end(events[0])
        if not play.model.ending and play.writing_end:  # the idle timeout, which the model does not keep
            play.writes.share_allowance(now)
        play.writes.attempt(now)

    def finish(self, play, cut_off):
        self.writing.remove(play.id)
        now = trio.current_time()
        play.heed_clock()
        late = now - play.writes.deadline
        play.expect(late < ROUNDING, f"G4: a write went on for {late:.3f} s past its deadline")
        if cut_off:
            play.expect(late > -ROUNDING, f"G4: a write was cut off {-late:.3f} s before its deadline")
        if not play.writing_end:
            play.last_busy = now
