"""The ensemble of neural likelihoods: baseline, training, compressor selection and tuning."""
