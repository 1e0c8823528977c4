"""The norm that ``--backbone none`` writes into a config."""

from torch import nn


class NoNorm(nn.Identity):
    """An identity layer, for backbones that cannot be built without a norm."""

    _abbr_ = 'bn'
