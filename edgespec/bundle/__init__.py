"""The stored format. Export and runtime meet only here."""
