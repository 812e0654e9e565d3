"""Smooth functions. Their bias grows with the square of the bound, so each has a cap."""

from comet.codec.recipe import Mode
from comet.saved import domains
from comet.saved.needs import Need, Values
from comet.saved.reading import Reading

SMOOTH = Values(0.08, 0.6, reach=1.0)
KINKED = Values(0.08, 0.6, reach=1.0, mode=Mode.STOCHASTIC_SIGN)  # smooth on each side of zero
TANH = Values(0.06, 0.4, reach=1.0, domain=domains.ATANH)
SIGMOID = Values(0.06, 0.4, reach=2.0, domain=domains.LOGIT)

# SMOOTH, put to the input of the norm before it (recomputed.py). The norm's weight gradient then multiplies
# an error by itself.
AFTER_NORM = Values(0.1, 0.3)

# Of an activation's input, for a layer that reads its output. The curvature gives that output a bias.
BEFORE_LAYER = Values(0.08, 0.4, reach=1.0)

# Keeping the sign keeps any gate, and sends small values close to zero, where a formula with a pole there
# fails the measurement plainly instead of once in a thousand steps.
UNKNOWN = Values(0.1, 0.1, mode=Mode.STOCHASTIC_SIGN, known=False)


def softplus(reading: Reading) -> Need:
    return SMOOTH._replace(reach=1 / max(abs(reading.argument("beta")), 1e-30))
