"""Reading services decide where a loader's graph runs."""

from torchdata.dataloader2.reading_service.distributed import DistributedReadingService
from torchdata.dataloader2.reading_service.in_process import InProcessReadingService
from torchdata.dataloader2.reading_service.interface import (
    CheckpointableReadingServiceInterface,
    ReadingServiceInterface,
)
from torchdata.dataloader2.reading_service.multiprocess import (
    MultiProcessingReadingService,
    PrototypeMultiProcessingReadingService,
)
from torchdata.dataloader2.reading_service.sequential import SequentialReadingService

__all__ = [
    "CheckpointableReadingServiceInterface",
    "DistributedReadingService",
    "InProcessReadingService",
    "MultiProcessingReadingService",
    "PrototypeMultiProcessingReadingService",
    "ReadingServiceInterface",
    "SequentialReadingService",
]
