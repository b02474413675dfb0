"""Who may use a server: tokens, and what is needed off loopback."""

import hashlib
import hmac
import ipaddress
from typing import NoReturn


class Token:
    """A shared secret, or None to let in anyone. Digests are compared, which hides its length."""

    def __init__(self, token: str | None) -> None:
        if token is not None and not isinstance(token, str):
            raise TypeError(f"token must be a str, not {type(token).__name__}")
        if token is not None and (not token or token != token.strip()):
            raise ValueError(
                "token is empty, or has white space around it; for no token, pass None"
            )
        # The error of a strict encoding would hold the token.
        if token is not None and token.encode(errors="replace").decode() != token:
            raise ValueError("token is not valid Unicode")
        self._digest = None if token is None else hashlib.sha256(token.encode()).digest()

    def __bool__(self) -> bool:
        return self._digest is not None

    def __reduce__(self) -> NoReturn:
        raise TypeError("what holds a token cannot be pickled")

    def allows(self, given: bytes) -> bool:
        digest = self._digest
        return digest is None or hmac.compare_digest(hashlib.sha256(given).digest(), digest)


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a name."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    """No name is looked up, since its address could be another by the time it is used."""
    address = ip_address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def check_protected(host: str, *, token: bool, tls: bool, advice: tuple[str, str, str]) -> None:
    """Off loopback, refuse to go without a token or TLS.

    `advice` says how to give the one and the other, and how to do without.
    """
    if not (token and tls) and not is_loopback(host):
        lacks = [f"no token ({advice[0]})"] * (not token) + [f"no TLS ({advice[1]})"] * (not tls)
        raise ValueError(
            f"{host} is not a loopback address, and there is {' and '.join(lacks)}; if the network "
            f"itself keeps strangers out, pass {advice[2]}"
        )
