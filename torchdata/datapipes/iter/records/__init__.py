"""Lines, CSV, JSON, TFRecord, Parquet and decoding."""
