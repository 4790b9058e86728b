"""`uniform-quant`, `mixed-quant` and `non-uniform-quant` store weights as small integers."""
