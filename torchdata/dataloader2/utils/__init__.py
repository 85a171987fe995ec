"""What a reading service does to a worker's graph, at its start and at each epoch."""

from torchdata.dataloader2.utils.worker import WorkerInfo, process_init_fn, process_reset_fn

__all__ = ["WorkerInfo", "process_init_fn", "process_reset_fn"]
