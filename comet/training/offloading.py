"""`offload=` and `offload_budget=`."""

import os
from pathlib import Path

from comet.offload.scheduler import TierOptions
from comet.offload.tiers import unnamed_file
from comet.training.sizes import Size, budget_bytes

Offload = bool | str | os.PathLike[str] | None


def tier_options(offload: Offload, offload_budget: Size | None) -> TierOptions | None:
    """None if there is to be no tier."""
    capacity = None if offload_budget is None else budget_bytes(offload_budget, "offload_budget")
    if offload is False:
        if offload_budget is not None:
            raise ValueError("offload=False turns the offload tier off, so it takes no offload_budget")
        return None
    if offload is None or offload is True:
        return TierOptions(offload is True, None, capacity)
    if not isinstance(offload, str | os.PathLike):
        raise TypeError(f"offload must be True, False, None or the path of a folder, not {offload!r}")
    if not os.fspath(offload):
        raise ValueError("offload is an empty path: give a folder, or True for the default place")
    folder = Path(offload).expanduser().absolute()
    try:
        unnamed_file(folder).close()
    except OSError as error:
        message = f"offload must be a folder that can be written to ({error.strerror})"
        raise OSError(error.errno, message, str(folder)) from None
    return TierOptions(True, folder, capacity)
