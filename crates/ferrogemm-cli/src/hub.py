"""Fetches the model that the argument names. Prints its folder, or else why it failed."""

import os
import sys

# With -c, a file in the working folder could pass for the client.
sys.path = [folder for folder in sys.path if folder]

WANTED = ["*.safetensors", "*.json", "*.jinja", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.py"]
NOTICES = ["README*", "LICENSE*", "NOTICE*"]
# Second copies of the weights.
UNWANTED = ["*/*.safetensors", "consolidated*", "coreml/*", "onnx/*", "openvino/*", "original/*"]


def fetch(name: str) -> tuple[int, str]:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
    except ImportError:
        return 1, "it needs the client: pip install huggingface_hub"
    try:
        return 0, snapshot_download(name, allow_patterns=WANTED + NOTICES, ignore_patterns=UNWANTED)
    except GatedRepoError:
        return 1, "it is gated. Accept its terms there, and run `hf auth login`"
    except RepositoryNotFoundError:
        return 1, "it is unknown, or private"
    except Exception as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        return 1, f"it could not be fetched: {reason:.200}"


status, text = fetch(sys.argv[1])
sys.stdout.buffer.write(os.fsencode(text))
sys.exit(status)
