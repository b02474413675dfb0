"""`python -m trials NAME`. Each prints its figures, and fails on a miss."""

import argparse
import sys

from . import checkpoints, crashes, limits, scale, shared_memory, soak


def main():
    options = argparse.ArgumentParser(prog="python -m trials", description=__doc__)
    trials = options.add_subparsers(required=True)
    for trial in limits, scale, soak, crashes, checkpoints, shared_memory:
        own = trials.add_parser(
            trial.__name__.rpartition(".")[2], help=trial.__doc__.splitlines()[0]
        )
        trial.add_options(own)
        own.set_defaults(run=trial.run)
    args = vars(options.parse_args())
    misses = args.pop("run")(**args)
    for miss in misses:
        print(f"FAILED: {miss}", file=sys.stderr)
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
