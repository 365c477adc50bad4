import os
import signal

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["servers", "volumes", "mounts"]
