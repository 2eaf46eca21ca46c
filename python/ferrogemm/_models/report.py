"""What `optimize_model` did."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerReport:
    """One module with parameters of its own."""

    name: str
    #: The precision that it now runs in, or None if it was skipped.
    precision: str | None
    #: The relative L2 error of its weight in that precision, or None if it was skipped.
    error: float | None
    #: Its parameters and scales. A shared tensor counts where it first appears.
    bytes_before: int
    bytes_after: int
    #: Why it was left alone, or None.
    skipped: str | None


@dataclass(frozen=True, repr=False)
class ModelReport:
    """A row for each layer, in the model's order. It prints as a table."""

    layers: tuple[LayerReport, ...]

    @property
    def bytes_before(self) -> int:
        return sum(layer.bytes_before for layer in self.layers)

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.layers)

    def __repr__(self) -> str:
        swapped = sum(layer.skipped is None for layer in self.layers)
        sizes = f"{self.bytes_before / 1e6:.1f} MB -> {self.bytes_after / 1e6:.1f} MB"
        return f"<{swapped} of {len(self.layers)} layers swapped, {sizes}>"

    def __str__(self) -> str:
        width = max(len(name) for name in ["layer", *(layer.name for layer in self.layers)])
        lines = [f"{'layer':<{width}}  format   error  MB before  MB after  skipped"]
        for layer in self.layers:
            error = "" if layer.error is None else f"{layer.error:.2%}"
            sizes = f"{layer.bytes_before / 1e6:10.2f} {layer.bytes_after / 1e6:9.2f}"
            row = f"{layer.name:<{width}}  {layer.precision or '':<6} {error:>7} {sizes}"
            lines.append(f"{row}  {layer.skipped or ''}".rstrip())
        return "\n".join([*lines, repr(self)[1:-1]])
