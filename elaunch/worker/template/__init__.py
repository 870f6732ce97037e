"""Warm starts run this package inside the workers' interpreter: the journal of imports, and the template itself.

That interpreter (3.8 or later) may lack elaunch, and the script must not find our imports in `sys.modules`. So the
bootstrap borrows this package under another name, imports here are relative and made at the top, and they stay
with built-in modules where they can.
"""
