import os

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

pytest_plugins = ["servers", "volumes", "mounts"]
