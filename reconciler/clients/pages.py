"""Reads Nomad's paged lists in bounded memory, whatever the size of their pages and items."""

import asyncio
import sys
from collections.abc import Iterable
from typing import TypeVar

import msgspec
from pydantic import BaseModel

from reconciler.clients.api import Api
from reconciler.clients.http.bodies import MIB, TooLarge
from reconciler.clients.http.transport import Query, Response
from reconciler.model.read import Found, FoundOrUnknown, Unknown

T = TypeVar("T")
_PER_PAGE = 1000
_MAX_PAGES = 1000
_MAX_PAGE_BODY = 8 * MIB
_MAX_DECODING = 64 * MIB  # For one page.
_MAX_ITEMS = 128 * MIB  # An allocation takes about 700 bytes.
_SCALARS = frozenset({str, int, bool, float})


class PageReader:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._used = 0  # By the items of all lists that are being read, or each could take the whole limit.

    async def read(self, path: str, shape: type[list[T]], needs: str, query: Query) -> FoundOrUnknown[list[T]]:
        """The result has the first page's index, because pages are separate snapshots."""
        api, per_page = self._api, _PER_PAGE

        def ask(token: str) -> asyncio.Task[Response | Unknown]:
            page: Query = {**query, "per_page": per_page, "next_token": token}
            return asyncio.create_task(api.send("GET", path, page, timeout=30, limit=_MAX_PAGE_BODY), name="page")

        items: list[T] = []
        indexes, tokens, used = [], [""], 0
        asked = ask("")
        try:
            while True:
                answer = await asked
                if _too_large(answer):
                    if per_page == 1:
                        return api.bad_answer(path, "a page that is too large, although one item was asked for")
                    per_page = max(1, per_page // 4)
                    asked = ask(tokens[-1])
                    continue
                following = answer.headers.get("X-Nomad-NextToken", "") if isinstance(answer, Response) else ""
                if following not in tokens:
                    asked = ask(following)
                    await asyncio.sleep(0)  # Sends it, so that the servers prepare it while this page is decoded.
                page = api.decode(answer, path, shape, needs)
                if isinstance(page, Unknown):
                    return page
                items += page.value
                indexes.append(page.index)
                if not following:
                    return Found(items, indexes[0])
                if following in tokens:
                    return api.bad_answer(path, "the same page again")
                size = _size(page.value)
                used += size
                self._used += size
                if len(indexes) >= _MAX_PAGES or self._used > _MAX_ITEMS:
                    return api.bad_answer(path, f"more than {_MAX_PAGES:,} pages or {_MAX_ITEMS // MIB} MiB of items")
                tokens.append(following)
        finally:
            asked.cancel()
            self._used -= used


def _too_large(answer: Response | Unknown) -> bool:
    """Decoding takes up to a kilobyte for each object or array, however short its text, and 200 bytes for a value."""
    if isinstance(answer, Unknown):
        return isinstance(answer, TooLarge)
    count = answer.body.count
    return 1000 * (count(b"{") + count(b"[")) + 200 * count(b",") > _MAX_DECODING


def _size(items: Iterable[object]) -> int:
    """Returns the memory that they take. Their JSON is no measure: most of its fields are not kept."""
    total, level = 0, list(items)
    while level:
        total += sum(map(sys.getsizeof, level))
        level = [part for value in level if type(value) not in _SCALARS for part in _parts(value) if part is not None]
    return total


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    if isinstance(value, BaseModel):
        return vars(value), value.model_fields_set
    if isinstance(value, dict):
        return (*value, *value.values())
    return value if isinstance(value, list | tuple) else ()
