"""The Cache tab, in Chromium, on real servers."""

import json
import os
import signal
from collections import Counter

from playwright.sync_api import expect

from saltern import LLM, SamplingParams
from tests.console.chatting import PHONE, SET_HIDDEN, enter_key
from tests.http.serving import COMPLETIONS, serve

BLOCK = 16
ADMIN = {"x-api-key": "admin"}
# Tenant and salt, as the server has them and as the table shows them.
NAMESPACES = {
    (None, None): ("no tenant", "no salt"),
    (None, "null"): ("no tenant", '"null"'),
    (None, "no salt"): ("no tenant", '"no salt"'),
    ("null", None): ('"null"', "no salt"),
    ("null", "null"): ('"null"', '"null"'),
    ("__proto__", "__proto__"): ('"__proto__"', '"__proto__"'),
    ("null", "<img src=x>\u202e\n\0"): ('"null"', r'"<img src=x>\u{202e}\n\u{0}"'),
    ("null", '"block_hash":1'): ('"null"', r'"\"block_hash\":1"'),
    ("null", "a" + "x" * 1022 + "z"): ('"null"', f'"a{"x" * 19}"…"{"x" * 19}z"'),
}
COLOURS = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return new Set(new Uint32Array(data.buffer)).size;
}"""


def fill(server, blocks, salt=None, key="", first=1):
    body = {"prompt": [first] * (blocks * BLOCK + 1), "max_tokens": 1, "cache_salt": salt}
    server.http.post(COMPLETIONS, json=body, headers={"x-api-key": key}).raise_for_status()


def usage(server):
    rows = server.http.get("/kv_cache/usage", headers=ADMIN).json()["namespaces"]
    return {(row["tenant"], row["cache_salt"]): row["blocks"] for row in rows}


def snapshot(server):
    """Every cached block. Only the last event of a snapshot has an id."""
    blocks, last = [], False
    with server.http.stream("GET", "/kv_cache_events/stream") as stream:
        for line in stream.iter_lines():
            if line.startswith("data: "):
                blocks += json.loads(line[6:])["data"].get("blocks", ())
                if last:
                    break
            last = line.startswith("id: ")
    return blocks


def rows(page):
    return page.get_by_role("region", name="Namespaces").locator("tbody tr")


def expect_table(page, *table):
    """Each row is its tenant, salt, blocks, and blocks on disk."""
    expect(rows(page)).to_have_text(["".join(map(str, row)) + "Evict" for row in table])


def is_stream(request):
    return request.url.endswith("/kv_cache_events/stream")


def test_names_stay_text_and_evict_drops_exactly_one_namespace(visit, served, tmp_path):
    tenants = tmp_path / "tenants.toml"
    tenants.write_text('[tenants]\nnull.key = "null"\n__proto__.key = "__proto__"\n')
    with serve(served, tenants=tenants, admin_key="admin") as server:
        server.http.post("/reset_prefix_cache", headers=ADMIN).raise_for_status()
        left = dict(zip(NAMESPACES, range(len(NAMESPACES), 0, -1), strict=True))
        for (tenant, salt), blocks in left.items():
            fill(server, blocks, salt, tenant or "admin")

        def expect_left():
            expect_table(page, *((*NAMESPACES[each], blocks, 0) for each, blocks in left.items()))
            assert usage(server) == left

        page = visit(server, "#cache", viewport=PHONE)
        enter_key(page, "API key", "null")
        page.get_by_role("button", name="Enter the admin key").click()
        expect(rows(page)).to_have_count(0)
        enter_key(page, "Admin key", "admin")
        expect_left()
        assert page.get_by_role("tabpanel").evaluate("it => it.scrollWidth <= it.clientWidth")
        assert page.locator("canvas").first.evaluate(COLOURS) == 8 + 2  # free cells, and gaps

        page.get_by_role("searchbox").fill("PROTO")
        expect(rows(page)).to_have_count(1)
        page.get_by_role("searchbox").clear()
        expect_left()

        dialog = page.get_by_role("dialog")
        rows(page).first.get_by_role("button").press("Enter")
        page.keyboard.press("Enter")  # which is Cancel
        expect(dialog).to_have_count(0)
        expect_left()
        for victim in [list(NAMESPACES)[index] for index in (8, 6, 4, 0)]:
            rows(page).nth(list(left).index(victim)).get_by_role("button").press("Enter")
            if victim[1] and victim[1].isalpha():
                expect(dialog).to_contain_text(f'Salt"{victim[1]}"')  # however long
            dialog.get_by_role("button", name="Evict").press("Enter")
            del left[victim]
            expect_left()

        page.get_by_role("button", name="Reset cache").press("Enter")
        dialog.get_by_role("button", name="Reset").press("Enter")
        expect(page.get_by_text(f"Dropped {sum(left.values())} blocks.")).to_be_visible()
        left.clear()
        expect_left()


def test_a_block_is_chosen_by_key_and_the_stream_is_closed_while_hidden(visit, server):
    server.reply("/reset_prefix_cache")
    word = server.tokens(" salt")[0]
    fill(server, 3, first=word)
    hashes = [block["block_hash"] for block in snapshot(server)]

    page = visit(server, "#cache", hurry=True)
    expect_table(page, ("no tenant", "no salt", 3, 0))
    canvas, details = page.locator("canvas").first, page.get_by_role("region", name="Block")
    canvas.press("End")
    canvas.press("ArrowLeft")
    expect(details).to_contain_text(f"17 to 32 of its prefixHash{hashes[1]}Parent{hashes[0]}")
    details.get_by_role("button", name="Show the text").click()
    expect(details).to_contain_text(f'"{" salt" * BLOCK}"')
    canvas.click(position={"x": 5, "y": 5})
    expect(details).to_contain_text(f"Hash{hashes[0]}ParentNone")

    tab = page.get_by_role("tab")
    for blocks, (leave, come_back) in enumerate(
        [
            (tab.first.click, tab.last.click),
            (lambda: page.evaluate(SET_HIDDEN, True), lambda: page.evaluate(SET_HIDDEN, False)),
        ],
        start=4,
    ):
        with page.expect_event("requestfailed", is_stream):
            leave()
        fill(server, blocks, first=word)
        with page.expect_request(is_stream) as resumed:
            come_back()
        assert resumed.value.headers["last-event-id"]
        expect_table(page, ("no tenant", "no salt", blocks, 0))

    # A stream with a hole in it is given up for a snapshot.
    def skip_ahead(route):
        epoch, last = map(int, route.request.headers["last-event-id"].split("-"))
        data = {"type": "removed", "block_hashes": [hashes[2]]}
        event = json.dumps({"event_id": last + 2, "epoch": epoch, "data": data}, separators=",:")
        route.fulfill(body=f"id: {epoch}-{last + 2}\ndata: {event}\n\n")

    page.route("**/kv_cache_events/stream", skip_ahead, times=1)
    with page.expect_request(lambda it: is_stream(it) and "last-event-id" not in it.headers):
        page.evaluate(SET_HIDDEN, False)
    expect(page.locator(".cache .headline .badge")).to_have_text("Live")
    expect_table(page, ("no tenant", "no salt", 5, 0))


def test_the_map_follows_the_disk_tier_and_a_killed_engine(visit, tiny_model, tmp_path):
    small = {"threads": 1, "max_model_len": 256, "max_num_seqs": 1, "kv_cache_size": "256KiB"}
    with (
        LLM(tiny_model, engine_in_worker_process=True, kv_disk=tmp_path, **small) as llm,
        serve(llm.served) as server,
    ):

        def expect_levels():
            counts = Counter(block["cache_level"] for block in snapshot(server))
            for level, name in enumerate(("Memory", "Disk")):
                label = f"{name}: a map of {counts[level]} blocks"
                expect(page.get_by_role("img", name=label, exact=True)).to_be_visible()
            return counts

        page = visit(server, "#cache", hurry=True)
        expect(page.get_by_text("Nothing is cached yet")).to_be_visible()
        for first in range(1, 2 + server.http.get("/load").json()["total_kv_blocks"] // 8):
            llm.generate([[first] * (8 * BLOCK + 1)], SamplingParams(max_tokens=1))
        assert expect_levels().keys() == {0, 1}

        os.kill(server.http.get("/server_info").json()["engine_pid"], signal.SIGKILL)
        fill(server, 2, "after")
        assert expect_levels()[0] == 2


def test_it_says_when_there_is_no_cache(visit, served):
    with serve(served, options={"enable_prefix_caching": False}) as server:
        expect(visit(server, "#cache").get_by_text("Prefix caching is off")).to_be_visible()
