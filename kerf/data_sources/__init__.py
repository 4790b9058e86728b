"""This package reads built-in data sets and users' files, and splits them."""
