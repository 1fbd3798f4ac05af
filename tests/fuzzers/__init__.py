"""Seeded fuzzers. Each yields an outcome, such as "ran" or "refused", for each input, or fails.

For a long run: python -m fuzzers NAME BUNDLE SECONDS [SEED]
"""
