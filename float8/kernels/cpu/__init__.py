"""The CPU's entries of the kernel tables."""

from float8.kernels.entry import Entry, ProductEntry

PRODUCTS: list[ProductEntry] = []
QUANTIZE: list[Entry] = []
DEQUANTIZE: list[Entry] = []
STOCHASTIC_ROUND: list[Entry] = []
