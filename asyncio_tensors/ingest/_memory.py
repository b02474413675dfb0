"""Admission to a server's memory, such that clients that stall cost the others about one timeout.

A part of the memory is reserved for small requests, which so never queue behind large ones. And a
client's time in the queue counts against it if it then stalls while others wait: see `Allowance`.
"""

from typing import NamedTuple

from .._runtime import WaitQueue

_RESERVE_SHARE = 16
"""The reserve is this part of the memory, and a small request at most this part of that."""


class Budget(WaitQueue[int, int]):
    """Bytes to borrow.

    Attributes:
        standing: Bytes that are set aside without asking. They cannot shut out a lone borrower,
            who could otherwise wait for ever.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit
        self.lent = self.standing = 0

    def _take(self, request: int) -> int | None:
        if self.lent and self.standing + self.lent + request > self.limit:
            return None
        self.lent += request
        return request

    def release(self, grant: int) -> None:
        self.change(lent=-grant)

    def change(self, *, lent: int = 0, standing: int = 0, serve: bool = True) -> None:
        with self._lock:
            self.lent += lent
            self.standing += standing
        if serve:
            self._serve()


class Loan(NamedTuple):
    budget: Budget
    nbytes: int

    def repay(self) -> None:
        self.budget.release(self.nbytes)

    def split(self, nbytes: int) -> "tuple[Loan, Loan]":
        """Up to `nbytes` of it, and the rest."""
        first = min(nbytes, self.nbytes)
        return Loan(self.budget, first), Loan(self.budget, self.nbytes - first)


class Memory:
    """`limit` bytes to borrow. A large request is always let in if no other is held."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._reserve = Budget(limit // _RESERVE_SHARE)
        self._main = Budget(limit - self._reserve.limit)
        self.no_loan = Loan(self._main, 0)

    @property
    def lent(self) -> int:
        return self._main.lent + self._reserve.lent

    @property
    def standing(self) -> int:
        """What has been `set_aside`."""
        return self._main.standing

    def waiting(self) -> int:
        return len(self._main.line)

    def set_aside(self, nbytes: int) -> None:
        """Reserve memory without waiting. A negative number gives it back."""
        self._main.change(standing=nbytes)

    def try_set_aside(self, nbytes: int) -> bool:
        """As `set_aside`, unless over half of the memory would then be."""
        if fits := nbytes <= 0 or self.standing + nbytes <= self.limit // 2:
            self.set_aside(nbytes)
        return fits

    def try_extend(self, loan: Loan, nbytes: int) -> Loan | None:
        """A loan of `nbytes` in place of a smaller one, ahead of the queue."""
        loan.budget.change(lent=-loan.nbytes, serve=False)
        larger = self.try_borrow(nbytes, ahead_of_line=True)
        loan.budget.change(lent=0 if larger else loan.nbytes)
        return larger

    def try_borrow(self, nbytes: int, *, ahead_of_line: bool = False) -> Loan | None:
        small = nbytes <= self._reserve.limit // _RESERVE_SHARE
        for budget in (self._reserve, self._main) if small else (self._main,):
            if budget.try_acquire(nbytes, ahead_of_line=ahead_of_line) is not None:
                return Loan(budget, nbytes)
        return None

    async def borrow(self, nbytes: int) -> Loan:
        return self.try_borrow(nbytes) or Loan(self._main, await self._main.acquire(nbytes))
