"""Figures on the values of many tensors: statistics, histograms and differences."""
