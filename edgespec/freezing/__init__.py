"""Tells PyInstaller, through an entry point, how to freeze a program that uses edgespec."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
