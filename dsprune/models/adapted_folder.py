"""One folder with the config, tokenizer and processor of a model whose files lie partly with its adapter."""

import hashlib
import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from dsprune import files
from dsprune.models.architecture import Architecture
from dsprune.models.companions import TEMPLATE_FILES, TOKENIZER_FILES, VOCABULARY_FILES, companions


def adapted_folder(base: Path, adapter: Path, architecture: Architecture) -> Path:
    """It holds links, and lasts as long as this process."""
    inherited = companions(base)
    # Files of two tokenizers must not mix, nor an older template overrule the one that was trained with.
    outdated = [*TOKENIZER_FILES] if companions(adapter, VOCABULARY_FILES) else []
    if companions(adapter, TEMPLATE_FILES) or _has_template_inside(adapter / "tokenizer_config.json"):
        outdated += TEMPLATE_FILES
    for name in companions(base, outdated):
        del inherited[name]
    links = {name: str(path.resolve()) for name, path in (inherited | companions(adapter)).items()}
    config = json.dumps(architecture.fields())
    folder = Path(_scratch().name) / hashlib.sha256(repr((links, config)).encode()).hexdigest()[:16]
    if not folder.exists():
        with files.atomic(folder) as partial:
            partial.mkdir()
            (partial / "config.json").write_text(config)
            for name, target in links.items():
                (partial / name).parent.mkdir(exist_ok=True)
                (partial / name).symlink_to(target)
    return folder


def _has_template_inside(tokenizer_config: Path) -> bool:
    return tokenizer_config.is_file() and b'"chat_template"' in tokenizer_config.read_bytes()


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="dsprune-")
