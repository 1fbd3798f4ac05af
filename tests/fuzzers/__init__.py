"""Seeded fuzzers. Each yields "ran" or "refused" for one input after another, or fails.

For a long run: python -m fuzzers NAME BUNDLE SECONDS [SEED]
"""
