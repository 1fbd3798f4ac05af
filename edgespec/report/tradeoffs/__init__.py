"""Speed against quality, across the settings of early exit. `docs/early-exit.md` explains it."""
