"""Where bytes live: a directory or an S3 prefix, behind one small interface."""
