"""Tensors in HTTP bodies: `asgi_app`."""
