"""The commands that look into shards. `torchdata.datapipes.__main__` parses their arguments."""
