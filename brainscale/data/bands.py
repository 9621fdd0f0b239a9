"""The frequency bands of EEG and MEG."""

# Delta, theta, alpha, low beta, high beta and gamma, in Hz.
BAND_EDGES = (1, 4, 8, 13, 20, 30, 45)
