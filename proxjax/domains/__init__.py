"""Where the particles live. Pickles of earlier releases look for these classes here."""

from proxjax.domains.box import Box, Periodic
from proxjax.domains.space import Domain
from proxjax.domains.sphere import Sphere, log_unit_ball

__all__ = ["Box", "Domain", "Periodic", "Sphere", "log_unit_ball"]
