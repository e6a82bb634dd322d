"""What is on disk -> checkpoints, finished or not."""

from ckptsync.detect.detector import Detector
from ckptsync.detect.follower import counterpart
from ckptsync.detect.numbers import belongs_to_series

__all__ = ["Detector", "belongs_to_series", "counterpart"]
