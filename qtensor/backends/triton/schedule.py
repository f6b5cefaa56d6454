"""Gives each product of a call its tiles and its place among overlapping launches, for any GEMM kernel."""

from collections.abc import Callable
from functools import partial

from qtensor.backends.operands import Codes, Epilogue, Product
from qtensor.backends.plan import Card, Plan
from qtensor.backends.triton import split_gemm, tiles
from qtensor.backends.triton.epilogue import FOLLOWER, LEADER, SERIAL
from qtensor.backends.triton.launch import Launch, precompile

TableOf = Callable[[Card, Codes, Product], tuple[tiles.Tile, ...]]
LaunchOf = Callable[[Card, Codes, Product, Epilogue, tiles.Tile, int, range], Launch]


def launches(
    table_of: TableOf,
    launch_of: LaunchOf,
    plan: Plan,
    codes: Codes,
    products: list[Product],
    epilogue: Epilogue,
) -> list[Launch]:
    card, (M, planes, _) = plan.card, codes.qdata.shape
    widths, result = [len(product.qdata) for product in products], list[Launch]()
    for i, product in enumerate(products):
        operands = codes, product, epilogue
        precompile(
            plan, (launch_of, planes, operands), partial(every_tile, table_of, launch_of, card, *operands)
        )
        if split := split_gemm.launches(plan, *operands):
            result += split
            continue
        # Only launches that overlap can fill each other's waves.
        together = widths if card.has_pdl else widths[i : i + 1]
        shared, last = tiles.choose(table_of(card, codes, product), M, planes, together, card.processors)
        for tile, rows in last if i == len(products) - 1 else [(shared, range(M))]:
            result.append(launch_of(card, *operands, tile, role_of(card, first=not result), rows))
    return result


def every_tile(
    table_of: TableOf, launch_of: LaunchOf, card: Card, codes: Codes, product: Product, epilogue: Epilogue
) -> list[Launch]:
    """A launch of each kernel that some number of rows would select."""
    role, rows = role_of(card, first=True), range(len(codes.qdata))
    return [launch_of(card, codes, product, epilogue, t, role, rows) for t in table_of(card, codes, product)]


def role_of(card: Card, first: bool) -> int:
    return ((LEADER if first else FOLLOWER) if card.has_pdl else SERIAL).value
