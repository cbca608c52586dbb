"""The handlers of torch's ops and functions on a quantized weight."""
