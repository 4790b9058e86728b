"""`weight-sparse` sets single weights, N of every M, or whole blocks to zero."""
