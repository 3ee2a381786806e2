"""Read windows of saved tensors, and write safetensors."""
