"""What export prepares for speculation: the draft, its trimmed head, and the tables."""
