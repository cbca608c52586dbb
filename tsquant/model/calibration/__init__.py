"""Quantization with calibration data. It uses private torch APIs, so it is imported on demand."""
