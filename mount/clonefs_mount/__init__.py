"""The FUSE face of a volume: inodes, handles, kernel caches and errno."""
