"""Fast CUDA kernels with true float32 accuracy."""
