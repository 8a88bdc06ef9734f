"""A file for each kind of trouble that stays finite. Observations go in, and notices come out."""

from nanbench.detectors.detector import Detector
from nanbench.detectors.divergence import Divergence
from nanbench.detectors.growth import Growth
from nanbench.detectors.inaccuracy import Inaccuracy
from nanbench.detectors.optimizer_state import OptimizerState
from nanbench.detectors.rounded_updates import RoundedUpdates
from nanbench.detectors.scaled_clipping import ScaledClipping
from nanbench.detectors.uncleared_gradients import UnclearedGradients
from nanbench.detectors.zeroed_ctc import ZeroedCtc

DETECTORS: tuple[type[Detector], ...] = (
    Growth,
    Inaccuracy,
    RoundedUpdates,
    OptimizerState,
    ScaledClipping,
    UnclearedGradients,
    ZeroedCtc,
    Divergence,
)
