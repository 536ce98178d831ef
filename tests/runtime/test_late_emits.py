import pytest

from m4trix_trio import ContextFold, RunEndedError
from tests.kit import Done, Note, Start, Token, network_of, on


@pytest.mark.parametrize("end", [lambda ctx: ctx.complete(), lambda ctx: ctx.emit(Done())])
@pytest.mark.parametrize("emit", [lambda ctx: ctx.emit(Note()), lambda ctx: ctx.emit_raw(Note, {})])
async def test_a_fold_read_raises_rather_than_miss_an_emit_after_the_end(autojump_clock, store, end, emit):
    notes, seen = ContextFold("notes", initial=int), []
    notes.on(Note)(lambda state, each: state + 1)

    @on(Start, folds=[notes])
    async def late(ctx):
        emit(ctx)
        end(ctx)
        ctx.emit(Token())  # transient, so no fold misses it
        seen.append(await ctx.read(notes))
        emit(ctx)
        with pytest.raises(RunEndedError, match='emitted "note" after the run had ended'):
            await ctx.read(notes)
        seen.append("raised")

    async with network_of(late, store=store).run() as plane:
        await plane.execute(Start())
    assert seen == [1, "raised"]
