"""One-class detectors. Each fits a scorer; `fitting` and `calibration` set the threshold."""
