"""CBN for timm's models. Only a model that holds one of timm's layers imports this, so timm stays optional."""

from typing import Any

from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.fx import Proxy

from .layer import CBN


# timm's own tools, such as freeze(), keep the activation of a BatchNormAct2d only.
class CBNAct2d(BatchNormAct2d, CBN):
    """:class:`~cbn_mmdet.CBN`, followed by the modules ``drop`` and ``act``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        CBN.__init__(self, *args, **kwargs)
        self.drop: nn.Module = nn.Identity()
        self.act: nn.Module = nn.Identity()

    def forward(self, input: Tensor) -> Tensor:
        output = CBN.forward(self, input)
        # torch.fx has recorded a call of this whole module.
        return output if isinstance(input, Proxy) else self.act(self.drop(output))
