"""Runs bootstrap.py as the main file. Python would compile that in every worker, but here its bytecode is cached."""

import os
import sys

if __name__ == "__main__":
    __file__ = os.path.join(os.path.dirname(__file__), "bootstrap.py")
    exec(sys.modules["_frozen_importlib_external"].SourceFileLoader(__name__, __file__).get_code(__name__))
