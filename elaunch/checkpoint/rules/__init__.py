"""The decisions about a folder of checkpoints, for the holder and for a script outside elaunch alike.

Nothing here does I/O or reads a clock. The rules take the time and the results of their commands, and give commands.
"""
