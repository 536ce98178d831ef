"""One run, from its start event to its end. This package imports nothing else from the runtime.

A run is a nursery with one task for each agent's mailbox. Every event goes through `LiveRun.admit`, which is
synchronous, so a run has one order of events whatever the schedule. The numbers G1 and on name the guarantees in
`docs/semantics.md`. Read the modules in this order:

    state         the phases of a run, its counts and its ending
    endings       what each ending says
    environment   what a run is given: by its plane, and by its caller
    parts         what a run's parts may use of the run
    run           the nursery, the path of an event, and the run-end event
    publishing    events that come from outside
    mailbox       an agent's queue, and the task that serves it
    invocation    what an agent's `Context` calls
    asking        an invocation's requests, questions and sleeps
    reading       its flushes and fold reads
    backpressure  publishers that wait for room in a mailbox
    deadlocks     finding a cycle of agents that wait for each other
    writer, logs  storing events before anyone sees them
    replies, readers, concurrency, idle
    calling, children   child runs
    waiting, resting    a run whose agents are asleep, or waiting for an answer
    questions           and their answers
    summary       what a run says of itself in the store's list of runs
    hooks         where claims and recovery plug in

The words that come from outside this package:

    plane         a running network, which holds many runs
    binding       an agent, with the channels that it listens and publishes to
    route         an event type on some channels, with the bindings that get it and the `ends_on` that it may meet
    draft         a payload that is validated and encoded, and has no place in a run yet
    stamp         the part of their meta that the events of one invocation share
    Pacer         tells a loop that never has to wait when to let other tasks run
    Alarm         where one task sleeps until it is rung. It can call back from inside that task's cancellation
"""
