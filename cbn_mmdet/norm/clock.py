"""A trainer's progress, which tells the layers their iteration."""

from dataclasses import dataclass


@dataclass
class Clock:
    """The trainer sets ``iteration`` before each step; the layers read it.

    Attributes:
        iteration: The current iteration, from 0. Each micro-batch is one.
        max_iters: The length of training, which the default burn-in of ``mode='paper'`` needs.
        iters_per_epoch: What ``burnin_epochs`` needs.
    """

    iteration: int = 0
    max_iters: int | None = None
    iters_per_epoch: int | None = None
