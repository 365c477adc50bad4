"""The bytes of files: staging and upload, the cache and the read planner."""
