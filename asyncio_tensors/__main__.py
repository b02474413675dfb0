"""`python -m asyncio_tensors`."""

import sys

from ._cli.process import main

if __name__ == "__main__":
    sys.exit(main())
