"""Zero-copy clones for Parquet files on S3."""
