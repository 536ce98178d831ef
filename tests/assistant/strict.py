"""A model that refuses what providers refuse, and the networks that the tests of `generate` put it in."""

import json

import trio

from m4trix_trio import AgentNetwork, proxy
from m4trix_trio.assistant import Answer, ModelResponse, ModelTurn, ToolCall, UserTurn
from m4trix_trio.assistant.budget import tokens_of
from m4trix_trio.assistant.summaries import SUMMARIZE


def call(name, **arguments):
    return ToolCall("same id", name, json.dumps(arguments))


def results(request):
    return [reply.text for turn in request.turns if isinstance(turn, ModelTurn) for _, reply in turn.answered()]


def wording(system, turns):
    """What a provider would sign."""
    said = [
        (turn.text, turn.files if isinstance(turn, UserTurn) else [(c, r.text, r.files) for c, r in turn.answered()])
        for turn in turns
    ]
    return str(hash(repr((system, said))))


def problems_of(request, budget):
    turns = request.turns
    ends_with_user = [isinstance(turn, UserTurn) or bool(turn.calls) for turn in turns]
    if not isinstance(turns[0], UserTurn) or not ends_with_user[-1]:
        yield "the user must speak first and last"
    for index, turn in enumerate(turns):
        if not turn.text.strip() and not getattr(turn, "calls", ()):
            yield "a message is empty"
        if isinstance(turn, UserTurn):
            if index and isinstance(turns[index - 1], UserTurn):
                yield "the user speaks twice in a row"
            continue
        if not ends_with_user[index - 1]:
            yield "the model speaks twice in a row"
        if len({each.index for each in turn.replies}) < len(turn.replies):
            yield "a call has two results"
        if any(each.index >= len(turn.calls) or turn.calls[each.index].name != each.name for each in turn.replies):
            yield "a result is of no call"
        if turn.reasoning and turn.reasoning.data != wording(request.system, turns[:index]):
            yield "what came before some reasoning has changed"
    if (size := sum(map(tokens_of, [request.system, *turns]))) > budget:
        yield f"{size} tokens are past the budget"


class Strict:
    """Takes each step in turn, or all from one function of the request, which may be async.

    A step is text, a list of calls, a whole response, or an error. A bad request fails the test even if it is caught.
    """

    def __init__(self, *steps, budget=32_000, summary="The gist.", cost=None):
        self.steps, self.budget, self.summary, self.cost = list(steps), budget, summary, cost
        self.requests, self.summaries = [], []

    async def respond(self, request):
        PROBLEMS.extend(problems_of(request, self.budget))
        if request.system == SUMMARIZE:
            self.summaries.append(request)
            step = self.summary
        else:
            self.requests.append(request)
            step = self.steps[0] if len(self.steps) == 1 and callable(self.steps[0]) else self.steps.pop(0)
        await trio.lowlevel.checkpoint()
        if callable(step) and hasattr(step := step(request), "__await__"):
            step = await step
        request.on_usage(input_tokens=2, output_tokens=1, cost_usd=self.cost, model="strict")
        if isinstance(step, Exception):
            raise step
        if isinstance(step, list):
            return ModelResponse(step, reasoning=wording(request.system, request.turns))
        if isinstance(step, str):
            request.on_text(step)
            return ModelResponse()
        return step


#: What was wrong with the requests of the current test.
PROBLEMS = []


def network_of(*agents, ends_on=Answer, **options):
    def wire(net):
        client = net.create_channel("client").proxy(proxy.sse())
        for each in agents:
            net.register_agent(each).subscribe(net.main_channel).publish_to(client)
        net.ends_on(ends_on)

    return AgentNetwork.setup(wire, name="test", **options)
