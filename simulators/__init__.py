"""Simulators: functions from parameters and a seed to summary statistics."""
