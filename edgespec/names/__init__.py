"""What users call models, and what is kept on this device under each name."""

from edgespec.names.locating import locate

__all__ = ["locate"]
