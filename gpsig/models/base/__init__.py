"""The classes that both models inherit. Each adds one ability to the one before.

prior → posterior → fantasies
                  → states → saving
"""
