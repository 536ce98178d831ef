"""Generated agents with every kind of effect, and the processes that are stopped while they run them."""
