"""What the gate needs for backward kernels, beyond what it shares with forward ones."""
