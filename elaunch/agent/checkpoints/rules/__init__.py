"""Decides what the holder copies, stores, prunes and resumes from, keeping the promises in `elaunch.checkpoint`.

Nothing here does I/O or reads a clock. `HolderRules` takes requests, the results of its commands and the time, and
gives commands. The holder process carries them out, and so does the simulator.
"""
