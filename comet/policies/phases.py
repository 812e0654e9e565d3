"""The states that an adaptive policy is in.

Measuring --(its steps are done)--> Settled --(an alarm, or many new sites)--> Measuring
                                    Settled --(a sign of more noise)--> Doubting --> either
"""

from dataclasses import dataclass, field


@dataclass
class Measuring:
    """Every step is measured: first the closed forms, then each role, and then all the bounds together."""

    is_exact: bool  # if not, only the sites of a new kind wait, and the others keep their bounds
    steps: int = 0
    probed: set[str] = field(default_factory=set)  # the names of the sites whose role has been


@dataclass
class Settled:
    """Steps are compressed, and now and then one of them is checked."""

    wait: int  # steps before that check
    interval: int


@dataclass
class Doubting:
    """One exact step checks whether the bounds still hold."""

    interval: int


Phase = Measuring | Settled | Doubting
