"""The documented uses of a card, each against the same use of the CPU."""
