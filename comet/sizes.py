"""Numbers of bytes, as people write them."""

import math
import numbers
import re
from decimal import Decimal

Size = int | float | str

_UNITS = {"b": 1} | {
    f"{prefix}{ending}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("b", 1000), ("ib", 1024))
}
_FORMS = 'a number of bytes, a text such as "6GiB" or "500 MB", or "auto"'


def readable_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"


def budget_bytes(budget: object, keyword: str = "budget") -> int | None:
    """None stands for "auto"."""
    if isinstance(budget, str):
        if (text := budget.strip().lower()) == "auto":
            return None
        found = re.fullmatch(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d\d?)?)\s*([a-z]*)", text)
        if found is None or (found[2] and found[2] not in _UNITS):
            raise ValueError(f"{keyword} must be {_FORMS}, not {budget!r}")
        count = float(Decimal(found[1]) * _UNITS.get(found[2], 1))
        count = math.floor(count) if found[2] else count
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        count = float(budget)
    else:
        raise TypeError(f"{keyword} must be {_FORMS}, not {type(budget).__name__}")
    if not 0 <= count < math.inf:
        raise ValueError(f"{keyword} must be finite and not negative, and is {budget!r}")
    if count < 1024 and count % 1:
        raise ValueError(f"{keyword} must be {_FORMS}, and not a share or a number of gigabytes: {budget!r}")
    return int(count)
