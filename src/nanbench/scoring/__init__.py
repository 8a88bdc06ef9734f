"""Decoding, text normalisation and word error rates."""
