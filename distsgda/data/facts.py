"""What a problem may know about the data: the same on every rank, and for S and S′."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataFacts:
    """The shape, class balance and row norms of the data. A field is None where none applies."""

    features: int | None = None
    sparse: bool = False
    positive_rate: float | None = None
    largest_row_norm: float | None = None
    """Over the training and test rows, after normalisation."""
    image_shape: tuple[int, int] | None = None
    positive_label: float | None = None
    """The value that a positive row's label has in a batch."""
    mean_square_norm: float | None = None
    """The mean of ‖row‖² over the training rows, after normalisation."""
    rms_square_norm: float | None = None
    """The root mean square of ‖row‖², which heavy tails raise."""
    column_square_norm: float | None = None
    """The mean of ‖row‖² weighted by one column's squares, for the column that makes it largest."""
    classes: int | None = None
    """The number of classes, where a file has more than two. Labels are then 0, 1, 2, …"""
