"""Ablation studies: a grid of training runs, with their statistics, tables and plots."""
