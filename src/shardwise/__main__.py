import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` puts the working directory first, where a user's `tokenize.py` or a model's `tqdm.py` may lie.
    if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parents[1]:
        del sys.path[0]

    from shardwise.cli import main

    main()
