import torch


def random_mask(units, seed, empty=(), without_layers=(), hidden_size=None):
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
        units.layers(mask)[index] = index not in without_layers
        for part in layer if index in without_layers else ():
            part[:] = False
    for channels in units.vision(mask):
        channels[some(len(channels))] = True
    width = units.architecture.hidden_size
    units.width(mask)[some(width, hidden_size or width)] = True
    return mask
