"""`uniform-quant`, `mixed-quant` and `non-uniform-quant`: weights as small integers."""
