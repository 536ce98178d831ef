"""What callers hold of a run, whether it is live in this plane, live in another, or has ended."""
