"""The OpenAI-style API and its chat page."""
