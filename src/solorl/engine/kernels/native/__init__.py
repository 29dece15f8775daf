"""Kernels in C for float32 on a CPU, compiled for the machine that they run on."""
