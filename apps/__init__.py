"""The gnnscatter command and the examples. They use the public API only."""
