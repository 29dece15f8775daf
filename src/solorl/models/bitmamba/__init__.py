"""BitMamba: a Mamba-2 language model with ternary linear layers.

A saved model carries every file here but `checkpoint.py`, so those import nothing from solorl, and each other only
relatively.
"""
