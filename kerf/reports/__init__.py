"""This package writes a run's figures for people and for programs."""
