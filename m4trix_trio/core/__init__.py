"""The vocabulary: events, envelopes, the codec, principals, limits, outcomes and errors."""
