"""A GPU made of the host's CPU, which runs the kernels' own sources. See docs/testing.md."""

from tests.emulator.driver import H100, T4, Emulator, KernelFault

__all__ = ["H100", "T4", "Emulator", "KernelFault"]
