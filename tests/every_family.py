from tests import tiny, tiny_vision


def save_any(family, folder):
    if family in tiny_vision.FAMILIES:
        return tiny_vision.save(family, folder)
    return tiny.save(tiny.model(family), folder, tiny.tokenizer(tiny.CHAT_TEMPLATE))
