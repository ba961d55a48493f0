"""The proximal update of the weights. It knows nothing of networks."""

from proxjax.prox.skip import can_skip
from proxjax.prox.update import ProxInfo, prox_update, valid

__all__ = ["ProxInfo", "can_skip", "prox_update", "valid"]
