"""Runs the GPU code without a card. `emulator` runs the kernels' PTX, `card` is a pretend `cuda:0`, and `plugin` turns
both on for pytest. Nothing is imported here, since the card must be loaded before Torch.
"""
