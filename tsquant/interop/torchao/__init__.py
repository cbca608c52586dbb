"""torchao's quantized tensors, in memory and in safetensors files."""
