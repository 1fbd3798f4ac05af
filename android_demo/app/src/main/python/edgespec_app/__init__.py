"""The Android app's Python side. Java calls `bridge.Bridge` and nothing else."""
