"""The one place that imports torch's private names. `test/datapipes/test_torch_names.py` tests each."""

from typing import Any

import torch.distributed
from torch.utils.data._utils import worker
from torch.utils.data.datapipes._hook_iterator import _generate_input_args_string as describe_arguments
from torch.utils.data.datapipes.datapipe import _DataPipeSerializationWrapper as SerializationWrapper
from torch.utils.data.datapipes.iter.combining import _ChildDataPipe as ChildDataPipe
from torch.utils.data.datapipes.iter.combining import _DemultiplexerIterDataPipe as DemuxContainer
from torch.utils.data.datapipes.iter.combining import _ForkerIterDataPipe as ForkContainer
from torch.utils.data.datapipes.iter.sharding import _ShardingIterDataPipe as ShardingPoint

__all__ = [
    "ITERATION_ATTRIBUTES",
    "ChildDataPipe",
    "DemuxContainer",
    "ForkContainer",
    "SerializationWrapper",
    "ShardingPoint",
    "default_store",
    "describe_arguments",
    "plugin_backend_name",
    "set_worker_info",
]

# What torch's iterator hook writes on a pipe as it runs.
ITERATION_ATTRIBUTES = frozenset(
    {"_valid_iterator_id", "_number_of_samples_yielded", "_snapshot_state", "_fast_forward_iterator", "_profile_name"}
)


def set_worker_info(**fields: Any) -> None:
    """Make `torch.utils.data.get_worker_info()` answer in this process."""
    worker._worker_info = worker.WorkerInfo(**fields)


def default_store() -> Any:
    """The store through which all ranks of the job have found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def plugin_backend_name() -> str:
    """The name under which a plug-in has added its accelerator to torch, such as "npu"."""
    return getattr(torch._C, "_get_privateuse1_backend_name", lambda: "privateuseone")()
