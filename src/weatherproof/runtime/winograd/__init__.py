"""3x3 float32 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

Lavin and Gray 2016, "Fast Algorithms for Convolutional Neural Networks".
"""
