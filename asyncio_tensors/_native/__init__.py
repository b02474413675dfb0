"""The compiled core, which moves bytes without the GIL, and its binding."""

from .jobs import Job, Lanes, Port
