"""Tells one model folder from another."""

import hashlib
from pathlib import Path


def hash_folder(folder: Path) -> str:
    """Hashes evenly spaced blocks of each file: reading a 40B model whole would take minutes."""
    digest, named = hashlib.sha256(), ("config.json", "adapter_config.json", "tokenizer.json")
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin") or path.name in named:
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(1 << 16, size // 256)):
                    file.seek(start)
                    digest.update(file.read(1 << 16))
    return digest.hexdigest()[:40]
