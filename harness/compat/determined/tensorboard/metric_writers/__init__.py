"""Determined's writers of TensorBoard events, of which only PyTorch's is provided."""
