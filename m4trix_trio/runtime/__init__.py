"""Running a network. `docs/internals.md` is the guide, and `run/` is the part to read first.

The tasks:

    the caller of network.run()                 opening.py
    ├── the link to other planes                remote/     with a transport that relays
    ├── the lease, turns, and taking over runs  recovery/   on a SQL store
    ├── following runs through the store        lookout.py  on a SQL store
    └── one task for each started run           run/run.py  `execute` and `stream` keep it under their caller
        ├── one for each agent's mailbox        run/mailbox.py
        │   └── a child run, in that same task
        ├── the writer, while it has work       run/writer.py
        └── the idle timer                      run/idle.py

The path of an event:

    ctx.emit, ctx.send or run.publish    validates and encodes it, once; the last two first wait for room
    LiveRun._admit                       gives it its place, and puts it in its mailboxes
    Writer                               stores it, unless the store takes it at once
    readers, waiters and mailbox tasks   see it only then

Each module imports only from those below it, and only `opening` imports `remote/` and `recovery/`:

    network          the frozen wiring, and its options
    opening          builds a plane, and closes it
    plane            the public `Plane`, and sessions
    bridge/          runs in wire form, for proxies
    remote/          reaching the runs of other planes
    recovery/        claims, leases, and runs that outlive their plane
    arrival          from a call of `execute` to a run that may start
    handles/         the public `Run`, wherever the run is
    run_table        a plane's runs, and whose turn it is
    subscriptions    those who get the events of all runs
    ordering         keeps a subscriber's events whole while runs change owners
    lookout          one look in the store for all who follow runs that are elsewhere
    options, quota   a network's options; what a bridge has open
    questions        listing and answering questions
    run/             one run
"""
