"""The kinds of generated values. reference/values.py makes them; this list needs no NumPy."""

# A kind that means nothing to an operation gives it uniform values.
KINDS = {
    "uniform": "uniform in [-3, 3]",
    "normal": "standard normal",
    "positive": "uniform in [0, 1], so that rounding errors in long sums add up",
    "integers": "whole numbers from -3 to 3, so that sums are exact",
    "negative": "X or every score below zero, so that padding or a maximum of 0 would win",
    "low-scores": "every attention score or softmax input near -200",
    "very-low-scores": "every attention score or softmax input near -1e5",
    "large": "attention scores or softmax inputs near 1e4",
    "tiny": "V, or the input that the result is proportional to, times 1e-20",
    "huge": "V, or the input that the result is proportional to, times 1e20",
    "unbalanced": "Q (or X) times 1e-12 and K (or W) times 1e12",
    "outlier": "one channel 1e6 times the rest",
    "nan": "a NaN in the first batch entry",
    "inf": "an infinity in the first batch entry",
    "masked": "mostly -inf: softmax rows, pooling windows and lse pairs, some of them wholly",
    "ties": "X only 0 or 1, so that most pooling windows have several maxima",
    "tails": "GELU's tails: x = +-6, +-12, +-100 and +-1e20, with dY = 1",
}
