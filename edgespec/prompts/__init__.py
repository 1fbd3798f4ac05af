"""Prompts for calibration and benchmarks: the user's files, and two built-in sets.

The built-in sets are model-written, for this project, and share no prompt. Their news items and
passages are fiction or general knowledge, and are not a source of facts.
"""

from edgespec.prompts.files import Prompt, builtin_prompts, even_sample, read_prompts

__all__ = ["Prompt", "builtin_prompts", "even_sample", "read_prompts"]
