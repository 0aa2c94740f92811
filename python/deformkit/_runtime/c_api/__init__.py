"""What src/torch does, done from Python through the C API: for PyTorch without the stable ABI."""
