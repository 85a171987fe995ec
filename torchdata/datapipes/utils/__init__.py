"""Helpers for streams, samples and graphs."""

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._base import publish
from torchdata.datapipes.utils.decoding import decode_sample
from torchdata.datapipes.utils.drawing import to_graph
from torchdata.datapipes.utils.encoding import encode_sample
from torchdata.datapipes.utils.image_tensors import center_crop, decode_image, random_resized_crop
from torchdata.datapipes.utils.pinning import pin_memory_fn
from torchdata.datapipes.utils.spacing import _Spacer  # noqa: F401 (pickled under this module's name)
from torchdata.datapipes.utils.streams import janitor

__all__ = [
    "StreamWrapper",
    "center_crop",
    "decode_image",
    "decode_sample",
    "encode_sample",
    "janitor",
    "pin_memory_fn",
    "random_resized_crop",
    "to_graph",
]

publish(globals())
