"""The Triton kernels. Shapes may choose a schedule, but never the arithmetic.

Every launch turns off the compiler's fusing of multiplies and adds, which could differ between two
builds of one formula. Arguments that follow the row count are not specialized on, so they cause no
compiles. Offsets that can pass 2 ** 31 are 64 bits wide.
"""
