from tests import tiny, tiny_vision

SEEING = *tiny_vision.FAMILIES, "smolvlm"


def save_any(family, folder):
    if family in SEEING:
        return tiny_vision.save(family, folder)
    return tiny.save(tiny.model(family), folder, tiny.tokenizer(tiny.CHAT_TEMPLATE))
