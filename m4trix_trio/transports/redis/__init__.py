"""The transport on Redis Streams. Importing it needs the `redis` extra."""
