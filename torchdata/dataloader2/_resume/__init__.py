"""All of resuming: recording where each process is, storing that, and going back there. See docs/architecture.md."""

import logging

logger = logging.getLogger("torchdata.dataloader2")

RESTART_HINT = "To replay the saved epoch from its start, call `load_state_dict(state, restart_epoch=True)`."
