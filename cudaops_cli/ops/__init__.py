"""Private. The operations: their tensors, options, shapes and raw layouts."""
