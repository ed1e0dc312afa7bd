import torch


def random_mask(units, seed, empty=()):
    """A valid mask. `empty` lists (layer, "attention" or "ffn") pairs that lose everything."""
    generator = torch.Generator().manual_seed(seed)

    def some(count, kept=None):
        kept = kept or int(torch.randint(1, count + 1, (), generator=generator))
        return torch.randperm(count, generator=generator)[:kept]

    mask = torch.zeros(units.count, dtype=torch.bool)
    for index, layer in enumerate(units.split(mask)):
        if (index, "attention") not in empty and len(layer.groups):
            per_group = len(some(layer.heads.shape[1]))
            for group in some(len(layer.groups)):
                layer.groups[group] = True
                layer.heads[group, some(layer.heads.shape[1], per_group)] = True
        if (index, "ffn") not in empty and len(layer.channels):
            layer.channels[some(len(layer.channels))] = True
    return mask
