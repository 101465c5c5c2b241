"""The requests that a plan of a whole fleet needs, over as many connections, with the bodies thrown away."""

import asyncio
import time

import aiohttp

from reconciler.clients.http.rate_limits import CONNECTIONS


async def bare_reads(env, nodes):
    """Returns the seconds that they took."""
    consul, nomad = env["CONSUL_HTTP_ADDR"], env["NOMAD_ADDR"]
    started = time.monotonic()
    tokens = {"X-Consul-Token": env["CONSUL_HTTP_TOKEN"], "X-Nomad-Token": env["NOMAD_TOKEN"]}
    async with aiohttp.ClientSession(
        headers=tokens | {"Accept-Encoding": "identity"}, raise_for_status=True
    ) as session:

        async def get(url, **query):
            async with session.get(url, params=query) as response:
                await response.read()
                return response.headers.get("X-Nomad-NextToken")

        async def pages(url, **query):
            following = ""
            while following is not None:
                following = await get(url, per_page=1000, next_token=following, **query)

        async def each(urls):
            async def work():
                for url in urls:
                    await get(url)

            await asyncio.gather(*(work() for _ in range(CONNECTIONS)))

        await get(f"{consul}/v1/catalog/nodes?consistent")
        await each(f"{consul}/v1/catalog/node-services/{node.name}?consistent" for node in nodes)
        await get(f"{consul}/v1/health/state/critical?consistent")
        await pages(f"{nomad}/v1/nodes")
        await each(f"{nomad}/v1/node/{node.id}" for node in nodes)
        await pages(f"{nomad}/v1/allocations", namespace="*", task_states="false")
        await pages(
            f"{nomad}/v1/allocations",
            namespace="*",
            task_states="true",
            filter='ClientStatus == "complete" or ClientStatus == "failed"',
        )
    return time.monotonic() - started
