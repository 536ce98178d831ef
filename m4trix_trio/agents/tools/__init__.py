"""Tools: typed functions that an agent calls, often on behalf of a model."""
