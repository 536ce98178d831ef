"""One run, from its start event to its end. This package imports nothing else from the runtime.

A run is a nursery with one task for each agent's mailbox. Every event goes through `LiveRun._admit`, which is
synchronous, so a run has one order of events whatever the schedule. The numbers G1 and on name the guarantees in
`docs/semantics.md`. Read the modules in this order:

    state         the phases of a run, its counts and its ending
    endings       what each ending says
    environment   what a run is given: by its plane, and by its caller
    run           the nursery, the path of an event, and the run-end event
    mailbox       an agent's queue, and the task that serves it
    invocation    what an agent's `Context` calls
    backpressure  publishers that wait for room in a mailbox
    deadlocks     finding a cycle of agents that wait for each other
    writer, logs  storing events before anyone sees them
    replies, readers, children, concurrency, idle
    hooks         where recovery plugs in
"""
