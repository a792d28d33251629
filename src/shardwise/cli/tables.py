"""Tables as plain lines, which stay quick at ten thousand rows and are never wrapped."""

from collections.abc import Collection, Sequence

from rich.cells import cell_len

from shardwise.cli.terminal import say


def aligned(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """Cells are set to the right, but for the `left` columns, of which -1 is the last."""
    cleaned = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cleaned, strict=True)]
    to_the_left = {column % len(widths) for column in left}

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return cell + space if column in to_the_left else space + cell

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cleaned]


def print_table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,), red: Collection[int] = ()) -> None:
    """The first row is the heading, and `red` numbers others."""
    say()
    for number, line in enumerate(aligned(rows, left)):
        say(line, style="bold" if number == 0 else "red" if number in red else None)
