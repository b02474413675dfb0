"""npy records over sockets: `serve` and `connect`."""
