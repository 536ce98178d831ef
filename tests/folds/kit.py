"""A fold that lists the notes of a context, and a network whose runs do whatever a test says."""

from contextlib import asynccontextmanager

from m4trix_trio import ContextFold
from tests.kit import Note, Start, network_of, on


def notes_fold(name="notes", calls=None, **options):
    fold = ContextFold(name, **{"initial": tuple, "state": tuple[int, ...], **options})

    @fold.on(Note)
    def add(state, envelope):
        if calls is not None:
            calls.append(envelope.payload.n)
        return (*state, envelope.payload.n)

    return fold


@asynccontextmanager
async def scripted(*folds, **options):
    """Gives `turn(script)`, which runs `await script(ctx)` in a new run of one context and returns its result."""
    scripts, results = [], {}

    @on(Start, folds=folds)
    async def actor(ctx):
        results[ctx.payload.n] = await scripts[ctx.payload.n](ctx)
        ctx.complete()

    async def turn(script, **run_options):
        scripts.append(script)
        number = len(scripts) - 1
        await turn.plane.execute(Start(number), **{"context_id": "chat", **run_options})
        return results[number]

    async with network_of(actor, **options).run() as turn.plane:
        yield turn


def noting(fold, *numbers):
    async def script(ctx):
        for n in numbers:
            ctx.emit(Note(n))
        return await ctx.read(fold)

    return script
