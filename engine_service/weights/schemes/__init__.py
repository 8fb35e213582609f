"""The schemes that store quantized weights in safetensors files, named by a quantization_config."""
