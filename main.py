"""Kerf's command line, from a checkout: python main.py --learner weight-sparse."""

from kerf.cli import main

if __name__ == "__main__":
    main()
