"""Training with torch, which is an extra. Nothing imports this unless a flag asks for it."""
