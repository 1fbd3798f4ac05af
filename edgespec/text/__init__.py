"""Text on either side of the decoding round: tokenizers, chat templates and streaming."""
