"""Two bugs of mmdet 3.3.0 that end a run at its first validation. The commands patch them; the import does not."""

from collections.abc import Callable
from functools import cache
from typing import Any

from mmdet.models import SSDHead
from mmdet.models.roi_heads.mask_heads import fcn_mask_head
from torch import Tensor

from .workarounds import wrap_function


@cache
def install_mmdet_fixes() -> None:
    """Apply the patches, once for the process."""
    SSDHead.__init__ = wrap_function(SSDHead.__init__, _init_with_loss_cls)
    fcn_mask_head._do_paste_mask = wrap_function(fcn_mask_head._do_paste_mask, _paste_masks)


def _init_with_loss_cls(init: Callable[..., None], head: SSDHead, *args: Any, **kwargs: Any) -> None:
    """The base class reads ``loss_cls`` to predict, and SSD's head has none."""
    init(head, *args, **kwargs)
    head.loss_cls = getattr(head, 'loss_cls', None)


def _paste_masks(
    paste: Callable[..., Any], masks: Tensor, boxes: Tensor, height: int, width: int, skip_empty: bool = True
) -> Any:
    """On a CPU, mmdet crops the image to the box, which fails if the box is outside it. QueryInst does not clip."""
    can_crop = skip_empty and all(
        right > 0 and bottom > 0 and left < width and top < height for left, top, right, bottom in boxes.tolist()
    )
    return paste(masks, boxes, height, width, can_crop)
