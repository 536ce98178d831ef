"""State derived from history: folds, segments, views, the cache and compaction."""
