"""Lines, CSV, JSON, TFRecord, Parquet and decoding."""

__all__: list[str] = []
