"""The store that SQLite and PostgreSQL share.

- `store`: `SqlStore`, whose methods hand their work to the threads.
- `threads`: runs blocking work off the Trio loop, groups appends into one commit, and retries lost connections.
- `events`: reads a context's events.
- `inspector`: reads effect logs, families of runs and usage, for tools.
- `writes`: appends, and changes the runs' claims and rows in the same transaction. `deleting` removes contexts.
- `claims`: leases, the line of each context, and taking over the runs of a plane that is gone.
- `schema`: the tables and their format versions.
- `database`: what all these ask of a database. `sqlite` and `postgres` supply it, and are imported only when opened.
"""
