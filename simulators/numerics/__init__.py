"""Fourier and spherical harmonic transforms, packed matrices and threading."""
