"""Starts the keeper. Python would compile a script at every launch, but it caches a module's bytecode."""

import os
import sys

if __name__ == "__main__":
    sys.path += [here := os.path.dirname(__file__), os.path.dirname(os.path.dirname(here))]
    __import__("keeper_main").main()
