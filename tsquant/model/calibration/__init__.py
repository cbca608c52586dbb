"""Quantizing with the help of example inputs."""

from tsquant.model.calibration.examples import read_examples
from tsquant.model.calibration.pipeline import calibrate

__all__ = ["calibrate", "read_examples"]
