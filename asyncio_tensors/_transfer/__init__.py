"""The one engine that moves bytes. It is plain anyio code, and runs on any loop."""
