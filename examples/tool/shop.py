import zlib

import solorl

KINDS = "red blue green black white small large old new soft"
GOODS = (
    "lamp chair table clock mirror kettle pillow basket bottle candle carpet jacket helmet ladder hammer bucket "
    "wallet pencil guitar drum tent rope shirt scarf plate spoon brush towel bench boat"
)
PRICES = {
    item: 10 + zlib.crc32(item.encode()) % 90 for item in (f"{k} {g}" for k in KINDS.split() for g in GOODS.split())
}


def price(item: str) -> int:
    """Look up a price.

    Args:
        item: Its name.
    """
    if item not in PRICES:
        raise ValueError("no such item")
    return PRICES[item]


class Shop(solorl.Task):
    def problems(self):
        return [solorl.Problem(item, f"How much is the {item}?", str(cost)) for item, cost in PRICES.items()]
