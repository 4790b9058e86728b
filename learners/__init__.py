"""The compression methods, and the calibration and recovery that they share."""
