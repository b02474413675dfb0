"""Calls an ASGI application as a server would."""


async def request(app, route, pieces, headers=()):
    """POST `pieces` with no length, and give the reply's status and body."""
    pieces, sent = iter(pieces), []

    async def receive():
        piece = next(pieces, None)
        return {"type": "http.request", "body": piece or b"", "more_body": piece is not None}

    async def send(message):
        sent.append(message)

    await app({"type": "http", "method": "POST", "path": route, "headers": headers}, receive, send)
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])
