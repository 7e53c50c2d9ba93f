"""Turn checkpoints into engine folders, and check them against their source."""

import os

# The hub client reads this when it is first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Or transformers asks a hosted service to convert each .bin checkpoint that it loads from the hub.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
