"""This is Kerf's command line in a checkout: python main.py --learner weight-sparse."""

from kerf.cli import main

if __name__ == "__main__":
    main()
