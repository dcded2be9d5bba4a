"""Which credentials a graph or a block needs, and whether a user has them. Their own go before the workspace's."""

from dataclasses import dataclass
from uuid import UUID

from perdure.blocks.providers import Provider
from perdure.errors import Invalid, Problem
from perdure.graph.plan import Lane, Node, Plan
from perdure.services.credentials import advice, stored
from perdure.services.credentials.advice import Fault
from perdure.services.platform import Platform
from perdure.store.tables import Credential


@dataclass(frozen=True)
class Need:
    name: str
    provider: Provider
    node: str
    fault: Fault | None


def needed(node: Node, provider: Provider | None, own: Provider | None) -> str | None:
    """The name of the credential that a node uses, if it uses one. One that it names is for its `own` provider, and
    not for a fallback's."""
    if provider is None or not provider.needs:
        return None
    return (provider == own and node.credential) or (None if provider.only_if_named else provider.name)


async def at_hand(platform: Platform, workspace: UUID, user: str) -> dict[str, Credential]:
    async with platform.database.transaction() as session:
        rows = await session.exec(stored.visible_to(workspace, user).order_by(Credential.holder))
        return {row.name: row for row in rows}


def of_plan(platform: Platform, plan: Plan, rows: dict[str, Credential]) -> list[Need]:
    """Where a wire chooses the provider, the need is not known before the run."""
    needs: dict[tuple[str, str], Need] = {}
    for graph in plan.graphs.values():
        for node_name, node in graph.nodes.items():
            for action in filter(None, (node, node.undo)):
                if (block := platform.registry.blocks.get(action.block)) is None:
                    continue
                own = block.provider_of(action.constants)
                for changes in ({}, *block.fallbacks(action.constants)):
                    provider = block.provider_of(action.constants | changes)
                    if provider and (name := needed(action, provider, own)):
                        row = rows.get(name)
                        fault = advice.unfit(row, name, provider)
                        if fault is None and row and row.status != "ready":
                            fault = advice.disconnected(row)
                        needs.setdefault((name, provider.name), Need(name, provider, node_name, fault))
    return list(needs.values())


async def check_plan(platform: Platform, workspace: UUID, user: str, plan: Plan) -> list[str]:
    """Refuses a run that would stop halfway for want of a credential. Gives the names of the user's own."""
    if all(action.lane is Lane.BURST for graph in plan.graphs.values() for action in graph.actions()):
        return []
    rows = await at_hand(platform, workspace, user)
    problems = [
        Problem(need.fault.code, f"nodes.{need.node}", need.fault.message, need.fault.hint)
        for need in of_plan(platform, plan, rows)
        if need.fault
    ]
    if problems:
        raise Invalid(" ".join(f"{p.message} {p.hint}." for p in problems), code=problems[0].code, problems=problems)
    return [name for name, row in rows.items() if row.holder]


def lacking(platform: Platform, block_id: str, rows: dict[str, Credential]) -> str | None:
    """None if the block can be used, and otherwise the command that makes it usable."""
    providers = platform.registry.blocks[block_id].providers()
    ready = {row.provider for row in rows.values() if row.status == "ready"}
    if not providers or any(not p.needs or p.only_if_named or p.name in ready for p in providers):
        return None
    waiting = next((row for row in rows.values() if row.provider in {p.name for p in providers}), None)
    return advice.disconnected(waiting).command if waiting else advice.command(providers[0].name, providers[0])
