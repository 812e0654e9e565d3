"""Estimates what a step's peak is made of, from the sizes of what it saved and no allocator's counter."""

from collections.abc import Sequence
from typing import NamedTuple

from comet.planning.sites import Form, Site
from comet.sizes import readable_bytes

_LOGIT_COPIES = 2.5  # in float32: the 16-bit logits, their wide copy and the log-probabilities
# Backward restores about this many neighbouring tensors at once, as of a gated MLP, each with a gradient.
_NEIGHBOURS = 3

_SAVED = "To lower it, pass offload=True, or give a budget."
_SAVED_WITH_TIER = "To lower it, give a smaller budget, or see which tensors stayed exact."
_LOGITS = "To lower it, use a chunked or fused loss, which never holds all the logits."
_UNSEEN = "What one of your checkpointed regions saves comes on top."
_BUFFERS = "To lower it, use a smaller batch, and accumulate gradients."


class Peak(NamedTuple):
    """In bytes, on top of the weights, their gradients and the optimizer's state. The logits are gone by the
    time that backward comes to the layers, so only the larger of the last two counts.
    """

    saved: int  # on the device
    logits: int
    backward: int
    remarks: str

    @classmethod
    def of(cls, sites: Sequence[Site], largest_weight: int, uses_tier: bool) -> "Peak":
        """Each weight's gradient is a temporary too, until it has been added to `.grad`."""
        saved = max(sum(site.stored_bytes - site.offloaded_bytes for site in sites), 0)
        logits = max((site.raw_bytes for site in sites if _is_logits(site)), default=0)
        blocks = [site.raw_bytes for site in sites if site.form is Form.RECOMPUTED]
        sizes = [
            site.raw_bytes
            for site in sites
            if site.shape and site.form not in (Form.CAST, Form.RECOMPUTED) and not _is_logits(site)
        ]
        restored = max((sum(sizes[start : start + _NEIGHBOURS]) for start in range(len(sizes))), default=0)
        logits, backward = int(_LOGIT_COPIES * logits), max([2 * restored, *blocks]) + largest_weight
        _, advice = max(
            (saved, _SAVED_WITH_TIER if uses_tier else _SAVED), (logits, _LOGITS), (backward, _BUFFERS)
        )
        has_unseen = not blocks and any(site.is_region_input for site in sites)
        return cls(saved, logits, backward, f"{_UNSEEN} {advice}" if has_unseen else advice)

    def to_dict(self) -> dict[str, int]:
        return {"saved": self.saved, "logits": self.logits, "backward": self.backward}

    def __str__(self) -> str:
        total = readable_bytes(self.saved + max(self.logits, self.backward))
        saved, logits, backward = map(readable_bytes, self.to_dict().values())
        return (
            f"The peak is about {total}: {saved} of saved tensors, and the larger of {logits} for the logits "
            f"and {backward} for backward's buffers.\n{self.remarks}"
        )


def _is_logits(site: Site) -> bool:
    return site.form is Form.PROBABILITIES or any(name.startswith("LogSoftmax") for name in site.consumers)
