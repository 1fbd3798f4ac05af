"""What the bridge asks of the Android side. `Phone.java` declares the same methods."""

from typing import Protocol


class Phone(Protocol):
    def freeMemory(self) -> int:
        """The bytes that the app can still take before the system starts ending processes."""

    def openPicked(self, name: str) -> int:
        """A descriptor, ours to close, for a file in the folder that the user picked, or -1."""

    def openPickedFile(self) -> int:
        """The same for the single file that the user picked."""

    def appendChat(self, text: str) -> None: ...

    def appendThought(self, text: str) -> None: ...

    def showSpeed(self, text: str) -> None: ...

    def showStatus(self, text: str) -> None: ...


class Stopped(Exception):
    """The user pressed Stop."""
