"""One module for each operation.

Its `__all__` has the public names, and its `RULES` tells torch.compile about its native functions.
None of them imports torch.
"""
