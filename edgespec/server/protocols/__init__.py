"""Each protocol reads its own requests into a `Job`, and writes its own `Reply`."""
