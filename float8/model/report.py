"""What `quantize_` did to each weight."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightReport:
    name: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    error: float | None  # the norm of the change over the weight's norm; None if skipped or on the meta device
    skipped: str | None  # the reason, or None if it was quantized
    fitted: bool = False  # to batches, in all of its parts. That raises `error`, but lowers the error of its outputs
    fallback: str | None = None  # why, in spite of batches, it or some of its experts were rounded to nearest


@dataclass(frozen=True, repr=False)
class Report:
    """Says what `quantize_` did, and prints as a table. The bytes count all of the model's parameters."""

    weights: tuple[WeightReport, ...]
    bytes_before: int
    bytes_after: int

    def __repr__(self) -> str:
        rows = [("weight", "shape", "before", "after", "error")]
        for weight in self.weights:
            outcome = "" if weight.error is None else f"{weight.error:.2%}"
            outcome += f"  nearest: {weight.fallback}" if weight.fallback else "  fitted" * weight.fitted
            sizes = (format_bytes(weight.bytes_before), format_bytes(weight.bytes_after))
            shape = " x ".join(map(str, weight.shape))
            rows.append((weight.name, shape, *sizes, f"skipped: {weight.skipped}" if weight.skipped else outcome))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            f"{name:{widths[0]}}  {shape:>{widths[1]}}  {before:>{widths[2]}}  {after:>{widths[3]}}  {outcome}".rstrip()
            for name, shape, before, after, outcome in rows
        ]
        count = sum(weight.skipped is None for weight in self.weights)
        sizes = (format_bytes(self.bytes_before), format_bytes(self.bytes_after))
        return "\n".join([*lines, f"{count} of {len(self.weights)} weights quantized: {sizes[0]} -> {sizes[1]}"])


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
