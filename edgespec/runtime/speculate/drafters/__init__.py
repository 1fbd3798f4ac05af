"""Sources of guesses for the next token."""
