"""Training with torch, which is an extra. It is imported only when a stage needs it."""
