"""What a reader needs of a prefetch: the core's lanes reading ahead through npy records.

Whoever consumes the runs drives it, in turns that never wait and need no other thread to have had
the GIL. file_prefetch.py has the one for a file or memory, and receiving.py that for a socket.
"""

from abc import ABC, abstractmethod

from .frames import Framer
from .runs import Run


class Prefetch(ABC):
    """It is offered the stream before each record's header, and again after it.

    Attributes:
        active: It has the stream, which nothing else may touch meanwhile.
        was_full: A job has stopped for lack of room, which a larger budget would mend.
        unfinished: The last turn ran out of time, so another is due at once.
    """

    active = was_full = unfinished = False

    def begin_between(self, framer: Framer, since: int) -> bool:
        """Between records: take the stream, if enough have come `since` that offset."""
        return False

    async def begin_pending(self, framer: Framer) -> bool:
        """Take the stream, at its pending record. False if that is not for this to read."""
        return False

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether a job has been started, and not yet taken."""

    @abstractmethod
    def due(self, freed: int) -> bool:
        """Whether a turn is worth taking, now that the consumer has `freed` so much room."""

    @abstractmethod
    def turn(self, room: int, *, onward: bool = True) -> list[Run]:
        """The runs that are complete. With those being read, they may come to cost `room`.

        Unless it is to go `onward`, it starts nothing, and ends once all that was begun is given.
        """

    @abstractmethod
    async def wait(self) -> None:
        """After a turn that gave nothing: wait until another is due."""

    @abstractmethod
    async def aclose(self) -> None: ...
