"""Numbers as reports print them."""

from rich.filesize import decimal

from pydelegate.node_lists import spell_nodes


def size(count: int) -> str:
    return decimal(count)


def ms(time: float) -> str:
    if time >= 10:
        return f"{time:.1f} ms"
    return f"{time:.2f} ms" if time >= 0.1 or not time else f"{time:.3f} ms"


def macs(count: int) -> str:
    for factor, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= factor:
            return f"{count / factor:.{2 if count < 10 * factor else 1}f} {prefix}"
    return str(count)


def share(part: float, whole: float) -> str:
    """Spell a percentage, which says 0 or 100 only when that is exact."""
    if part in (0, whole):
        return "100%" if part else "0%"
    return f"{min(max(100 * part / whole, 0.1), 99.9):.1f}%"


def shape(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def ranges(indices: list[int]) -> str:
    """Spell a list of node numbers, such as "0-3, 7"."""
    return spell_nodes(indices, ", ")
