"""Compresses what compiled code saves, by rewriting its forward and backward graphs."""
