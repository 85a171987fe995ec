"""The one place that imports torch's private names. `test/datapipes/test_torch_names.py` tests each."""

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
    "describe_arguments",
]

# What torch's iterator hook writes on a pipe as it runs.
ITERATION_ATTRIBUTES = frozenset(
    {"_valid_iterator_id", "_number_of_samples_yielded", "_snapshot_state", "_fast_forward_iterator", "_profile_name"}
)
