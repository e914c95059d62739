"""The parts of the correctness check that only backward kernels need."""
