"""The sizes of the page-locked ring that weights cross on their way to a card."""

from .units import MIB

STAGING_BYTES = 64 * MIB
PIECE_BYTES = 4 * MIB  # what is read or copied at once
