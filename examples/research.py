"""A research pipeline: fan-out over child runs, a branch that fails, and a join.

    python examples/research.py [QUESTION]

The sources are a few notes in this file, so it needs no key. The failure of one is logged, with its traceback.
`--graph` prints the network.
"""

import sys

import msgspec
import trio

from m4trix_trio import AgentNetwork, Context, NetworkSetup, agent, event, join, tool

NOTES = {
    "handbook": ["A nursery waits for its tasks.", "A cancel scope stops work."],
    "wiki": ["Each run is a nursery.", "A mailbox is a bounded channel."],
    "archive": None,  # it is offline
}


@event("question")
class Question(msgspec.Struct, frozen=True):
    text: str


@event("search")
class Search(msgspec.Struct, frozen=True):
    source: str
    text: str


@event("hits")
class Hits(msgspec.Struct, frozen=True):
    sentences: tuple[str, ...]


@event("findings")
class Findings(msgspec.Struct, frozen=True):
    sentences: tuple[str, ...]
    unreachable: tuple[str, ...]


@event("critique")
class Critique(msgspec.Struct, frozen=True):
    text: str


@event("report")
class Report(msgspec.Struct, frozen=True):
    text: str


def keywords(text: str) -> set[str]:
    return {word for word in text.lower().strip("?.").split() if len(word) > 4}


@tool(retries=1, backoff=0.01)
def look_up(source: str, text: str) -> list[str]:
    """Find the sentences of a source that share a keyword with the text."""
    if (notes := NOTES[source]) is None:
        raise ConnectionError(f"{source} is offline")
    return [sentence for sentence in notes if keywords(sentence) & keywords(text)]


@agent(tools=[look_up])
async def searcher(ctx: Context[Search, Hits]) -> None:
    ctx.emit(Hits(await ctx.tools.execute("look_up", {"source": ctx.payload.source, "text": ctx.payload.text})))


@agent
async def researcher(ctx: Context[Question, Findings]) -> None:
    """An agent handles one event of a run at a time, so each source gets a run of its own."""
    outcomes = dict(
        zip(NOTES, await ctx.execute_many(Search(source, ctx.payload.text) for source in NOTES), strict=True)
    )
    found = [outcome.result(Hits).sentences for outcome in outcomes.values() if outcome.status == "completed"]
    ctx.emit(Findings(sum(found, ()), tuple(source for source in NOTES if outcomes[source].status != "completed")))


@agent
async def critic(ctx: Context[Question, Critique]) -> None:
    words = sorted(keywords(ctx.payload.text))
    ctx.emit(Critique(f"Only these words were searched for: {', '.join(words) or 'none'}."))


@join(Findings, Critique, emits=[Report])
async def writer(ctx: Context[Findings | Critique, Report], findings: Findings, critique: Critique) -> None:
    gaps = [f"The {source} could not be reached." for source in findings.unreachable]
    ctx.emit(Report("\n".join([*(f"- {sentence}" for sentence in findings.sentences), critique.text, *gaps])))


def wire(net: NetworkSetup) -> None:
    drafts, results = net.create_channel("drafts"), net.create_channel("results")
    for each in researcher, critic:
        net.register_agent(each).subscribe(net.main_channel).publish_to(drafts)
    net.register_agent(searcher).subscribe(net.main_channel).publish_to(results)
    net.register_agent(writer).subscribe(drafts).publish_to(results)
    net.ends_on(Hits)
    net.ends_on(Report)


network = AgentNetwork.setup(wire)


async def main(question: str) -> None:
    async with network.run() as plane:
        print((await plane.execute(Question(question))).result(Report).text)


if __name__ == "__main__":
    if sys.argv[1:] == ["--graph"]:
        print(network.to_mermaid(), end="")
    else:
        trio.run(main, " ".join(sys.argv[1:]) or "What is a nursery?")
