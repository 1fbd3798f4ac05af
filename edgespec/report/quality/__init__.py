"""How far a model is from its float original. `docs/eval.md` defines every figure."""
