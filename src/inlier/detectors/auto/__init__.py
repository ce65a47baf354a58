"""The default detector. Importing this package registers its schema."""

from inlier.detectors.auto import schema
from inlier.detectors.auto.detector import AutoDetector

__all__ = ["AutoDetector", "schema"]
