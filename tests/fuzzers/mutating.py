"""Random damage, to JSON and to bytes."""

import copy

ODD_VALUES = (
    *(None, True, 0, 1, -1, 2, 4, 8, 16, 31, 32, 64, 255, 2**24, 2**31 - 1, 2**31, 2**64, 10**400),
    *(0.5, -0.0, 1e-45, 1e38, 1e308, float("inf"), float("nan")),
    *("", "int4", "int8", "f16", "f32", "gelu_tanh", "target.data", "tokenizer.json", "\ud800"),
    *("../outside", "/", "a\0b", "x" * 5000, [], {}, [[4, 4]], [[[]]], {"": {}}),
)


def mutate(document, chance, odd=ODD_VALUES):
    """Changes one value, found by a random walk, which favours the few shallow fields."""
    holder = document
    while holder:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        value = holder[key]
        if not (isinstance(value, dict | list) and value and chance.random() < 0.9):
            break
        holder = value
    else:
        return
    siblings = list(holder.values()) if isinstance(holder, dict) else holder
    kind = chance.randrange(6)
    if kind == 0:
        del holder[key]
    elif kind == 1:
        holder[key] = copy.deepcopy(chance.choice(siblings))
    elif kind < 4 and isinstance(value, int | float):
        holder[key] = chance.choice((value + 1, value - 1, value * 2, value // 2, value + 64))
    else:
        holder[key] = copy.deepcopy(chance.choice(odd))


def scrambled(content, chance):
    changed = bytearray(content)
    for _ in range(chance.randint(1, 4)):
        changed[chance.randrange(min(chance.choice((32, len(changed))), len(changed)))] = (
            chance.randrange(256)
        )
    return changed
